"""The choice among readers, and adding one."""

import json
import pickle

import numpy as np
import pytest

from scope_flwr.data import readers
from scope_flwr.data.catalog import Entry
from scope_flwr.data.readers.base import DataSource, Reader
from scope_flwr.data.scans.views import read_samples
from scope_flwr.data.sources import list_images
from tests.data.helpers import (
    CLASSES,
    ITEMS,
    SIZE,
    assert_clean,
    pixels,
    refusal,
    settled,
    write,
    write_shard,
    write_tree,
)
from tests.helpers import PER_IMAGE


# docs/architecture.md gives this as its example.
class TagFiles(Reader):
    """Reads `X.png` beside `X.tags`, which holds {"site": ..., "label": ...}."""

    name = "images with .tags files"
    suffixes = (".tags",)

    def read(self, source: DataSource) -> list[Entry]:
        entries = []
        for path in source.files(self.suffixes):
            image, tags = str(path.with_suffix(".png")), json.loads(path.read_text())
            entries.append(Entry(name=image, path=image, domain=tags["site"], label=tags["label"]))
        return source.complete(entries)


@pytest.fixture
def tagged(tmp_path, monkeypatch):
    monkeypatch.setattr(readers, "READERS", [*readers.READERS, TagFiles()])
    root = write_tree(tmp_path / "tagged", lambda *item: f"{ITEMS.index(item)}.png")
    for number, (site, label, _) in enumerate(ITEMS):
        write(root / f"{number}.tags", json.dumps({"site": site, "label": label}))
    return root


def test_a_new_reader_needs_only_its_class_and_its_place_in_the_list(tagged, cache):
    assert not assert_clean(tagged, cache).problems
    (tagged / "0.tags").unlink()
    assert [problem.kind for problem in settled(tagged, cache).problems] == ["unlisted"]
    labels = [sample.label for sample in list_images([tagged], CLASSES, cache=cache).samples]
    assert len(labels) == len(ITEMS) and labels.count(-1) == 1


def test_a_stored_run_does_not_ask_a_reader_that_is_newer_than_it(tagged, cache):
    write(tagged / "labels.csv", "path,label\n0.png,old\n1.png,older")
    assert settled(tagged, cache).classes == list(CLASSES)
    assert settled(tagged, cache, label_checks=False).classes == ["old", "older"]


def test_two_readers_that_both_fit_are_refused_by_name(tmp_path, cache):
    shard = write_shard(tmp_path / "set/art.parquet")
    images = np.stack([pixels("arrays", n) for n in range(2)])
    np.savez(tmp_path / "set/arrays.npz", train_images=images, train_labels=[[0], [1]])
    assert "both .npz files and Parquet or Arrow files" in refusal(shard.parent, cache)
    assert_clean(shard, cache)
    stored = list_images([shard], CLASSES, cache=cache).samples
    copied = pickle.loads(pickle.dumps(stored))  # A study sends samples to its workers so.
    assert np.array_equal(next(read_samples(copied, SIZE, PER_IMAGE)), pixels(*ITEMS[0]))


def test_a_stored_run_still_reads_parquet_and_npz_files_together(tmp_path, cache):
    shard = write_shard(tmp_path / "set/art.parquet")
    images = np.stack([pixels("arrays", n) for n in range(2)])
    np.savez(tmp_path / "set/arrays.npz", train_images=images, train_labels=[["dog"], ["dog"]])
    assert len(settled(shard.parent, cache, label_checks=False).samples) == len(ITEMS) + 2
