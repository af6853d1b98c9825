"""`deploy evaluate`, and how sites say what their files mean."""

import io
import json
import shutil

import numpy as np
import pytest
from rich.console import Console

import scope_flwr
from scope_flwr.api.evaluations import show_evaluation
from scope_flwr.errors import ScopeError
from scope_flwr.files import write_json
from scope_flwr.report.evaluation_sections import sites_table
from scope_flwr.store.evaluation_file import NEW, UNUSED, VALIDATION
from scope_flwr.store.model_file import load_model
from tests.data.helpers import encode, write, write_dicom
from tests.deploy.helpers import (
    audit_of,
    deployed,
    packet_of,
    simulated,
    write_sites,
)
from tests.helpers import picture, same, tensors


def test_each_site_is_scored_on_images_that_did_not_train(sites, tmp_path):
    for name in ("across", "down"):
        (sites.images / "a/test" / name).mkdir(parents=True)
        (sites.images / "a" / name / f"{name}0.png").rename(
            sites.images / "a/test" / name / "0.png"
        )
    (sites.images / "a/train").mkdir()
    for name in ("across", "down", "plain"):
        (sites.images / "a" / name).rename(sites.images / "a/train" / name)
    shutil.copy(sites.images / "a/train/down/down1.png", sites.images / "a/test/down/copy.png")
    sites.train(comm=1)
    sites.add("d")
    sites.heard.clear()
    found = sites.evaluate().as_json()
    counts = {
        site: (own["scored_on"], own["by_image"]["count"]) for site, own in found["sites"].items()
    }
    assert counts == {"a": (UNUSED, 2), "b": (VALIDATION, 5), "c": (VALIDATION, 5), "d": (NEW, 26)}
    assert found["by_image"]["count"] == 38 and found["new_sites"]["by_image"]["count"] == 26

    export = scope_flwr.export(sites.folder.path, tmp_path / "export", library=False)
    there, here = (
        found["sites"]["d"]["by_image"],
        scope_flwr.evaluate(export, sites.images / "d", adapt=True)["by_image"],
    )
    assert there["confusion"] == here["confusion"]
    assert there["auroc"]["value"] == pytest.approx(here["auroc"]["value"], abs=0.01)
    for _, ins, result in sites.heard:
        assert "library" not in ins.config["names"]
        assert packet_of(result).fields.keys() <= {"site", "step"}
    assert audit_of(sites.root / "state/d")[-1]["arrays"].keys() >= {
        f"by_image/{name}" for name in ("confusion", "ranks", "calibration")
    }

    write_json(sites.folder.path / "evaluation.json", found)
    page = scope_flwr.report(sites.folder.path).read_text()
    assert "<h1>out</h1>" in page and "What to expect at a new site" in page
    assert page.index("AUROC") < page.index("Site by site") < page.index("Accuracy by round")
    card = (scope_flwr.export(sites.folder.path, tmp_path / "card") / "model_card.md").read_text()
    assert "Evaluated at 4 sites" in card


def test_a_sites_policy_and_its_own_test_images(sites, tmp_path):
    sites.train(secure_aggregation=True, comm=0)
    c, a, b = (sites.configs[number] for number in range(3))
    a["privacy_budget"] = 8
    b |= {
        "test_data": str(write_sites(sites.tiny, tmp_path / "test", "d") / "d"),
        "min_class_images": 7,
    }
    write(sites.images / "c/plain/new.png", encode(picture("red", 2, np.random.default_rng(9))))
    found = sites.evaluate()
    assert list(found.sites) == ["b"] and found.sites["b"].by_image.confusion.sum(
        axis=1
    ).tolist() == [10, 10, 0]
    assert (
        "allow_evaluation = true" in found.warnings[0]
        and "images have changed" in found.warnings[1]
    )
    assert "b left out 6 images" in found.warnings[2]
    b["allow_evaluation"] = c["allow_evaluation"] = False
    with pytest.raises(ScopeError, match="b is in no figure"):
        sites.evaluate()


def test_sites_with_their_own_models_are_scored_with_those(sites):
    sites.train(protocol="per_site", comm=1)
    sites.add("d")
    found = sites.evaluate()
    assert list(found.sites) == ["a", "b", "c"] and "it has none" in found.warnings[0]


def test_impossible_counts_are_left_out(sites):
    sites.train(comm=0)
    answer = sites.answer

    def lying(number, ins):
        result = answer(number, ins)
        if number == 0 and result.parameters.tensors:
            result.parameters.tensors[0] = (
                result.parameters.tensors[0][:-8] + np.float64(99).tobytes()
            )
        return result

    sites.answer = lying
    assert "c is in no figure. Its reply was refused: its counts" in sites.evaluate().warnings[0]


def test_sites_read_their_own_forms_and_no_header_leaves_them(sites):
    rng = np.random.default_rng(0)
    for config in sites.configs.values():
        shutil.rmtree(root := sites.images / config["name"])
        rows = ["Datei;Befund"]
        for number in range(12):
            name, patient = ["across", "down"][number % 2], f"SECRET{number // 4}"
            folder = f"{name}/{patient}" if config["name"] == "a" else "export"
            write_dicom(
                root / folder / f"I{number}", picture("red", number % 2, rng)[..., 0], patient
            )
            rows.append(f"I{number};{name}")
        if config["name"] == "a":
            config["layout"] = "class/group"
        else:
            write(root / "liste.csv", "\n".join(rows))
            config["label_column"] = "Befund"
    assert sites.train(comm=1).result()["classes"] == ["across", "down"]
    assert sites.evaluate().overall.by_group is not None
    said = [json.dumps(result.metrics) + result.status.message for _, _, result in sites.heard]
    logs = [path.read_text() for path in sites.root.glob("state/*/site.log")]
    assert "secret" not in "".join(said + logs).lower()


def test_sites_agree_on_one_window(sites, tiny, tmp_path):
    rng = np.random.default_rng(0)
    for name, scale in {"a": 6, "b": 12, "c": 24}.items():
        for path in (sites.images / name).rglob("*.png"):
            write(
                path,
                encode(
                    scale
                    * picture("grey", path.parent.name == "down", rng)[..., 0].astype(np.uint16)
                ),
            )
    with pytest.raises(ScopeError, match=r"Give window=LOW\.\.HIGH"):
        sites.train(dp_epsilon=3, output_dir=tmp_path / "private")
    folder = sites.train(comm=1)
    assert load_model(folder.model)[1].settings["window"] == "integer:0..8191"
    assert same(
        tensors(folder), tensors(simulated(deployed(tiny, comm=1), sites.images, tmp_path / "s"))
    )
    assert sites.resume(comm=2).result()["window"] == "integer:0..8191"
    assert len(sites.evaluate().sites) == 3


def test_a_narrow_screen_breaks_no_number(sites):
    sites.train(comm=0)
    evaluation, out = sites.evaluate(), Console(file=io.StringIO(), width=60)
    show_evaluation(evaluation, out)
    cells = [cell for row in sites_table(evaluation).rows for cell in row]
    assert {word for cell in cells for word in cell.split()} <= set(out.file.getvalue().split())
    rows = [line for line in out.file.getvalue().splitlines() if "  " in line]
    assert max(map(len, rows)) <= 60
