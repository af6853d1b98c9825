"""Folders that would be misread are noticed, and the user can say what they mean."""

import os

import pytest

from scope_flwr.config import resolve
from scope_flwr.config.arguments import read_file
from scope_flwr.data import text, walk
from scope_flwr.data.options import ReadingOptions
from scope_flwr.data.sources import list_images
from scope_flwr.errors import ScopeError
from scope_flwr.experiments.study import expand_study
from scope_flwr.federation.plan import catalog_of, make_plan, site_domains
from tests.data.helpers import (
    CLASSES,
    ITEMS,
    advised,
    assert_clean,
    encode,
    messages,
    pixels,
    refusal,
    settled,
    write,
    write_tree,
)

SIX_EACH = [dict.fromkeys(CLASSES, 6)]


@pytest.mark.parametrize(
    "place", ["{1}/{1}{0}/{2}.png", "a/b/{1}/x/{1}{0}/{2}0X/0.png", "{1}/patient{2}/{0}.png"]
)
def test_patients_below_classes_are_refused_with_their_layout(tmp_path, cache, place):
    root = write_tree(tmp_path / "set", place)
    catalog = settled(root, cache, **advised(refusal(root, cache), "layout"))
    assert list(catalog.counts().values()) == SIX_EACH
    assert all(sample.group for sample in catalog.samples)


@pytest.mark.parametrize("folder", ["images_00{2}/images", "batch {2}", "Patient_{2}"])
def test_unlikely_classes_need_to_be_confirmed(tmp_path, cache, folder):
    root = write_tree(tmp_path / "set", folder + "/{0}{1}.png")
    assert len(settled(root, cache, **advised(refusal(root, cache), "layout")).classes) == 3


@pytest.mark.parametrize("masks", ["{0}/{1}/masks/{2}.png", "{0}/{1}/images/{2}_mask.png"])
def test_masks_are_not_trained_on(tmp_path, cache, masks):
    write_tree(write_tree(tmp_path / "set", "{0}/{1}/images/{2}.png"), masks)
    assert "18 files are masks" in messages(assert_clean(tmp_path / "set", cache).problems, "masks")


def test_a_class_may_be_called_mask(tmp_path, cache):
    root = write_tree(tmp_path / "set", lambda d, c, n: f"{['mask', 'bare'][n > 0]}/{d}{c}{n}.png")
    assert settled(root, cache).classes == ["bare", "mask"]


def test_a_table_labels_the_split_that_has_no_class_folders(tmp_path, cache):
    places = ["train/{1}/images/{0}.png", "val/images/{0}{1}.png", "test/images/{0}{1}2.png"]
    root = write_tree(tmp_path / "set", lambda *item: places[item[2]].format(*item))
    write(
        root / "val/notes.txt", "".join(f"{d}{c}.png\t{c}\t0\t9\n" for d, c, n in ITEMS if n == 1)
    )
    catalog = settled(root, cache)
    assert catalog.splits() == {"set": {"train": 6, "val": 6}}
    assert [sample.split for sample in catalog.samples if sample.label < 0] == ["test"] * 6


def test_a_stated_layout_passes_wrappers_and_names_what_does_not_fit(tmp_path, cache):
    root = write_tree(tmp_path / "set", "download/{1}/{0}/p{2}/0.png")
    assert (
        "download/<class>/<domain>/<group>"
        in assert_clean(root, cache, layout="class/domain/group").notes[0]
    )
    assert "for a split" in refusal(root, cache, layout="*/class/split")
    assert "not as deep" in refusal(root, cache, layout="*/*/*/*/class")
    assert "names class twice" in refusal(root, cache, layout="class/class")
    with pytest.raises(ScopeError, match="domain, class, split, group, scan or"):
        ReadingOptions.given({"layout": "class/patient"})
    found = list_images([root], CLASSES, ReadingOptions(layout="*/class/*/group")).samples
    assert [(s.label, s.group) for s in found[:2]] == [(0, "p0"), (0, "p1")]


def test_class_folders_side_by_side_stay_apart(tmp_path, cache):
    names = ["A", "a", "N", "Ñ", ".22", ".45"]
    root = write_tree(tmp_path / "set", items=[(d, name, 0) for d in "xy" for name in names])
    write(root / "x/.old/0.png", encode(pixels(0)))
    catalog = settled(root, cache)
    assert catalog.counts() == {domain: dict.fromkeys(names, 1) for domain in "xy"}
    assert ".old" in messages(catalog.problems, "hidden-folder")
    found = list_images([root / "x"], names).samples
    assert all(sample.path.endswith(f"/{names[sample.label]}/0.png") for sample in found)


def test_domains_with_odd_names_can_be_named(tmp_path):
    latin = os.fsdecode("Köln".encode("latin-1"))
    names = [latin, "a,b", "ER+", "ER"]
    root = write_tree(tmp_path / "set", items=[(d, c, 0) for d in names for c in "xy"])
    settings = resolve({"dataset": root, "test_domain": "a,b", "source_domains": "ER++Köln"})
    assert site_domains(settings, catalog := catalog_of(settings)) == ["ER+", "Köln"]
    assert catalog.find_domain(latin) == "Köln"
    assert catalog.find_domains("ER,a,b", ",") == ["ER", "a,b"]


def test_an_image_that_a_source_has_too_is_left_out_of_the_score(tree):
    write(tree / "art/dog/copy.png", (tree / "real_world/dog/0.png").read_bytes())
    settings = resolve({"dataset": tree, "test_domain": "art", "image_size": 8})
    with make_plan(settings, catalog_of(settings)) as plan:
        assert (len(plan.split.test), plan.split.also_in_sources) == (9, 1)
        assert "1 images of art are also in a source" in plan.warnings[-1]


def test_deep_folders_and_knots_of_links_are_refused(tmp_path, cache):
    (tmp_path / "deep").joinpath(*"a" * (walk.DEEPEST + 1)).mkdir(parents=True)
    assert "more than 64 deep" in refusal(tmp_path / "deep", cache)
    for one in range(10):
        (tmp_path / f"knot/{one}").mkdir(parents=True)
        for other in range(10):
            (tmp_path / f"knot/{one}/to{other}").symlink_to(f"../{other}")
    assert "more than 16 ways" in refusal(tmp_path / "knot", cache)


def test_a_table_past_the_limit_is_not_opened(tmp_path, cache):
    os.truncate(path := write(tmp_path / "a.csv", "path,label\n"), text.MOST_TABLE_BYTES + 1)
    assert "limit for a table" in refusal(path, cache)


@pytest.mark.parametrize(
    "content",
    [
        "a: " + "[" * 2000 + "]" * 2000,
        "".join(f"k{n}: 1\n" for n in range(12_000)),
        "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40)),
        "#" * 1_000_001,
    ],
    ids=["deep", "wide", "aliases", "large"],
)
def test_yaml_has_limits(tmp_path, content):
    with pytest.raises(ScopeError, match="the limit of"):
        read_file(write(tmp_path / "a.yaml", content))


def test_a_sweep_has_a_limit():
    with pytest.raises(ScopeError, match="1,000,000 runs or more"):
        expand_study({"comm": range(1000), "batch_size": range(1, 1001)})
