"""Masks as annotation tools and competitions write them."""

import json
import shutil

import cv2
import numpy as np
import pytest
from PIL import Image
from pycocotools import mask as coco_mask

import scope_flwr
from scope_flwr.data.cache import Cache
from scope_flwr.data.dataset import load_dataset
from scope_flwr.data.renumbering import Renumbering
from scope_flwr.data.sources import list_images
from tests.data.helpers import advised, encode, messages, refusal, settled, write
from tests.helpers import same, tensors

pytestmark = pytest.mark.filterwarnings("ignore:__array__ implementation:DeprecationWarning")

TASK = {"task": "segmentation"}
WIDTH, HEIGHT = 40, 30
TRIANGLE = [2.5, 2.2, 20.7, 3.1, 9.4, 25.6]
BLOB = np.zeros((HEIGHT, WIDTH), np.uint8)
BLOB[4:20, 25:33], BLOB[10:12, 27:40] = 1, 1


@pytest.fixture
def cache(tmp_path):
    return Cache(tmp_path / "cache", 1)


@pytest.fixture
def root(tmp_path):
    return tmp_path / "set"


def picture(path, **options):
    rng = np.random.default_rng(list(str(path).encode()))
    pixels = rng.integers(0, 256, (HEIGHT, WIDTH, 3), dtype=np.uint8)
    return write(path, encode(pixels, "JPEG" if path.suffix == ".jpg" else "PNG", **options))


def square(left, top, side):
    return [left, top, left + side, top, left + side, top + side, left, top + side]


def filled(polygon):
    return coco_mask.decode(coco_mask.frPyObjects([polygon], HEIGHT, WIDTH))[..., 0]


def counts_of(flat):
    edges = np.flatnonzero(np.diff(flat, prepend=0))
    return np.diff(edges, prepend=0, append=len(flat)).tolist()


def masks_of(source, cache, **stated):
    """The catalog, and each image's class numbers under the end of its path."""
    catalog = settled(source, cache, **TASK, **stated)
    numbers = np.full(256, 255)
    numbers[: len(catalog.classes)] = [int(name.split()[0]) for name in catalog.classes]
    return catalog, {
        sample.name.split("/set/")[-1]: numbers[catalog.mask_classes.read(sample)]
        for sample in catalog.samples
        if sample.masks
    }


def write_coco(file, objects, folder=None, names=("aa", "bb"), first=1, **sides):
    """`objects` has each image's list of a category and a segmentation."""
    images, annotations = [], []
    for number, (name, its_objects) in enumerate(objects.items()):
        picture((folder or file.parent) / name)
        images.append({"id": number, "file_name": name, "width": WIDTH, "height": HEIGHT} | sides)
        annotations += [
            {"image_id": number, "category_id": kind, "segmentation": shape, "bbox": [1, 2, 5, 4]}
            for kind, shape in its_objects
        ]
    categories = [
        {"id": number, "name": name, "supercategory": "all"}
        for number, name in enumerate(names, first)
    ]
    whole = {"images": images, "annotations": annotations, "categories": categories}
    return write(file, json.dumps(whole))


def test_coco_masks_equal_those_of_pycocotools(root, cache):
    noise = np.asfortranarray(np.random.default_rng(0).random((HEIGHT, WIDTH)) < 0.1, np.uint8)
    packed = {"size": [HEIGHT, WIDTH], "counts": coco_mask.encode(noise)["counts"].decode()}
    crowd = {"size": [HEIGHT, WIDTH], "counts": counts_of(BLOB.T.ravel().astype(int))}
    objects = {
        "0.png": [(1, [TRIANGLE, square(30, 24, 20), [1, 1, 5, 5]]), (2, crowd)],
        "1.png": [(2, packed)],
        "2.png": [],
    }
    for site in ("east", "west"):
        for split in ("train", "valid"):
            file = root / site / split / "_annotations.coco.json"
            write_coco(file, objects, names=("all", "aa", "bb"), first=0)
    catalog, masks = masks_of(root, cache)
    assert catalog.classes == ["0 background", "1 aa", "2 bb"]
    assert catalog.splits() == {site: {"train": 3, "val": 3} for site in ("east", "west")}
    both = filled(TRIANGLE) | filled(square(30, 24, 20))
    assert np.array_equal(masks["west/valid/0.png"], both + 2 * BLOB)
    assert np.array_equal(masks["east/train/1.png"], 2 * noise)
    assert not masks["east/train/2.png"].any()
    assert len(list_images([root], ["a", "b"], cache=cache).samples) == 12


def test_cocos_own_layout_has_splits_that_share_names(root, cache):
    for split, kind in (("train", 0), ("val", 1)):
        file = root / f"annotations/instances_{split}2017.json"
        write_coco(file, {"1.png": [(kind, [TRIANGLE])]}, root / f"{split}2017", first=0)
    picture(root / "test2017/1.png")
    catalog, masks = masks_of(root, cache)
    assert {name: mask.max() for name, mask in masks.items()} == {
        "train2017/1.png": 1,
        "val2017/1.png": 2,
    }
    assert catalog.domains == ["set"]
    assert [(s.split, s.label) for s in catalog.samples if not s.masks] == [("test", -1)]
    assert list(masks_of(file, cache)[1]) == ["val2017/1.png"]
    archive = shutil.make_archive(str(root), "zip", root)
    assert len(masks_of(archive, cache)[1]) == 2

    write_coco(root / "annotations/keypoints_val2017.json", {"1.png": []}, root / "val2017")
    choice = advised(refusal(root, cache, **TASK), "mask_source")
    assert choice == {"mask_source": "instances"}
    assert len(masks_of(root, cache, **choice)[1]) == 2


def test_classes_go_by_their_names_where_exports_number_them_differently(root, cache):
    objects = {"0.png": [(1, [TRIANGLE]), (2, [square(25, 5, 5)])]}
    write_coco(root / "east/labels.json", objects, names=("aa", "bb"))
    write_coco(root / "west/labels.json", objects, names=("BB", "aa"))
    masks = masks_of(root, cache)[1]
    assert (masks["east/0.png"][5, 9], masks["west/0.png"][5, 9]) == (1, 2)
    west = masks_of(root / "west", cache)[0]
    assert Renumbering.of(west, ["0 background", "1 aa", "2 bb"]).places.tolist() == [0, 2, 1]
    assert Renumbering.of(west, ["0", "1 cc", "2"]).places.tolist() == [0, -1, 2]
    table = write(root.parent / "classes.csv", "0,ground\n5,aa\n7,bb\n")
    stated = masks_of(root / "west", cache, mask_classes=str(table))[0]
    assert stated.classes == ["0 ground", "5 aa", "7 bb"]
    assert masks_of(root, cache, mask_values="objects")[0].classes == ["0", "1"]


def test_an_overlap_is_settled_by_the_user_unless_both_rules_agree(root, cache):
    cup, disc, neighbour = (2, [square(8, 8, 4)]), (1, [square(2, 2, 20)]), square(21, 2, 16)
    write_coco(root / "a.json", {"0.png": [(2, [neighbour]), disc, cup]})
    mask = masks_of(root, cache)[1]["0.png"]
    assert (mask[9, 9], mask[9, 21], mask[3, 3]) == (2, 2, 1)
    write_coco(root / "a.json", {"0.png": [cup, disc]})
    assert "mask_overlap=smaller" in refusal(root, cache, **TASK)
    for rule, value in (("smaller", 2), ("later", 1), ("ignore", 255)):
        mask = masks_of(root, cache, mask_overlap=rule)[1]["0.png"]
        assert (mask[9, 9], mask[3, 3]) == (value, 1)


def test_boxes_and_unlisted_images_are_asked_about_at_once(root, cache):
    write_coco(root / "a.json", {"0.png": [(1, [])], "1.png": [(1, [TRIANGLE])]})
    picture(root / "2.png")
    text = refusal(root, cache, **TASK)
    stated = advised(text, "mask_boxes") | advised(text, "unlisted_images")
    masks = masks_of(root, cache, **stated)[1]
    assert masks["0.png"][2:6, 1:6].sum() == masks["0.png"].sum() == 20
    assert not masks["2.png"].any()
    masks = masks_of(root, cache, mask_boxes="skip", unlisted_images="skip")[1]
    assert {name: mask.any() for name, mask in masks.items()} == {"0.png": False, "1.png": True}


def test_two_forms_of_the_masks_are_a_choice_but_boxes_are_no_rival(root, cache):
    write_coco(root / "a.json", {"0.png": [(1, [])]}, root / "images")
    write(root / "masks/0.png", encode(BLOB))
    assert np.array_equal(masks_of(root, cache)[1]["images/0.png"], BLOB)
    write_coco(root / "a.json", {"0.png": [(1, [TRIANGLE])]}, root / "images")
    assert "mask_source=coco or mask_source=masks" in refusal(root, cache, **TASK)
    write(root / "labels/0.txt", "0 0.1 0.1 0.7 0.1 0.3 0.8\n")
    assert "mask_source=coco or mask_source=yolo" in refusal(root, cache, **TASK)
    for source, truth in (("coco", filled(TRIANGLE)), ("masks", BLOB)):
        assert np.array_equal(masks_of(root, cache, mask_source=source)[1]["images/0.png"], truth)


@pytest.mark.parametrize(
    ("shape", "sides", "cause"),
    [
        ([TRIANGLE], {"width": 80, "height": 60}, "it is for 80 × 60 pixels"),
        ([[0, 0, 1e9, 0, 5, 5]], {}, "far outside"),
        ([[0, 0, 100, 100] * 30_000], {}, "longer than the limit"),
        ([[1, 2, 3, 4, 5, 6, 7]], {}, "not a list of x and y"),
        ({"size": [HEIGHT, WIDTH], "counts": [5, 10**12]}, {}, "add up to"),
        ({"size": [HEIGHT, WIDTH], "counts": "52"}, {}, "add up to 7 pixels"),
        ({"size": [WIDTH, HEIGHT], "counts": [1200]}, {}, "have the size [40, 30]"),
        ({"counts": []}, {}, "lacks the field 'size'"),
    ],
)
def test_a_faulty_coco_object_is_named(root, cache, shape, sides, cause):
    write_coco(root / "a.json", {"0.png": [(1, shape)]}, **sides)
    assert cause in refusal(root, cache, **TASK)


@pytest.mark.parametrize("kept", [0, 150])
def test_a_split_whose_file_is_cut_short_is_not_taken_as_unlabelled(root, cache, kept):
    for split in ("train", "valid"):
        file = write_coco(root / split / "_annotations.coco.json", {"0.png": [(1, [TRIANGLE])]})
    write(file, file.read_text()[:kept])
    assert f"{file} is not valid JSON" in refusal(root, cache, **TASK)


def test_a_missing_image_is_not_taken_from_another_site(root, cache):
    for site in ("east", "west"):
        write_coco(root / site / "a.json", {f"{n}.png": [(1, [TRIANGLE])] for n in range(2)})
    (root / "east/1.png").unlink()
    assert "east/a.json lists the image 1.png, which is missing" in refusal(root, cache, **TASK)


def test_a_site_without_annotations_is_unlabelled_and_a_stray_picture_is_left_out(root, cache):
    write_coco(root / "east/train/a.json", {"0.png": [(1, [TRIANGLE])]})
    picture(root / "west/train/0.png")
    picture(root / "figures/0.png")
    catalog = masks_of(root, cache)[0]
    assert [(s.domain, bool(s.masks)) for s in catalog.samples] == [("east", True), ("west", False)]
    assert "figures/0.png" in messages(catalog.problems, "unlisted")


def test_the_stated_size_tells_how_a_turned_image_was_annotated(root, cache):
    write_coco(root / "a.json", {"0.jpg": [(1, [TRIANGLE])]})
    exif = Image.Exif()
    exif[0x0112] = 6
    picture(root / "0.jpg", exif=exif)
    assert np.array_equal(masks_of(root, cache)[1]["0.jpg"], np.rot90(filled(TRIANGLE), -1))
    exif[0x0112] = 3
    picture(root / "0.jpg", exif=exif)
    stated = advised(refusal(root, cache, **TASK), "mask_orientation")
    mask = masks_of(root, cache, **stated)[1]["0.jpg"]
    assert np.array_equal(mask, np.rot90(filled(TRIANGLE), 2))


def test_a_changed_annotation_is_not_read_from_the_cache(root, cache):
    for polygon in (square(0, 0, 20), square(20, 0, 20)):
        write_coco(root / "a.json", {"0.png": [(1, [polygon])]})
        with load_dataset(settled(root, cache, **TASK), 4, cache) as dataset:
            assert np.load(dataset.masks_path)[0, 0, 0] == (polygon[0] == 0)


def test_a_stored_run_reads_the_mask_files_that_it_read(root, cache):
    write_coco(root / "a.json", {"0.png": [(1, [TRIANGLE])]}, root / "images")
    write(root / "masks/0.png", encode(BLOB))
    assert np.array_equal(masks_of(root, cache, label_checks=False)[1]["images/0.png"], BLOB)


@pytest.mark.parametrize(
    ("place", "project"),
    [
        ("{kind}/{split}", "path: /gone\ntrain: images/a\nval: [images/b]\nnames: {0: no, 1: bb}"),
        ("{split}/{kind}", "train: ../a/images\nval: ../b/images\nnc: 2\nnames: ['no', 'bb']"),
    ],
)
def test_yolo_masks_equal_those_of_ultralytics(root, cache, place, project):
    small, large = [0.2, 0.2, 0.41, 0.2, 0.3, 0.5], [0.1, 0.1, 0.93, 0.12, 0.3, 1.0]
    write(root / "data.yaml", project)
    write(root / "README.txt", "Exported today")
    for split in "ab":
        lines = [" ".join(map(str, [1, *small])), " ".join(map(str, [0, *large])), ""]
        write(root / place.format(kind="labels", split=split) / "x.1.txt", "\r\n".join(lines))
        for name in ("x.1.jpg", "y.jpg"):
            picture(root / place.format(kind="images", split=split) / name)
    truth = np.zeros((HEIGHT, WIDTH), np.uint8)
    for number, polygon in enumerate((large, small), start=1):
        points = np.float32(polygon).reshape(-1, 2) * np.float32([WIDTH, HEIGHT])
        cv2.fillPoly(truth, [points.astype(np.int32)], number)
    for source in (root, root / "data.yaml"):
        catalog, masks = masks_of(source, cache)
        assert catalog.classes == ["0 background", "1 no", "2 bb"]
        assert catalog.splits() == {"a": {"train": 2}, "b": {"val": 2}}
        assert all(np.array_equal(m, truth * ("x.1" in name)) for name, m in masks.items())
        assert "2 images have no annotation" in messages(catalog.problems, "unlisted")


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("0 0.5 0.5 0.2 0.2", "mask_boxes=fill"),
        ("0 2 2 20 2 9 25", "line 1 has points outside 0 to 1"),
        ("0 0.1 0.1 0.7 0.1 0.3 0.8 0.99", "line 1 is not"),
        ("2 0.1 0.1 0.7 0.1 0.3 0.8", "has the class 2, which"),
    ],
)
def test_yolo_lines_that_are_no_polygons_are_refused(root, cache, line, cause):
    picture(root / "images/0.png")
    write(root / "labels/0.txt", line)
    write(root / "classes.txt", "aa\nbb\n")
    assert cause in refusal(root, cache, **TASK)


def write_cvat(root, shapes, start=""):
    labels = "".join(f"<label><name>{name}</name></label>" for name in ("bb", "aa"))
    images = ""
    for subset in ("Train", "Validation"):
        picture(root / "images" / subset / "frame_0.PNG")
        images += f'<image name="frame_0" subset="{subset}" width="40" height="30">{shapes}</image>'
    meta = f"<version>1.1</version><meta><project><labels>{labels}</labels></project></meta>"
    text = f'<?xml version="1.0" encoding="utf-8"?>{start}<annotations>{meta}{images}</annotations>'
    write(root / "annotations.xml", text)


def test_cvats_shapes_lie_in_their_layers(root, cache):
    runs = ", ".join(map(str, counts_of(BLOB[4:20, 25:].ravel().astype(int))))
    write_cvat(
        root,
        '<polygon label="aa" points="2.5,2.2;20.7,3.1;9.4,25.6" z_order="1"/>'
        '<ellipse label="bb" cx="8" cy="18" rx="6.2" ry="3" rotation="30" z_order="0"/>'
        f'<mask label="bb" rle="{runs}" left="25" top="4" width="15" height="16" z_order="0"/>'
        '<points label="aa" points="1,1"/>',
    )
    truth = cv2.ellipse(BLOB.copy(), (8, 18), (6, 3), 30, 0, 360, 1, -1)
    truth[filled(TRIANGLE) > 0] = 2
    catalog, masks = masks_of(root, cache)
    assert catalog.classes == ["0 background", "1 bb", "2 aa"]
    assert catalog.splits() == {"set": {"train": 1, "val": 1}}
    assert np.array_equal(masks["images/Train/frame_0.PNG"], truth)
    assert "2 points" in messages(catalog.problems, "unread-shapes")


def test_xml_with_entities_or_damage_is_refused(root, cache):
    write_cvat(root, "&a;", '<!DOCTYPE annotations [<!ENTITY a "aaaa">]>')
    assert "has a DOCTYPE" in refusal(root, cache, **TASK)
    write_cvat(root, "<polygon>")
    assert "is not valid XML" in refusal(root, cache, **TASK)


def test_each_labelmap_names_its_own_colours(root, cache):
    truth = BLOB + 2 * filled(TRIANGLE)
    for site, colour in (("east", (40, 110, 30)), ("west", (9, 9, 200))):
        rows = "# label:color_rgb:parts:actions\naa:{},{},{}::\nbackground:0,0,0::\nb b:7,7,7::\n"
        write(root / site / "labelmap.txt", rows.format(*colour))
        write(root / site / "ImageSets/Segmentation/Validation.txt", "one\n")
        mask = Image.fromarray(np.uint8([(0, 0, 0), colour, (7, 7, 7)])[truth])
        for name in ("one", "two"):
            picture(root / site / f"JPEGImages/{name}.jpg")
            write(root / site / f"SegmentationObject/{name}.png", encode(BLOB))
            write(root / site / f"SegmentationClass/{name}.png", encode(mask))
            mask = mask.quantize()
    for stated in ({}, {"mask_classes": str(root / "east/labelmap.txt")}):
        catalog, masks = masks_of(root, cache, **stated)
        assert catalog.classes == ["0 background", "1 aa", "2 b b"]
        assert catalog.splits() == {site: {"val": 1, "none": 1} for site in ("east", "west")}
        assert all(np.array_equal(mask, truth) for mask in masks.values())
    write(root / "west/SegmentationClass/one.png", encode(200 * BLOB))
    stated = advised(refusal(root, cache, **TASK), "ignore_value")
    assert np.array_equal(masks_of(root, cache, **stated)[1]["west/JPEGImages/one.jpg"], 255 * BLOB)


def test_nnunets_layout_is_read_in_two_dimensions(root, cache):
    home, truth = root / "Dataset001_Aa", BLOB + 2 * filled(TRIANGLE)
    write(home / "dataset.json", '{"labels": {"background": 0, "lesion": 1, "ignore": 2}}')
    picture(home / "imagesTr/case_0001_0000.png")
    picture(home / "imagesTs/case_0002_0000.png")
    write(home / "labelsTr/case_0001.png", encode(truth))
    catalog, masks = masks_of(root, cache)
    assert (catalog.domains, catalog.classes) == ([home.name], ["0 background", "1 lesion"])
    assert [(s.split, bool(s.masks)) for s in catalog.samples] == [("train", True), ("test", False)]
    assert np.array_equal(*masks.values(), np.where(truth == 2, 255, truth))
    picture(home / "imagesTr/case_0003_0000.png")
    assert "case_0003_0000.png has no mask" in refusal(root, cache, **TASK)
    picture(home / "imagesTr/case_0001_0001.png")
    assert "a file for each channel" in refusal(root, cache, **TASK)
    write(home / "imagesTr/case_0004_0000.nii.gz", b"")
    assert "Volumes of masks are not read" in refusal(root, cache, **TASK)


def runs_of(mask, convention):
    flat = (mask.T if convention.startswith("columns") else mask).ravel().astype(int)
    edges = np.flatnonzero(np.diff(flat, prepend=0, append=0))
    starts, ends = edges[::2], edges[1::2]
    shift = -np.append(0, ends[:-1]) if "relative" in convention else int(convention[-1])
    return " ".join(f"{a} {b}" for a, b in zip(starts + shift, ends - starts, strict=True))


@pytest.mark.parametrize("order", ["columns", "rows"])
@pytest.mark.parametrize("start", ["from_1", "from_0", "relative"])
def test_run_lengths_are_read_as_the_user_says(root, cache, order, start):
    convention = f"{order}_{start}"
    rows = ["id,rle_mask", f"a,{runs_of(BLOB, convention)}", "b,", "c,-1"]
    write(root / "train.csv", "\n".join(rows))
    for name in "abc":
        picture(root / f"train_images/{name}.png")
    offered = f"run_lengths={order}_{'relative' if start == 'relative' else 'from_1'}"
    assert offered in refusal(root, cache, **TASK)
    catalog, masks = masks_of(root, cache, run_lengths=convention)
    assert catalog.classes == ["0", "1"]
    assert np.array_equal(masks["train_images/a.png"], BLOB)
    assert [mask.any() for mask in masks.values()] == [True, False, False]


def test_siims_table_needs_no_setting(root, cache):
    shapes = (BLOB, filled(TRIANGLE))
    rows = [f"1.2.3, {runs_of(mask, 'columns_relative')}" for mask in shapes]
    write(root / "train-rle.csv", "\n".join(["ImageId, EncodedPixels", *rows]))
    write(root / "sample_submission.csv", "ImageId,EncodedPixels\n4.5,1 1")
    for name in ("dicom-images-train/7.1/7.2/1.2.3.png", "dicom-images-test/8.1/8.2/4.5.png"):
        picture(root / name)
    catalog, masks = masks_of(root, cache)
    assert np.array_equal(*masks.values(), sum(shapes))
    assert [(s.domain, s.split) for s in catalog.samples] == [("set", "train"), ("set", "test")]
    assert "go backwards" in refusal(root, cache, **TASK, run_lengths="columns_from_1")


@pytest.mark.parametrize(
    ("header", "row"), [("ImageId,ClassId", "a.jpg,{}"), ("ImageId_ClassId", "a.jpg_{}")]
)
def test_run_lengths_may_have_a_row_for_each_class(root, cache, header, row):
    shapes = {1: BLOB, 2: 0 * BLOB, 3: filled(TRIANGLE)}
    rows = [
        f"{row.format(n)},{runs_of(m, 'columns_from_1') if m.any() else ''}"
        for n, m in shapes.items()
    ]
    table = write(root / "train.csv", "\n".join([f"{header},EncodedPixels", *rows]))
    picture(root / "train_images/a.jpg")
    masks = masks_of(table, cache, run_lengths="columns_from_1")[1]
    assert np.array_equal(*masks.values(), BLOB + 3 * shapes[3])
    write(table, table.read_text() + " 1200 2")
    assert "go past the image" in refusal(table, cache, **TASK, run_lengths="columns_from_1")


def test_a_cell_of_run_lengths_may_be_very_long(root, cache):
    mask = np.indices((301, 301)).sum(axis=0).astype(np.uint8) % 2
    write(root / "a.png", encode(mask))
    write(root / "masks.csv", f"id,encoding\na,{runs_of(mask, 'rows_from_1')}")
    assert np.array_equal(masks_of(root, cache, run_lengths="rows_from_1")[1]["a.png"], mask)


def test_an_export_trains_and_scores_as_its_mask_files_do(scenes, run, root, tmp_path):
    for site in scenes.iterdir():
        shutil.copytree(site / "images", root / site.name / "images")
        picture(root / site.name / "test/unlabelled.png")
        rows = [
            f"{path.stem},{runs_of(np.asarray(Image.open(path)) > 0, 'rows_from_0')}"
            for path in sorted(site.glob("masks/*"))
        ]
        write(root / site.name / "masks.csv", "\n".join(["id,rle", *rows]))
    stated = {"run_lengths": "rows_from_0"}
    drawn, plain = run(dataset=root, comm=1, **TASK, **stated), run(dataset=scenes, comm=1, **TASK)
    assert same(tensors(drawn), tensors(plain))
    scores = scope_flwr.evaluate(drawn.path, root / "grey", **stated)["by_image"]
    assert scores == scope_flwr.evaluate(drawn.path, scenes / "grey")["by_image"]
