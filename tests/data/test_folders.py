import unicodedata
from collections import Counter

import pytest

from scope_flwr.data.dataset import load_dataset
from scope_flwr.data.names import fold, sort_key
from scope_flwr.data.sources import list_images, open_catalog
from scope_flwr.errors import ScopeError
from tests.data.helpers import (
    CLASSES,
    ITEMS,
    SIZE,
    assert_clean,
    encode,
    messages,
    pixels,
    write,
    write_shard,
    write_tree,
)

SPLIT = ("train", "crossval", "Test")


@pytest.mark.parametrize(
    "place",
    [
        "{0}/{1}/{2}.png",
        "PACS/kfold/{0}/{1}/{2}.JPG",
        "{0}/images/{1}/{2}.jpeg",
        lambda d, c, n: f"{d}/{'images/' * (d == 'art')}{c}/{n}.png",
        lambda d, c, n: f"{d if d == 'art' else ('Real World', 'Real_World', d)[n]}/{c}/{n}.png",
        lambda d, c, n: (
            f"{d}/{c if d == 'art' else unicodedata.normalize('NFD', c.title())}/{n}.png"
        ),
    ],
)
def test_layouts_and_spellings_match_a_clean_copy(tmp_path, cache, place):
    catalog = assert_clean(write_tree(tmp_path / "set", place), cache)
    assert catalog.problems == []


@pytest.mark.parametrize("order", ["{d}/{s}/{c}", "{s}/{d}/{c}", "{d}/{c}/{s}", "x/{d}/{s}/i/{c}"])
def test_split_folders_are_never_classes(tmp_path, cache, order):
    write_tree(tmp_path / "set", lambda d, c, n: order.format(d=d, c=c, s=SPLIT[n]) + "/0.png")
    catalog = assert_clean(tmp_path / "set", cache)
    assert Counter(s.split for s in catalog.samples) == {"train": 6, "val": 6, "test": 6}


def test_a_full_folder_counts_no_image_twice(tmp_path, cache):
    write_tree(tmp_path / "set", lambda d, c, n: f"{d}/{SPLIT[n]}/{c}/0.png", ITEMS[1:])
    write_tree(tmp_path / "set", "{0}/full/{1}/{2}.png")
    catalog = assert_clean(tmp_path / "set", cache)
    assert "17 images" in messages(catalog.problems, "repeated")


@pytest.mark.parametrize("inside", ["", "images/", "train/"])
def test_plain_class_folders_are_one_domain(tmp_path, cache, inside):
    write_tree(tmp_path / "clinic", inside + "{1}/{0}{2}.png")
    catalog = open_catalog(str(tmp_path / "clinic"), cache)
    assert catalog.counts() == {"clinic": dict.fromkeys(CLASSES, 6)}


def test_junk_is_ignored_and_other_formats_are_counted(tree, cache):
    junk = [".DS_Store", "art/dog/._0.png", "art/dog/Thumbs.db", "__MACOSX/art/dog/0.png"]
    for name in [*junk, "art/.ipynb_checkpoints/0.png", "README", "art/dog/notes.txt"]:
        write(tree / name, "Not an image.")
    write(tree / "saved.csv", "path,label,confidence\nart/dog/0.png,dog,0.9\n")
    assert assert_clean(tree, cache).problems == []
    for name in ("a.nii", "b.nii", "c.SVS"):
        write(tree / "art/dog" / name, "x")
    assert "2 .nii, 1 .svs" in messages(assert_clean(tree, cache).problems, "unread-format")


@pytest.mark.parametrize("stray", ["cover.png", "figures/a.png", "PACS/art/a.png"])
def test_images_outside_class_folders_are_reported(tmp_path, cache, stray):
    write_tree(tmp_path / "set/PACS")
    write(tmp_path / "set" / stray, encode(pixels("stray")))
    assert stray in messages(assert_clean(tmp_path / "set", cache).problems, "no-class")


def test_links_are_followed_but_not_in_circles(tree, tmp_path, cache):
    for number, name in enumerate(["art/dog/0.png", "real_world"]):
        (tree / name).symlink_to((tree / name).rename(tmp_path / f"moved{number}"))
    (tree / "art/loop").symlink_to(tree)
    assert_clean(tree, cache)


def test_a_missing_class_keeps_every_index(tmp_path, cache):
    root = write_tree(tmp_path / "set", items=ITEMS[3:])
    (root / "art/café").mkdir()
    catalog = open_catalog(str(root), cache)
    assert catalog.counts()["art"] == {"café": 0, "dog": 3, "train": 3}
    assert "art has no images of: café" in messages(catalog.problems, "missing-class")
    assert "art/café" in messages(catalog.problems, "empty-folder")


def test_domains_with_no_class_in_common_are_listed(tmp_path, cache):
    root = write_tree(tmp_path / "set", items=[("a", "dog", 0), ("b", "hund", 0)])
    with pytest.raises(ScopeError, match="a has dog; b has hund"):
        load_dataset(open_catalog(str(root), cache), SIZE, cache)


def test_mistyped_names_get_the_nearest(tree, cache):
    catalog = open_catalog(str(tree), cache)
    assert catalog.find_domain("Réal World") == "real_world"
    with pytest.raises(ScopeError, match="Did you mean 'real_world'"):
        catalog.find_domain("real_wrld")
    with pytest.raises(ScopeError, match=r"Did you mean '.*pictures/art'"):
        open_catalog(str(tree.with_name("picturs") / "art"), cache)


def test_folding_keeps_different_names_apart():
    names = ["1", "-1", "01", "1_2", "12", "HER2-", "HER2+", "HER2", "か", "が"]
    assert len({fold(name) for name in names}) == len(names)
    assert fold("art.") == fold("art\0") == fold("\u200bart") == "art"
    assert sorted(["c10", "C2", "b", "10", "9"], key=sort_key) == ["9", "10", "b", "C2", "c10"]


def test_list_images_labels_what_it_can(tree, tmp_path):
    loose = write(tmp_path / "new.png", encode(pixels("new")))
    write(tree / "art/dog/._0.png", "junk")
    catalog = list_images([tree / "art", loose, loose], ["Train", "Dog", "Cafe"])
    assert [sample.label for sample in catalog.samples] == [2] * 3 + [1] * 3 + [0] * 3 + [-1]
    assert "1 of 10" in messages(catalog.problems, "unlabelled")
    assert list_images([loose], CLASSES).problems == []
    shard = list_images([write_shard(tmp_path / "a.parquet")], CLASSES)
    assert [sample.label for sample in shard.samples] == [CLASSES.index(c) for _, c, _ in ITEMS]
    with pytest.raises(ScopeError, match="no file or folder"):
        list_images([tmp_path / "gone.png"], CLASSES)
