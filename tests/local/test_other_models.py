"""Findings, masks and the models of earlier releases, at a site."""

import csv

import numpy as np
import pytest

import scope_flwr
from scope_flwr.errors import ScopeError
from tests.helpers import same
from tests.local.conftest import rows_of, write_table
from tests.release.conftest import unpack
from tests.tasks.conftest import COLOURS, findings, scenes  # noqa: F401

FROZEN = {"method": "frozen", "comm": 0, "adapter_blocks": "none", "private_blocks_count": 0}


def test_findings_are_taught_from_either_form_of_table(run, findings, tmp_path):  # noqa: F811
    folder, images = run(dataset=findings, task="multilabel", **FROZEN), findings / "grey"
    rows = list(csv.DictReader((images / "labels.csv").open()))
    wide = [
        {"path": row["path"]} | {name: int(name in row["labels"]) for name in COLOURS}
        for row in rows
    ]
    tables = [images / "labels.csv", write_table(tmp_path / "wide.csv", wide)]
    joined, apart = (
        scope_flwr.adapt(folder.path, images, tmp_path / table.stem, labels=table, accuracy=0.5)
        for table in tables
    )
    assert same(joined.model.model.trained.shared, apart.model.model.trained.shared)
    assert joined.check()["images"] == 13 and joined.check()["after"]["auroc"]["value"] > 0.9
    assert not all(one.unsure for one in joined.model.predict(images))

    slip = write_table(
        tmp_path / "slip.csv", [{"path": images / rows[0]["path"], "label": "?gren"}]
    )
    with pytest.raises(ScopeError, match="names none of the findings"):
        scope_flwr.adapt(joined, labels=[slip], output=tmp_path / "slip")

    # A new finding: any colour at all.
    named = [
        row | {"labels": row["labels"] + "|stained" * (row["labels"] != "none")} for row in rows
    ]
    model = scope_flwr.adapt(joined, labels=write_table(tmp_path / "more.csv", named)).model
    answers = model.predict([images / row["path"] for row in rows])
    right = [
        ("stained" in a.labels) == (b["labels"] != "none")
        for a, b in zip(answers, rows, strict=True)
    ]
    assert np.mean(right) > 0.85


def test_masks_get_the_unlabelled_part(run, scenes, tmp_path):  # noqa: F811
    folder = run(dataset=scenes, task="segmentation", **FROZEN)
    images = [scenes / domain / "images" for domain in ("grey", "red", "blue")]
    site = scope_flwr.adapt(folder.path, images, tmp_path / "site")
    assert not site.entries() and "unchecked here" in (site.folder / "model_card.md").read_text()
    noise = np.random.default_rng(0).integers(0, 256, (20, 24, 3), np.uint8)
    usual, odd = site.model.predict([images[0] / "00.png", noise])
    assert odd.unfamiliar and not usual.unfamiliar
    with pytest.raises(ScopeError, match="takes no labels"):
        scope_flwr.adapt(
            site, labels=write_table(tmp_path / "a.csv", [{"path": "a", "label": "b"}])
        )


@pytest.mark.parametrize(
    ("release", "export"), [("0.1.0", "export_adapted"), ("0.2.0", "exports/adapted")]
)
def test_an_adapted_export_of_an_earlier_release_is_taught_and_checked(release, export, tmp_path):
    stored = unpack(release, tmp_path)
    images = stored / "data/grey"
    site = scope_flwr.adapt(stored / export, images, tmp_path / "site", labels=images)
    assert all(row["label"] for row in rows_of(site))
    check = site.check()
    assert site.versions()[1].taught == 2 * check["images"] + len(rows_of(site)) % 3
    assert check["after"]["accuracy"]["value"] >= check["before"]["accuracy"]["value"]
