"""What the cells and columns of a table of findings mean, and when the user must say."""

import numpy as np
import pytest

from scope_flwr.config import resolve
from scope_flwr.data.cache import Cache
from scope_flwr.data.catalog import raise_errors
from scope_flwr.errors import ScopeError
from scope_flwr.federation.plan import catalog_as_read
from tests.data.helpers import advised, encode, pixels, settled, write


@pytest.fixture
def read(tmp_path):
    """The findings of each image by name, as `data` and `run` read a table."""

    def read(header, rows, place="{n}.png", **stated):
        names = [place.format(n=n, half=n // 2) for n in range(len(rows))]
        for name in names:
            write(tmp_path / "set" / name, encode(pixels(name)))
        lines = [f"path,{header}", *map(",".join, zip(names, rows, strict=True))]
        table = write(tmp_path / "set/a.csv", "\n".join(lines))
        given = {"dataset": table, "task": "multilabel", "cache_dir": tmp_path / "cache"}
        read.catalog = catalog = catalog_as_read(resolve(given | stated))
        raise_errors(catalog.problems)
        cells = np.array([np.frombuffer(sample.present, np.int8) for sample in catalog.samples])
        return dict(zip(catalog.classes, cells.T.tolist(), strict=True))

    return read


def refused(read, *table, **stated):
    with pytest.raises(ScopeError) as error:
        read(*table, **stated)
    return str(error.value)


def test_many_blanks_are_asked_about_and_mean_what_the_user_says(read):
    table = "edema,mass", ["1.0,", ",1.0", "0.0,-1.0", ",", "-1.0,0.0", ",NaN"]
    said = refused(read, *table)
    assert "a.csv, 6 cells of edema, mass are blank" in said
    absent = advised(said, "blank_means")
    assert read(*table, **absent) == {"edema": [1, 0, 0, 0, -1, 0], "mass": [0, 1, -1, 0, 0, 0]}
    assert read(*table, **absent, uncertain_means="present")["mass"] == [0, 1, 1, 0, 0, 0]
    for stated in ({"blank_means": "unknown"}, {"label_checks": False}):
        assert read(*table, **stated)["edema"] == [1, -1, 0, -1, -1, -1]


def test_blank_cells_of_joined_findings_likewise(read):
    table = "labels", ["a|b", "", "b", "a?"]
    assert "blank_means=absent" in refused(read, *table)
    found = read(*table, blank_means="absent", uncertain_means="present")
    assert found == {"a": [1, 0, 0, 1], "b": [1, 0, 1, 0]}


def test_withheld_test_labels_and_a_sites_missing_column_stay_unknown(read):
    rows = ["train,1", "train,", "test,", "test,"]
    assert read("split,a", rows, blank_means="absent") == {"a": [1, 0, -1, -1]}
    assert read("site,a,b", ["x,1,0", "x,0,1", "y,1,", "y,0,"])["b"] == [0, 1, -1, -1]


def test_minus_one_beside_no_zero_is_asked_about(read):
    table = "a,b", ["1,-1", "-1,1", "-1,-1"]
    stated = advised(refused(read, *table), "uncertain_means")
    assert read(*table, **stated) == {"a": [1, 0, 0], "b": [0, 1, 0]}


@pytest.mark.parametrize("name", ["is_valid", "kfold", "QC passed", "isTrain", "Sex", "reviewed"])
def test_bookkeeping_is_no_finding_unless_it_is_named(read, name):
    table = f"a,{name},left effusion", ["1,0,1", "0,1,1", "0,1,0"]
    assert list(read(*table)) == ["a", "left effusion"]
    assert name in read(*table, label_column=f"a+{name}")
    assert name in read(*table, label_checks=False)


@pytest.mark.parametrize("name", ["train", "Male", "is_pediatric", "needs review", "skin fold"])
def test_a_column_that_may_be_either_is_asked_about(read, name):
    table = f"ER+,{name},HER2+", ["1,0,1", "0,1,0"]
    assert list(read(*table, **advised(refused(read, *table), "label_column"))) == ["ER+", "HER2+"]


@pytest.mark.parametrize(
    "cells",
    [
        ['"{""a"": 1, ""b"": 0}"', '"{""a"": 0, ""b"": 1}"'],
        ['"[{""choices"": [""a"", ""b""]}]"', "[]"],
        ['"[1, 0, 1]"', '"[0, 1, 0]"'],
        ["1 0", "0 1"],
        ['"[10, 20, 30.5, 40]"', '"[1, 2, 33, 4]"'],
    ],
)
@pytest.mark.parametrize("task", ["multilabel", "classification"])
def test_json_and_bare_marks_are_no_names(read, cells, task):
    assert "a.csv has in 'labels'" in refused(read, "labels", cells, task=task)


@pytest.mark.parametrize(
    ("cells", "cause"),
    [("0000", "never present"), ("1111", "never absent"), ("1100", "throughout each domain")],
)
def test_a_finding_with_one_value_is_refused_only_in_a_whole_set(read, tmp_path, cells, cause):
    table = "site,a,b", [f"{s},{a},{b}" for s, a, b in zip("xxyy", "0101", cells, strict=True)]
    said = refused(read, *table)
    assert f"{cause}: b." in said
    assert list(read(*table, **advised(said, "label_column"))) == ["a"]
    # So a deployed site and an evaluation read their tables.
    own = settled(tmp_path / "set/a.csv", Cache(tmp_path / "cache", 1), task="multilabel")
    assert own.classes == ["a", "b"]


def test_a_slip_or_a_spreadsheets_spelling_does_not_lose_a_finding(read):
    assert read("a,b", ['"1,0",1E+00', '"0,0",−1.0', "0,0"]) == {"a": [1, 0, 0], "b": [1, -1, 0]}
    assert "row 3: b must be 1, 0" in refused(read, "a,b", ["1,1", "0,#REF!", "0,0"])


def test_patients_in_the_paths_are_groups(read):
    table = "a", ["1", "0", "0", "1"], "train/patient{half:03}/study{n}/view.png"
    read(*table)
    first, second, third, _ = (sample.group for sample in read.catalog.samples)
    assert first == second != third
    for stated in ({"group_column": "none"}, {"label_checks": False}):
        read(*table, **stated)
        assert not any(sample.group for sample in read.catalog.samples)
