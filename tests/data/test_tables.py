"""Split lists, manifests and Parquet."""

import shutil
from collections import Counter

import numpy as np
import pytest

from scope_flwr.data.dataset import load_dataset
from scope_flwr.data.options import ReadingOptions
from scope_flwr.data.scans.views import read_samples
from scope_flwr.data.sources import open_catalog
from scope_flwr.errors import ScopeError
from tests.data.helpers import (
    CLASSES,
    DOMAINS,
    ITEMS,
    SIZE,
    assert_clean,
    messages,
    pixels,
    write,
    write_shard,
    write_tree,
)
from tests.helpers import PER_IMAGE

MANIFEST = "path,label,domain\n" + "".join(f"{d}/{c}/{n}.png,{c},{d}\n" for d, c, n in ITEMS)


def write_lists(folder, first=0, line="{0}/{1}/{2}.png {3}\n", start=""):
    for domain in DOMAINS:
        for split, numbers in {"train": [0, 1], "crossval": [2], "test": [0, 1, 2]}.items():
            lines = [
                line.format(domain, name, n, label)
                for label, name in enumerate(CLASSES[::-1], first)
                for n in numbers
            ]
            write(folder / f"{domain}_{split}_kfold.txt", start + "".join(lines))
    return folder


@pytest.mark.parametrize("where", ["pictures", "pictures/lists", "lists", "."])
@pytest.mark.parametrize("first", [0, 1])
def test_lists_find_their_images(tree, cache, where, first):
    catalog = assert_clean(write_lists(tree.parent / where, first), cache)
    assert Counter(sample.split for sample in catalog.samples) == {"train": 12, "val": 6}
    assert {problem.kind for problem in catalog.problems} == {"repeated"}


def test_lists_saved_on_windows(tmp_path, cache):
    root = write_tree(tmp_path / "set", "{0}/{1}/my pic {2}.png")
    write_lists(root, 1, "{0}\\{1}\\my pic {2}.png\t{3} \r\n\r\n", "\ufeff")
    assert_clean(root, cache)


def test_lists_far_from_their_images_need_data_dir(tree, tmp_path, cache):
    lists = write_lists(tmp_path / "far/away/lists")
    assert "data_dir" in messages(open_catalog(str(lists), cache).problems, "missing-images")
    assert_clean(lists, cache, data_dir=str(tree))


def test_lists_do_not_guess_between_two_copies(tree, cache):
    shutil.copytree(tree, tree.with_name("blurred"))
    lists = write_lists(tree.with_name("lists"))
    assert "could be in any of" in messages(
        open_catalog(str(lists), cache).problems, "missing-images"
    )
    assert_clean(lists, cache, data_dir=str(tree))


def test_lists_of_flat_folders_keep_their_numbers(tmp_path, cache):
    root = write_tree(tmp_path / "set", "{0}/{1}{2}.png")
    catalog = open_catalog(str(write_lists(root, 1, "{0}/{1}{2}.png {3}\n")), cache)
    assert catalog.counts() == {domain: {"1": 3, "2": 3, "3": 3} for domain in DOMAINS}


def test_bad_lines_are_named(tree, cache):
    lines = [f"{d}/{c}/{n}.png {CLASSES.index(c)}" for d, c, n in ITEMS]
    lines[:3] = ["art/café/0.png 2", "art/café/1.png", "art/café/gone.png 0"]
    problems = open_catalog(str(write(tree / "all.txt", "\n".join(lines))), cache).problems
    assert "line 1" in messages(problems, "conflicting-label")
    assert "line 2" in messages(problems, "bad-row")
    assert "line 3" in messages(problems, "missing-file")


@pytest.mark.parametrize(
    "content",
    [
        MANIFEST,
        "\ufeffMy images;;\r\n\r\n" + MANIFEST.replace(",", ";").replace("\n", "\r\n") + ";;\r\n",
        MANIFEST.upper().replace("/", "\\"),
        MANIFEST.replace(",", "\t").encode("utf-16"),
        MANIFEST.replace(",", " , ").encode("cp1252"),
        MANIFEST.replace("\nart/", "\nC:\\Users\\me\\art/").replace("\nreal", "\n/mnt/old/real"),
        MANIFEST.replace("domain", "notes"),
    ],
    ids=["plain", "excel", "case", "utf-16", "cp1252", "absolute", "no-domain"],
)
def test_manifests_match_a_clean_copy(tree, cache, content):
    assert assert_clean(write(tree / "list.csv", content), cache).problems == []


def test_a_manifest_in_a_folder_gives_the_labels(tmp_path, cache):
    root = write_tree(tmp_path / "set", "images/{0}{1}{2}.png")
    for domain in DOMAINS:
        rows = [f"images/{d}{c}{n}.png,{c}\n" for d, c, n in ITEMS if d == domain]
        write(root / f"{domain}_labels.csv", "path,label\n" + "".join(rows))
    assert_clean(root, cache)


def test_missing_files_are_named_with_their_rows(tree, cache):
    path = write(tree / "list.csv", "Title\n" + MANIFEST.replace("art/dog/0", "art/dog/gone"))
    write(tree / "art/dog/1.png", b"")
    with pytest.raises(ScopeError, match=r"(?s)row 6: art/dog/gone.png.*dog/1.png"):
        load_dataset(open_catalog(str(path), cache), SIZE, cache)


def test_shards_match_a_clean_copy(tree, tmp_path, cache):
    write_shard(tmp_path / "hub/data/train-00000-of-00002.parquet", ITEMS[:7])
    last = write_shard(tmp_path / "hub/data/train-00001-of-00002.parquet", ITEMS[7:])
    catalog = assert_clean(tmp_path / "hub", cache)
    assert {sample.split for sample in catalog.samples} == {"train"}
    last.write_bytes(last.read_bytes()[:100])
    assert last.name in messages(open_catalog(str(tmp_path / "hub"), cache).problems, "bad-shard")
    last.unlink()
    problems = open_catalog(str(tmp_path / "hub"), cache).problems
    assert last.name in messages(problems, "missing-file")


def test_rows_can_be_read_in_any_order(tmp_path, cache):
    samples = open_catalog(str(write_shard(tmp_path / "a.parquet")), cache).samples
    order = [9, 17, 2, 2, 3, 0]
    for row, image in zip(
        order, read_samples([samples[i] for i in order], SIZE, PER_IMAGE), strict=True
    ):
        np.testing.assert_array_equal(image, pixels(*ITEMS[row]))


def test_groups_come_from_a_column_or_a_pattern(tmp_path, cache):
    with_column = write_shard(tmp_path / "a.parquet", group=[n + 5 for _, _, n in ITEMS])
    assert {s.group for s in open_catalog(str(with_column), cache).samples} == {"5", "6", "7"}
    with_gap = write_shard(tmp_path / "c.parquet", group=[None] + [1] * 17)
    assert "row 0" in messages(open_catalog(str(with_gap), cache).problems, "ungrouped")
    plain = str(write_shard(tmp_path / "b.parquet"))
    catalog = open_catalog(plain, cache, ReadingOptions(group_pattern=r"p([01])"))
    assert {sample.group for sample in catalog.samples} == {"0", "1", ""}
    assert "6 of 18" in messages(catalog.problems, "ungrouped")
    assert "art and real_world" in messages(catalog.problems, "split-group")
    with pytest.raises(ScopeError, match="group_pattern"):
        open_catalog(plain, cache, ReadingOptions(group_pattern="("))


def test_the_fingerprint_follows_content_not_form(tree, tmp_path, cache):
    def fingerprint(source):
        with load_dataset(open_catalog(str(source), cache), SIZE, cache) as dataset:
            return dataset.fingerprint

    clean = fingerprint(tree)
    assert fingerprint(write_shard(tmp_path / "a.parquet", ITEMS[::-1])) == clean
    (tree / "art/dog/0.png").rename(tree / "art/train/9.png")
    assert fingerprint(tree) != clean
