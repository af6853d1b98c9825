"""What a trained model gives its user: scores, flags, thresholds, heatmaps, a card and ONNX."""

import csv
import json
import subprocess
import sys
import tracemalloc

import numpy as np
import pytest
from PIL import Image
from sklearn import metrics
from typer.testing import CliRunner

import scope_flwr
from scope_flwr.cli.main import app
from scope_flwr.errors import ScopeError
from scope_flwr.inference import heatmaps
from scope_flwr.store.model_file import load_model
from tests.data.helpers import encode, write, write_dicom
from tests.helpers import TINTS, decode_image, picture
from tests.methods.helpers import train

WITHOUT_TORCH = """
import sys, numpy, onnxruntime
sys.modules["torch"] = None
session = onnxruntime.InferenceSession(sys.argv[1])
images = numpy.load(sys.argv[2])
parts = [session.run(None, {"images": part})[0] for part in (images[:1], images[1:])]
numpy.save(sys.argv[2], numpy.concatenate(parts))
"""


def call(*words):
    return CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False)


@pytest.fixture(scope="module")
def clinics(tmp_path_factory):
    """Two classes that overlap, as <site>/<class>/<patient>/<image>, in 12-bit DICOM."""
    root, rng = tmp_path_factory.mktemp("clinics"), np.random.default_rng(0)
    for domain in TINTS:
        for label, name in enumerate(["<b>clear", "shadow|x"]):
            for number in range(40):
                share = np.clip(rng.normal(0.3 + 0.4 * label, 0.2), 0, 1)
                mixed = share * picture(domain, 0, rng) + (1 - share) * picture(domain, 1, rng)
                patient = f"{domain}{label}{number // 2}"
                path = root / domain / name / patient / f"IM{number}"
                write_dicom(path, (16 * mixed.mean(axis=2)).astype(np.uint16), patient, 12)
    return root


@pytest.fixture(scope="module")
def model(run, clinics):
    return run(dataset=clinics, layout="domain/class/group", val_fraction=0.3).path


def test_evaluate_gives_scikit_learns_scores_of_predicts_answers(model, clinics, tmp_path):
    found = scope_flwr.evaluate(model, clinics / "grey", output=tmp_path / "out")
    answers = scope_flwr.load(model).predict(clinics / "grey")
    truth = np.array(["shadow" in one.path for one in answers])
    scores = np.array([one.probabilities["shadow|x"] for one in answers])
    for level, size in {"by_image": 1, "by_group": 2}.items():
        labels, own = truth[::size], scores.reshape(-1, size).mean(axis=1)
        wanted = {
            "auroc": metrics.roc_auc_score(labels, own),
            "sensitivity": metrics.recall_score(labels, own > 0.5),
            "specificity": metrics.recall_score(~labels, own <= 0.5),
            "balanced_accuracy": metrics.balanced_accuracy_score(labels, own > 0.5),
        }
        assert found[level]["count"] == 80 / size and wanted["auroc"] > 0.6
        for name, value in wanted.items():
            low, high = found[level][name]["interval"]
            assert found[level][name]["value"] == pytest.approx(value) and low <= value <= high
    assert json.loads((tmp_path / "out/evaluation.json").read_text()) == found
    page = (tmp_path / "out/report.html").read_text()
    assert "By group (40)" in page and "&lt;b&gt;clear" in page and "<b>" not in page
    assert json.loads(call("evaluate", model, clinics / "grey", "--json").stdout) == found
    assert "Sensitivity" in call("evaluate", model, clinics / "grey", "layout=class/group").stdout
    with pytest.raises(ScopeError, match="already in use"):
        scope_flwr.evaluate(model, clinics / "grey", output=tmp_path / "out")
    with pytest.raises(ScopeError, match="layout= or label_column="):
        scope_flwr.evaluate(model, clinics / "grey", layout="group/class")


def test_calibration_changes_no_answer(run, finished, tiny):
    plain = run(calibrate=False, flag_unfamiliar=False, estimate_new_site=False)
    before, after = (
        scope_flwr.load(one.path).predict(f"{tiny['dataset']}/grey") for one in (plain, finished)
    )
    assert [one.label for one in before] == [one.label for one in after]
    assert [one.confidence for one in before] != [one.confidence for one in after]
    assert {one.unfamiliar for one in before} == {None}
    assert "new_site_estimate" not in plain.result()


def test_the_estimate_is_the_score_of_a_head_that_never_saw_the_site(run):
    plain = {
        "method": "frozen",
        "comm": 0,
        "adapter_blocks": "none",
        "private_blocks_count": 0,
        "tta_correction": False,
    }
    estimate = run(**plain).result()["new_site_estimate"]["sites"]["red"]
    held_out = run(**plain, test_domain="red", source_domains="blue+green").result()
    assert estimate["accuracy"] == pytest.approx(held_out["test_accuracy"], abs=0.1)
    assert "new_site_estimate" not in run(**plain, clients_per_domain=2).result()


def test_a_sensitivity_moves_the_threshold_and_goes_into_an_export(model, clinics, tmp_path):
    def found(folder=model, **options):
        return scope_flwr.evaluate(folder, clinics / "red", **options)

    keen, lax = (found(sensitivity=value)["by_image"] for value in (0.97, 0.5))
    assert keen["sensitivity"]["value"] >= 0.9 > 0.75 > lax["sensitivity"]["value"]
    other = found(sensitivity=0.97, positive="<B>clear")
    assert (
        other["positive_class"] == "<b>clear" and other["by_image"]["sensitivity"]["value"] >= 0.9
    )
    export = scope_flwr.export(model, tmp_path / "export", sensitivity=0.97)
    assert found(export)["by_image"] == keen
    with pytest.raises(
        ScopeError, match=r"needs 999 validation images of shadow.x, and the sites had 36"
    ):
        found(sensitivity=0.999)


def test_strangers_are_flagged_in_the_last_column(model, clinics, tmp_path):
    rng = np.random.default_rng(0)
    for number in range(6):
        write(tmp_path / f"odd/{number}.png", encode(rng.integers(0, 256, (16, 16, 3), np.uint8)))
    done = call("predict", model, tmp_path / "odd", "--output", tmp_path / "a.csv")
    header, *rows = csv.reader((tmp_path / "a.csv").open())
    assert header == ["path", "label", "confidence", "<b>clear", "shadow|x", "unfamiliar"]
    assert [row[-1] for row in rows] == [
        "true"
    ] * 6 and "6 of the 6 images are unlike" in done.stderr
    (tmp_path / ".a.csv.sha256").unlink()  # as with a copy
    assert call("predict", model, tmp_path / "odd", "--output", tmp_path / "a.csv").exit_code == 0
    for site in (None, "red"):
        flags = [
            one.unfamiliar for one in scope_flwr.load(model, site=site).predict(clinics / "red")
        ]
        assert sum(flags) <= 4


def test_memory_does_not_grow_with_the_answers(run, tmp_path):
    rng = np.random.default_rng(0)
    for number in range(600):
        write(
            tmp_path / f"set/{number // 2}/{number}.png",
            encode(rng.integers(0, 256, (16, 16, 3), np.uint8)),
        )
    settings = {"comm": 0, "test_domain": None, "tta_correction": False}
    folder = run(dataset=tmp_path / "set", **settings).path
    (tmp_path / "more").mkdir()
    for number in range(5):
        (tmp_path / f"more/{number}").symlink_to(tmp_path / "set")
    peaks = []
    for name in ("set", "more"):
        tracemalloc.start()
        call("predict", folder, tmp_path / name, "--output", tmp_path / f"{name}.csv")
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert (peaks[1] - peaks[0]) / 2400 < 5000  # bytes an image. Its 300 answers alone take 20,000


def test_the_window_is_saved_with_the_model(run, tmp_path):
    rng = np.random.default_rng(0)
    for label in range(2):
        for number in range(6):
            values = 32768 + 4 * picture("grey", label, rng)[..., 0].astype(np.uint16)
            write(tmp_path / f"set/{label}/{number}.png", encode(values))
    folder = run(dataset=tmp_path / "set", test_domain=None, comm=0)
    assert load_model(folder.model)[1].preprocessing["decoding"]["window"] == "integer:32768..33535"
    shown = np.rint((values - 32768) / 767 * 255).astype(np.uint8)
    deep, plain = scope_flwr.load(folder.path, adapt=False).predict([values, shown])
    assert deep.probabilities == pytest.approx(plain.probabilities)


@pytest.mark.parametrize("kind", ["plain", "adapted", "paired cnn"])
def test_onnx_runtime_alone_gives_predicts_probabilities(model, clinics, tiny, tmp_path, kind):
    images = clinics / "grey"
    if kind == "paired cnn":
        model, images = (
            train(tiny, tmp_path / "run", "dualadapt", network="cnn").site("blue").path,
            tiny["dataset"],
        )
    export = scope_flwr.export(
        model, tmp_path / "export", onnx=True, adapt=images if kind == "adapted" else None
    )
    assert (load_model(export / "model.safetensors")[0].correction is not None) == (
        kind == "adapted"
    )
    answers = scope_flwr.load(export, adapt=False).predict([images, clinics / "red"])
    np.save(tmp_path / "x.npy", [decode_image(one.path, 16) for one in answers])
    subprocess.run(
        [sys.executable, "-c", WITHOUT_TORCH, export / "model.onnx", tmp_path / "x.npy"], check=True
    )
    wanted = [list(one.probabilities.values()) for one in answers]
    np.testing.assert_allclose(np.load(tmp_path / "x.npy"), wanted, atol=1e-3)
    assert b"site-packages" not in (export / "model.onnx").read_bytes()


def test_every_export_has_a_card_in_which_names_stay_text(model, tmp_path):
    card = (scope_flwr.export(model, tmp_path / "named") / "model_card.md").read_text()
    assert r"| 0 | \<b\>clear |" in card and r"shadow\|x" in card and "| blue | 56 | 24 |" in card
    assert all(
        words in card
        for words in ("16 × 16", "held out", "no differential privacy", "state no licence")
    )
    assert str(tmp_path.parent) not in card
    nameless = scope_flwr.export(model, tmp_path / "nameless", library=False)
    assert "blue" not in (nameless / "model_card.md").read_text()
    again = scope_flwr.export(nameless, tmp_path / "again")
    assert "| site 1 | 56 | 24 |" in (again / "model_card.md").read_text()


@pytest.mark.parametrize("network", ["vit_adapters", "cnn"])
def test_a_heatmap_finds_what_tells_the_classes_apart(run, tmp_path, network):
    rng, corners = np.random.default_rng(0), {}
    for number in range(80):
        image, (y, x) = rng.integers(90, 110, (32, 32, 3), np.uint8), rng.integers(0, 2, 2)
        image[16 * y : 16 * y + 16, 16 * x : 16 * x + 16] = [(250, 0, 0), (0, 0, 250)][number % 2]
        corners[write(tmp_path / f"set/{number % 2}/{number}.png", encode(image))] = (y, x)
    changes = {"method": "fedavg", "network": network, "private_blocks_count": 0, "comm": 4}
    folder = run(
        dataset=tmp_path / "set", test_domain=None, image_size=32, network_depth=3, **changes
    )
    raw = np.stack([decode_image(path, 32) for path in corners])
    maps = heatmaps.relevance(scope_flwr.load(folder.path).model, raw, np.arange(80) % 2)
    by_corner = maps.reshape(80, 2, maps.shape[1] // 2, 2, -1).sum(axis=(2, 4)).reshape(80, 4)
    assert np.mean(by_corner.argmax(axis=1) == [2 * y + x for y, x in corners.values()]) > 0.8
    call("predict", folder.path, tmp_path / "set", "--heatmaps", tmp_path / "maps")
    assert Image.open(tmp_path / "maps/1/79.png").size == (448, 224)
    with pytest.raises(ScopeError, match="already in use"):
        call("predict", folder.path, tmp_path / "set", "--heatmaps", tmp_path / "maps")
