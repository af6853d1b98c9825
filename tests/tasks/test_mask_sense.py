"""Masks that can be read, but would not mean what their makers meant."""

import io

import numpy as np
import pytest
from PIL import Image, ImageFilter, ImageOps

from scope_flwr.data.cache import Cache
from scope_flwr.data.dataset import load_dataset
from tests.data.helpers import advised, encode, refusal, settled, write

TASK = {"task": "segmentation"}
SIDE = 96
Y, X = np.mgrid[: 3 * SIDE, : 3 * SIDE]
# A disc with a cup in it, and apart from them a piece of cup that touches the background.
LARGE = np.select([np.hypot(Y - 100, X - 110) < r for r in (35, 75)], [2, 1]).astype(np.uint8)
LARGE[np.hypot(Y - 230, X - 220) < 36] = 2
TRUTH = LARGE[1::3, 1::3]
OBJECT = (TRUTH > 0).astype(np.uint8)


@pytest.fixture
def cache(tmp_path):
    return Cache(tmp_path / "cache", 1)


def write_set(root, mask, sites=("east", "west"), place="{d}/masks/{n}.png", kind="PNG", count=3):
    for site in sites:
        for n in range(count):
            own = mask(site, n) if callable(mask) else mask
            image = np.full(np.asarray(own).shape[:2], 40 * n, np.uint8)
            write(root / site / "images" / f"{n}.png", encode(image))
            write(root / place.format(d=site, n=n), encode(own, kind))
    return root


def masks_of(root, cache, **stated):
    catalog = settled(root, cache, **TASK, **stated)
    return catalog.classes, [catalog.mask_classes.read(sample) for sample in catalog.samples]


def blurred(values, how=Image.Resampling.BILINEAR):
    image = Image.fromarray(np.array(values, np.uint8)[LARGE])
    if how == "gauss":
        return image.filter(ImageFilter.GaussianBlur(4)).resize((SIDE, SIDE))
    return image.resize((SIDE, SIDE), how)


@pytest.mark.parametrize("how", [Image.Resampling.BILINEAR, Image.Resampling.LANCZOS, "gauss"])
@pytest.mark.parametrize(
    ("values", "classes"),
    [
        ([0, 128, 255], ["0", "128", "255"]),
        ([0, 60, 120], ["0", "60", "120"]),
        ([(0, 0, 0), (255, 0, 0), (255, 255, 0)], ["0", "1 red", "3 yellow"]),
    ],
)
def test_soft_edges_snap_to_the_real_levels(tmp_path, cache, values, classes, how):
    found, masks = masks_of(write_set(tmp_path / "set", blurred(values, how)), cache)
    assert found == classes and (masks[0] == TRUTH).mean() > 0.99
    assert 1 not in masks[0][62:, 58:]  # no seam of disc grows around the piece of cup


def test_a_table_names_blurred_colours_and_settles_blurred_numbers(tmp_path, cache):
    root = write_set(tmp_path / "set", blurred([(0, 0, 0), (200, 30, 30), (20, 90, 220)]))
    assert "have 2 colours" in refusal(root, cache, **TASK)
    table = write(tmp_path / "t.csv", "back,#000000\ndisc,#c81e1e\ncup,#145adc\n")
    assert (masks_of(root, cache, mask_classes=str(table))[1][0] == TRUTH).mean() > 0.99
    write_set(root, blurred([0, 10, 20]))
    assert "blurred edges" in refusal(root, cache, **TASK)
    write(table, "0,back,0\n1,disc,10\n2,cup,20\n")
    assert (masks_of(root, cache, mask_classes=str(table))[1][0] == TRUTH).mean() > 0.99


def test_two_classes_are_still_cut_at_half_their_brightness(tmp_path, cache):
    lines = Image.fromarray(np.uint8(255 * (abs(Y - 0.7 * X) % 60 < 4))).resize((SIDE, SIDE))
    resaved = Image.open(io.BytesIO(encode(255 * OBJECT, "JPEG", quality=60)))
    for soft in (lines, resaved, blurred([0, 255, 255])):
        classes, masks = masks_of(write_set(tmp_path / "set", soft), cache)
        assert classes == ["0", "1"]
        np.testing.assert_array_equal(masks[0], np.asarray(soft) > 127)


def test_a_thin_class_between_two_others_is_no_blend(tmp_path, cache):
    mask = np.zeros((32, 32), np.uint8)
    mask[8:24, 8:24], mask[9:23, 9:23] = 128, 255
    np.testing.assert_array_equal(masks_of(write_set(tmp_path, mask), cache)[1][0], mask // 127)


def test_a_blurred_rim_is_kept_or_refused_but_never_lost(tmp_path, cache):
    def rim(width):
        far = np.hypot(Y - 140, X - 150)
        large = np.select([far < 70, far < 70 + width], [0, 128], 255).astype(np.uint8)
        return Image.fromarray(large).resize((SIDE, SIDE), Image.Resampling.BILINEAR)

    assert masks_of(write_set(tmp_path / "a", rim(15)), cache)[0] == ["0", "128", "255"]
    assert "likeliest are 0, 128, 255" in refusal(write_set(tmp_path / "b", rim(9)), cache, **TASK)
    table = write(tmp_path / "t.csv", "0,cup,0\n1,disc,128\n2,back,255\n")
    assert len(masks_of(tmp_path / "b", cache, mask_classes=str(table))[0]) == 3


def test_a_small_third_class_in_a_jpeg_is_not_lost(tmp_path, cache):
    mask = np.array([255, 128, 0], np.uint8)[TRUTH]
    root = write_set(tmp_path / "set", mask, place="{d}/masks/{n}.jpg", kind="JPEG")
    assert "Save masks as PNG" in refusal(root, cache, **TASK)


def cells(numbers):
    mask = np.zeros((80, 80), np.uint16)
    for place, number in enumerate(numbers):
        mask[place // 20 * 4 :, place % 20 * 4 :][:3, :3] = number
    return mask


@pytest.mark.parametrize(
    "numbers",
    [
        lambda n: range(1, 3 + 2 * n),
        lambda n: range(1, 13),
        lambda n: range(1, 300 + n),
        lambda n: range(1000 + 20 * n, 1015 + 20 * n),
    ],
)
def test_numbered_objects_are_refused_and_can_be_merged(tmp_path, cache, numbers):
    root = write_set(tmp_path / "set", lambda _, n: cells(numbers(n)))
    said = refusal(root, cache, **TASK)
    assert "look like instances" in said
    classes, masks = masks_of(root, cache, **advised(said, "mask_values"))
    assert classes == ["0", "1"]
    np.testing.assert_array_equal(masks[2], cells(numbers(2)) > 0)


def test_many_real_classes_are_read(tmp_path, cache):
    stripes = np.tile(np.arange(21, dtype=np.uint8).repeat(3), (63, 1))
    assert len(masks_of(write_set(tmp_path / "a", stripes), cache)[0]) == 21
    root = write_set(tmp_path / "b", cells(range(1, 13)))
    for stated in ({"mask_values": "classes"}, {"label_checks": False}):
        assert len(masks_of(root, cache, **stated)[0]) == 13


def test_mostly_ignored_pixels_are_refused(tmp_path, cache):
    root = write_set(tmp_path / "set", np.array([255, 1, 2], np.uint8)[TRUTH])
    stated = advised(refusal(root, cache, **TASK), "ignore_value")
    assert masks_of(root, cache, **stated)[0] == ["1", "2", "255"]
    assert masks_of(root, cache, ignore_value="255")[0] == ["1", "2"]


def test_sites_that_write_their_classes_differently_are_refused(tmp_path, cache):
    root = write_set(tmp_path / "set", lambda site, _: TRUTH * (1 if site == "east" else 100))
    assert "east hold 0, 1, 2, and those of west hold 0, 100, 200" in refusal(root, cache, **TASK)
    table = write(tmp_path / "t.csv", "0,back,0\n1,disc,100\n2,cup,200\n")
    np.testing.assert_array_equal(masks_of(root, cache, mask_classes=str(table))[1], [TRUTH] * 6)
    small = 255 * (TRUTH == 2).astype(np.uint8)
    write_set(root, lambda site, _: small if site == "east" else 255 - small)
    assert "black and white swapped" in refusal(root, cache, **TASK)


@pytest.mark.parametrize(
    ("right", "rival", "name"),
    [
        ("{d}/1st_manual/{n}_manual1.png", "{d}/mask/{n}_mask.png", "1st_manual"),
        ("{d}/labels/{n}.png", "{d}/lung_masks/{n}.png", "labels"),
        ("{d}/masks/{n}.png", "{d}/rater2/{n}.png", "masks"),
        ("{d}/hand/left/m{n}.png", "{d}/masks/{n}.png", "hand/left"),
        ("{d}/images/{n}_gt.png", "{d}/images/{n}_mask.png", "_gt"),
    ],
)
def test_a_rival_set_of_masks_is_refused_until_one_is_chosen(tmp_path, cache, right, rival, name):
    write_set(root := tmp_path / "set", 255 * OBJECT, place=right)
    write_set(root, np.full_like(OBJECT, 255), place=rival)
    assert advised(refusal(root, cache, **TASK), "mask_source") == {"mask_source": name}
    catalog = settled(root, cache, **TASK, mask_source=name)
    assert catalog.domains == ["east", "west"] and catalog.problems == []
    np.testing.assert_array_equal(masks_of(root, cache, mask_source=name)[1], [OBJECT] * 6)


def test_each_site_may_have_its_own_name_for_the_masks(tmp_path, cache):
    write_set(root := tmp_path / "set", OBJECT, ["east"])
    write_set(root, OBJECT, ["west"], "{d}/labels/{n}.png")
    np.testing.assert_array_equal(masks_of(root, cache)[1], [OBJECT] * 6)


def test_two_columns_of_masks_are_not_guessed_between(tmp_path, cache):
    write_set(root := tmp_path / "set", OBJECT, ["east"], "{d}/a/{n}.png")
    write_set(root, 1 - OBJECT, ["east"], "{d}/b/{n}.png")
    rows = "".join(f"east/images/{n}.png,east/a/{n}.png,east/b/{n}.png\n" for n in range(3))
    table = write(root / "t.csv", f"path,mask,gt\n{rows}")
    assert "mask_column=mask or mask_column=gt" in refusal(table, cache, **TASK)


# Every orientation on an oblong, and a quarter turn on a square, where the size cannot tell.
@pytest.mark.parametrize(("orientation", "width"), [*((n, 80) for n in range(2, 9)), (6, SIDE)])
def test_a_mask_is_turned_with_its_image_as_the_user_says(tmp_path, cache, orientation, width):
    stored, exif = OBJECT[:, :width], Image.Exif()
    exif[0x0112] = orientation
    image = write(tmp_path / "set/images/a.jpg", encode(255 * stored, "JPEG", exif=exif))
    upright = np.asarray(ImageOps.exif_transpose(Image.open(image))) > 127
    mask, root = write(tmp_path / "set/masks/a.png", encode(stored)), tmp_path / "set"
    stated = advised(refusal(root, cache, **TASK), "mask_orientation")
    np.testing.assert_array_equal(masks_of(root, cache, **stated)[1], [upright])
    write(mask, encode(stored, exif=exif))  # with the image's tag, nothing is in doubt
    for given in ({}, stated):
        np.testing.assert_array_equal(masks_of(root, cache, **given)[1], [upright])
    write(mask, encode(upright.astype(np.uint8)))
    np.testing.assert_array_equal(masks_of(root, cache, mask_orientation="upright")[1], [upright])


def test_the_cache_keeps_each_reading_of_a_mask_apart(tmp_path, cache):
    exif = Image.Exif()
    exif[0x0112] = 3
    write(tmp_path / "set/images/a.jpg", encode(255 * OBJECT, "JPEG", exif=exif))
    write(tmp_path / "set/masks/a.png", encode(OBJECT))
    for stated, wanted in (("upright", OBJECT), ("stored", OBJECT[::-1, ::-1])):
        catalog = settled(tmp_path / "set", cache, **TASK, mask_orientation=stated)
        with load_dataset(catalog, SIDE, cache) as dataset:
            np.testing.assert_array_equal(np.load(dataset.masks_path), [wanted])


@pytest.mark.parametrize(
    "names", [("patient01", "patient02"), ("TCGA_CS_4941", "TCGA_DU_5872", "TCGA_HT_7473")]
)
def test_patients_folders_are_no_domains(tmp_path, cache, names):
    root = write_set(tmp_path / "set", OBJECT, names)
    catalog = settled(root, cache, **TASK, **advised(refusal(root, cache, **TASK), "layout"))
    assert catalog.domains == ["set"] and {s.group for s in catalog.samples} == set(names)
    for stated in ({"layout": "domain"}, {"label_checks": False}):
        assert settled(root, cache, **TASK, **stated).domains == list(names)


def test_numbered_sites_are_domains(tmp_path, cache):
    names = ["site_001", "site_002", "site_003"]
    assert settled(write_set(tmp_path / "set", OBJECT, names), cache, **TASK).domains == names
