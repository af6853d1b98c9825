import csv
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import scope_flwr
from tests.helpers import picture

CLASSES = ["across", "down", "plain"]


def rows_of(site):
    with Path(site, "to_label.csv").open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def write_table(path, rows, encoding="utf-8", **dialect):
    with path.open("w", encoding=encoding, newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]), **dialect)
        writer.writeheader()
        writer.writerows(rows)
    return path


def truth(path):
    return Path(path).stem.partition("_")[2]


def labelled(site, *purposes):
    return [
        {"path": row["path"], "label": truth(row["path"])}
        for row in rows_of(site)
        if row["purpose"] in purposes
    ]


def accuracy(model, images):
    return np.mean([one.label == truth(one.path) for one in scope_flwr.load(model).predict(images)])


@pytest.fixture(scope="session")
def laboratory(tmp_path_factory):
    """Unlabelled images of a site whose camera is turned, which swaps two classes."""
    folder, rng = tmp_path_factory.mktemp("laboratory"), np.random.default_rng(5)
    for number in range(240):
        pixels = picture("grey", number % 3, rng).transpose(1, 0, 2)
        Image.fromarray(pixels).save(folder / f"{number}_{CLASSES[number % 3]}.png")
    return folder


@pytest.fixture(scope="session")
def first_site(finished, laboratory, tmp_path_factory):
    return scope_flwr.adapt(
        finished.path, laboratory, tmp_path_factory.mktemp("site") / "site"
    ).folder


@pytest.fixture
def site(first_site, tmp_path):
    return shutil.copytree(first_site, tmp_path / "site")
