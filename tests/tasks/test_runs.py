"""Both tasks through the one pipeline: runs, studies, deployments, prediction and export."""

import csv
import json
import shutil

import numpy as np
import onnxruntime
import pytest
from PIL import Image
from sklearn import metrics

import scope_flwr
from scope_flwr.config import resolve
from scope_flwr.errors import ScopeError
from scope_flwr.experiments.traffic import count_uploads
from scope_flwr.simulation.run import simulate
from scope_flwr.tasks.segmentation import mask_at
from tests.deploy.helpers import DOMAINS, deployed, simulated
from tests.helpers import decode_image, resume, same, tensors
from tests.inference.test_using import call

SCORES = {"segmentation": "test_dice", "multilabel": "test_auroc"}


@pytest.fixture(scope="module")
def train(tiny, scenes, findings, tmp_path_factory):
    def train(task, **changes):
        own = {"dataset": scenes if task == "segmentation" else findings, "task": task}
        own |= {"output_dir": tmp_path_factory.mktemp("run"), "local_epochs": 3}
        kept = {
            key: value
            for key, value in tiny.items()
            if key not in ("private_blocks_count", "adapter_blocks", "comm")
        }
        rounds = {} if changes.get("method") == "frozen" else {"comm": 2}
        return simulate(resolve(kept | own | rounds | changes))

    return train


@pytest.fixture(scope="module")
def outlining(train):
    return train("segmentation")


@pytest.fixture(scope="module")
def finding(train):
    return train("multilabel")


@pytest.mark.parametrize("protocol", ["unseen", "per_site"])
@pytest.mark.parametrize("method", ["scope", "fedavg", "frozen", "local", "centralized"])
@pytest.mark.parametrize("task", SCORES)
def test_each_method_learns_under_both_protocols(train, task, method, protocol):
    domain = "grey" if protocol == "unseen" else None
    result = train(task, method=method, protocol=protocol, test_domain=domain).result()
    is_coarse = (method, task) == ("frozen", "segmentation")  # it has four patches, and no decoder
    assert result[SCORES[task]] > (0 if is_coarse else 0.5 if method == "local" else 0.7)
    assert (f"{SCORES[task]}_by_site" in result) == (method == "local" or not domain)


def test_the_decoder_finds_edges_within_a_patch(train, outlining):
    assert (
        outlining.result()["test_dice"]
        > train("segmentation", decoder_width=0).result()["test_dice"] + 0.1
    )


def test_masks_are_written_and_scored_at_their_own_size(outlining, scenes, tmp_path):
    call(
        "predict",
        outlining.path,
        scenes / "grey",
        "--output",
        tmp_path / "m",
        "--overlays",
        tmp_path / "o",
    )
    masks = [np.asarray(Image.open(path)) for path in sorted(tmp_path.glob("m/*.png"))]
    truths = [np.asarray(Image.open(path)) // 255 for path in sorted(scenes.glob("grey/masks/*"))]
    dice = np.mean(
        [metrics.f1_score(t.ravel(), m.ravel()) for t, m in zip(truths, masks, strict=True)]
    )
    miou = metrics.jaccard_score(np.ravel(truths), np.ravel(masks), average="macro")
    result, evaluated = (
        outlining.result(),
        scope_flwr.evaluate(outlining.path, scenes / "grey")["by_image"],
    )
    alone = result["test_dice_unadapted"], result["test_miou_unadapted"]
    assert alone == pytest.approx((dice, miou), abs=2e-3)
    assert (evaluated["dice"]["value"], evaluated["miou"]["value"]) == pytest.approx((dice, miou))
    answers = scope_flwr.load(outlining.path).predict(scenes / "grey/images")
    np.testing.assert_array_equal([one.mask for one in answers], masks)
    assert Image.open(tmp_path / "o/00.png").size == (24, 20)
    assert float(list(csv.reader((tmp_path / "m/masks.csv").open()))[1][3]) == pytest.approx(
        masks[0].mean(), abs=1e-5
    )
    with pytest.raises(ScopeError, match="--output"):
        call("predict", outlining.path, scenes / "grey")


def test_findings_have_a_threshold_each(finding, findings, tmp_path):
    found = scope_flwr.evaluate(finding.path, findings / "grey", adapt=True)
    scores = [found[level]["auroc"]["value"] for level in ("by_image", "unadapted")]
    result = finding.result()
    assert scores == pytest.approx([result["test_auroc"], result["test_auroc_unadapted"]], abs=1e-3)
    thresholds = found["threshold"]["values"]
    assert len(thresholds) == 3 and len(set(thresholds.values())) > 1  # Two may share a bin.
    call(
        "predict",
        finding.path,
        findings / "grey",
        "--output",
        tmp_path / "a.csv",
        "--heatmaps",
        tmp_path / "h",
    )
    for row in csv.DictReader((tmp_path / "a.csv").open()):
        named = [name for name, value in thresholds.items() if float(row[name]) >= value]
        assert row["labels"] == ("|".join(named) or "none")
    keen = scope_flwr.evaluate(finding.path, findings / "green", sensitivity=0.75)
    assert keen["by_image"]["sensitivity"]["value"] > 0.7
    # The site that never reports it has not taught the model to miss it there.
    answers = scope_flwr.load(finding.path).predict(findings / "red")
    is_blue = [decode_image(one.path, 16)[12, 4, 2] > 150 for one in answers]
    assert metrics.roc_auc_score(is_blue, [one.probabilities["blue"] for one in answers]) > 0.9


@pytest.mark.parametrize("task", SCORES)
def test_resume_report_and_onnx(train, outlining, finding, scenes, findings, tmp_path, task):
    whole, images = (
        (outlining, scenes / "grey/images")
        if task == "segmentation"
        else (finding, findings / "grey")
    )
    steady = {"lr_policy": "constant", "local_epochs": 1}
    assert same(
        tensors(resume(train(task, comm=1, **steady), comm=2)), tensors(train(task, **steady))
    )
    assert ("Mean IoU" if task == "segmentation" else "Average precision") in scope_flwr.report(
        whole.path
    ).read_text()
    export = scope_flwr.export(whole.path, tmp_path / "export", onnx=True, adapt=images)
    assert "Evaluated on" in (export / "model_card.md").read_text()
    answers = scope_flwr.load(export).predict(images)
    raw = np.stack([decode_image(one.path, 16) for one in answers])
    session = onnxruntime.InferenceSession(export / "model.onnx")
    (found,) = session.run(["probabilities"], {"images": raw})
    if task == "segmentation":
        assert (
            np.mean(
                [
                    mask_at(own, (24, 20)) == one.mask
                    for own, one in zip(found, answers, strict=True)
                ]
            )
            > 0.999
        )
    else:
        np.testing.assert_allclose(
            found, [list(one.probabilities.values()) for one in answers], atol=1e-3
        )


@pytest.mark.parametrize("secure", [False, True])
@pytest.mark.parametrize("task", SCORES)
def test_a_deployment_is_its_simulation(sites, tiny, scenes, findings, tmp_path, task, secure):
    sites.add("d")
    for name, domain in DOMAINS.items():
        shutil.rmtree(sites.images / name)
        shutil.copytree(
            (scenes if task == "segmentation" else findings) / domain, sites.images / name
        )
    changes = {"task": task, "secure_aggregation": secure, "local_epochs": 2}
    for number in range(3):  # A secure simulation has the floor on small classes.
        sites.configs[number]["report_small_classes"] = not secure
    folder = sites.train(sites="a+b+c", **changes)
    twin = simulated(deployed(tiny, test_domain="d", **changes), sites.images, tmp_path / "twin")
    assert same(tensors(folder), tensors(twin))
    there = sites.evaluate().as_json()["sites"]["d"]["by_image"][SCORES[task].removeprefix("test_")]
    assert there["value"] == pytest.approx(twin.result()[SCORES[task]], abs=0.03)


@pytest.mark.parametrize(
    ("method", "network"),
    [
        ("dualadapt", "vit_adapters"),
        ("dualadapt", "deeplab"),
        ("fed_mcd", "deeplab"),
        ("source_only", "vit_adapters"),
    ],
)
def test_adaptation_by_pixel_reads_no_mask_of_a_site(train, scenes, tmp_path, method, network):
    changes = {
        "method": method,
        "network": network,
        "test_domain": None,
        "source_domain": "grey",
        "local_epochs": 1,
    }
    changes |= {"source_domains": "red", "pretrain_epochs": 2}
    if network == "deeplab":
        changes |= {"pretrained": False, "model": "mobilenetv2_050", "image_size": 32}
    folder = train("segmentation", **changes)
    assert 0 <= folder.result()["test_dice_by_site"]["red"] <= 1
    for path in shutil.copytree(scenes, tmp_path / "flipped").glob("red/masks/*"):
        Image.open(path).transpose(Image.Transpose.ROTATE_180).save(path)
    other = train("segmentation", dataset=tmp_path / "flipped", **changes)
    assert same(tensors(other.site("red")), tensors(folder.site("red")))


def test_dualadapts_client_uploads_the_papers_head_and_works_less_than_fed_mcds():
    given = {"task": "segmentation", "network": "deeplab", "pretrained": False, "image_size": 64}
    ours, theirs = (
        count_uploads(resolve(given | {"method": m}), 13) for m in ("dualadapt", "fed_mcd")
    )
    assert ours.each_round["local head"] == pytest.approx(1.6e6, rel=0.06)
    assert 0 < ours.flops < theirs.flops


@pytest.mark.parametrize(
    ("given", "said"),
    [
        ({"method": "fedpall"}, "takes method=scope"),
        ({"dp_epsilon": 3}, "does not go with dp_epsilon"),
        ({"max_per_class": 3}, "max_train_images"),
        ({"method": "fedavg", "network": "cnn"}, "network=vit_adapters or deeplab with task="),
        ({"task": "multilabel", "method": "dualadapt"}, "not dualadapt"),
        ({"task": "classification", "method": "fedavg", "network": "deeplab"}, "not deeplab"),
    ],
)
def test_what_is_not_supported_is_refused_at_once(given, said):
    with pytest.raises(ScopeError, match=said):
        resolve({"task": "segmentation"} | given)


@pytest.mark.slow
@pytest.mark.flower
@pytest.mark.parametrize("task", SCORES)
def test_a_study_of_the_demo_on_flower(tiny, tmp_path, task):
    given = {key: tiny[key] for key in ("model", "image_size", "device")} | {"max_train_images": 16}
    table = scope_flwr.study(
        task=task,
        method=["scope", "local"],
        test_domain="printed",
        comm=1,
        output_dir=tmp_path,
        **given,
    )
    results = [json.loads(path.read_text()) for path in tmp_path.glob("runs/*/result.json")]
    scores = sorted(result[SCORES[task]] for result in results)
    assert not table.failed and len(scores) == 2
    assert sorted(row["mean_accuracy"] for row in table) == pytest.approx(scores)
    assert "By class" in scope_flwr.report(table).read_text()
