"""Masks and findings, in the forms in which people keep them."""

import numpy as np
import pytest
from PIL import Image

from scope_flwr.config import resolve
from scope_flwr.data.cache import Cache
from scope_flwr.data.dataset import load_dataset
from scope_flwr.errors import ScopeError
from scope_flwr.federation.plan import catalog_of, make_plan
from tests.data.helpers import advised, encode, messages, pixels, refusal, settled, write

THREE = np.kron([[0, 1], [2, 0]], np.ones((16, 16))).astype(np.uint8)
TWO = (THREE > 0).astype(np.uint8)
RGB = np.array([(0, 0, 0), (128, 0, 0), (0, 128, 0)], np.uint8)


@pytest.fixture
def cache(tmp_path):
    return Cache(tmp_path / "cache", 1)


def in_palette(mask):
    image = Image.fromarray(mask)
    image.putpalette(RGB.tobytes())
    return image


def write_pairs(root, mask, image="{d}/images/{n}.jpg", place="{d}/masks/{n}.png", kind="PNG"):
    for d in ("east", "west"):
        for n in range(3):
            write(root / image.format(d=d, n=n), encode(np.tile(pixels(d, n), (4, 4, 1))))
            own = mask(d, n) if callable(mask) else mask
            write(root / place.format(d=d, n=n), encode(own, kind))
    return root


def assert_masks(root, cache, wanted, **stated):
    catalog = settled(root, cache, task="segmentation", **stated)
    assert catalog.domains == ["east", "west"] and len(catalog.samples) == 6
    for sample in catalog.samples:
        np.testing.assert_array_equal(catalog.mask_classes.read(sample), wanted)
    with load_dataset(catalog, 8, cache) as dataset:
        np.testing.assert_array_equal(np.load(dataset.masks_path), [wanted[2::4, 2::4]] * 6)
    return catalog


@pytest.mark.parametrize(
    ("mask", "kind", "wanted"),
    [
        (THREE, "PNG", THREE),
        (THREE.astype(np.uint16), "PNG", THREE),
        (np.stack([THREE] * 3, 2), "PNG", THREE),
        (in_palette(THREE), "PNG", THREE),
        (np.where(THREE == 2, 255, THREE * 128).astype(np.uint8), "PNG", THREE),
        (
            np.where(THREE == 2, 255, THREE).astype(np.uint8),
            "PNG",
            np.where(THREE == 2, 255, THREE),
        ),
        (255 * TWO, "PNG", TWO),
        (255 * TWO, "JPEG", TWO),
        (255 * TWO, "GIF", TWO),
        (Image.fromarray(TWO > 0), "PNG", TWO),
        (RGB[TWO], "PNG", TWO),
        (lambda d, n: TWO * (255 if d == "east" else 1), "PNG", TWO),
    ],
)
def test_each_form_of_mask_gives_the_classes(tmp_path, cache, mask, kind, wanted):
    assert_masks(write_pairs(tmp_path / "set", mask, kind=kind), cache, wanted)


@pytest.mark.parametrize(
    "places",
    [
        ("{d}/{n}.jpg", "{d}/{n}_mask.png"),
        ("all/{d}/train/images/{n}.jpg", "all/{d}/train/labels/{n}_mask.png"),
        ("images/{d}/{n}.jpg", "masks/{d}/{n}.png"),
    ],
)
def test_each_naming_pairs_them(tmp_path, cache, places):
    assert_masks(write_pairs(tmp_path / "set", TWO, *places), cache, TWO)


def test_a_manifest_may_name_the_masks(tmp_path, cache):
    root = write_pairs(tmp_path / "set", TWO, "a/{d}{n}.jpg", "b/{n}{d}.png")
    rows = [f"a/{d}{n}.jpg,b/{n}{d}.png,{d}\n" for d in ("east", "west") for n in range(3)]
    write(root / "list.csv", "image,outline,site\n" + "".join(rows))
    assert "mask_column=" in refusal(root, cache, task="segmentation")
    assert assert_masks(root, cache, TWO, mask_column="outline").problems == []


@pytest.mark.parametrize(
    "table",
    [
        "name,r,g,b\nsky,0,0,0\nroad,128,0,0\ncar,0,128,0\n",
        "0,sky,#000000\n1,road,#800000\n2,car,#008000\n",
        "0 0 0\tsky\n128 0 0\troad\n0 128 0\tcar\n",
    ],
)
def test_colours_need_a_table(tmp_path, cache, table):
    root = write_pairs(tmp_path / "set", RGB[THREE])
    assert "mask_classes=FILE" in refusal(root, cache, task="segmentation")
    named = str(write(tmp_path / "names.txt", table))
    assert assert_masks(root, cache, THREE, mask_classes=named).classes == [
        "0 sky",
        "1 road",
        "2 car",
    ]
    write(root / "class_dict.csv", table.replace("car", "Void"))
    assert_masks(root, cache, np.where(THREE == 2, 255, THREE))


def test_255_beside_1_is_not_guessed_and_any_value_can_be_ignored(tmp_path, cache):
    root = write_pairs(tmp_path / "set", lambda d, n: TWO * (255 if n else 1))
    assert_masks(
        root, cache, TWO, **advised(refusal(root, cache, task="segmentation"), "ignore_value")
    )
    assert_masks(write_pairs(root, THREE), cache, np.where(THREE, THREE - 1, 255), ignore_value="0")


def test_bad_masks_are_named_and_skipped_only_on_request(tmp_path, cache):
    root = write_pairs(tmp_path / "set", TWO)
    (root / "east/masks/0.png").unlink()
    write(root / "east/masks/1.png", encode(TWO[:20]))
    write(root / "west/masks/0.png", encode(THREE * 100, "JPEG"))
    write(root / "west/masks/9.png", encode(TWO))
    said = refusal(root, cache, task="segmentation")
    assert (
        "east/images/0.jpg has no mask" in said
        and "1.png is 32 × 20, and its image 32 × 32" in said
    )
    assert "west/masks/0.png cannot be read: as a JPEG" in said
    settings = resolve({"dataset": root, "task": "segmentation", "image_size": 8})
    with (
        pytest.raises(ScopeError, match="skip_bad_images"),
        make_plan(settings, catalog_of(settings)),
    ):
        pass
    with make_plan(settings.replace(skip_bad_images=True), catalog_of(settings)) as plan:
        assert sum(len(own.train) + len(own.val) for own in plan.split.clients) == 3
        assert "9.png" in messages(plan.dataset.catalog.problems, "spare-mask")


def findings_of(tmp_path, cache, header, rows, **stated):
    for number in range(len(rows)):
        write(tmp_path / f"set/{number}.png", encode(pixels(number)))
    lines = [f"path,site,{header}", *(f"{n}.png,{row}" for n, row in enumerate(rows))]
    catalog = settled(
        write(tmp_path / "set/a.csv", "\n".join(lines)), cache, task="multilabel", **stated
    )
    return catalog, [np.frombuffer(sample.present, np.int8).tolist() for sample in catalog.samples]


@pytest.mark.parametrize("both", ["a|B", "b; a", '"a,b"', "\"['a', 'b']\"", "a b"])
def test_joined_findings_and_a_site_that_lacks_one(tmp_path, cache, both):
    rows = [f"x,{both}", "x,b", "x,none", "x,", "x,a?", "y,a", "y,None"]
    catalog, found = findings_of(tmp_path, cache, "labels", rows)
    assert found == [[1, 1], [0, 1], [0, 0], [-1, -1], [-1, 0], [1, -1], [0, -1]]
    assert "y says nothing of" in messages(catalog.problems, "missing-class")
    assert [sample.label < 0 for sample in catalog.samples].index(True) == 3


def test_a_column_for_each_finding(tmp_path, cache):
    rows = ["x,61,1.0,0,F", "x,7,-1.0,yes,M", "y,30,,0,F", "y,45,0,u,F"]
    catalog, found = findings_of(tmp_path, cache, "age,edema,mass,sex", rows)
    assert catalog.classes == ["edema", "mass"] and found == [[1, 0], [-1, 1], [-1, 0], [0, -1]]
    assert "Unused columns: age, sex" in catalog.notes[0]
    with pytest.raises(ScopeError, match="row 2: age must be 1, 0"):
        findings_of(tmp_path, cache, "age,edema,mass,sex", rows, label_column="age+mass")
    assert findings_of(tmp_path, cache, "age,edema,mass,sex", rows, label_column="mass")[
        0
    ].classes == ["mass"]


@pytest.mark.parametrize("task", ["classification", "multilabel", "segmentation"])
def test_max_train_images_caps_a_domain_in_every_task(tiny, findings, scenes, task):
    data = {"multilabel": findings, "segmentation": scenes}.get(task, tiny["dataset"])
    settings = resolve(tiny | {"dataset": data, "task": task, "max_train_images": 13})
    with make_plan(settings, catalog_of(settings)) as plan:
        assert [len(own.train) + len(own.val) for own in plan.split.clients] == [13] * 3
        if task == "classification":
            own = plan.split.clients[0]
            assert np.bincount(plan.dataset.labels[[*own.train, *own.val]]).tolist() == [5, 5, 3]
