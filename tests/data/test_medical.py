"""DICOM, HEIC, and one rule for the brightness of high-bit images."""

import logging
import struct
from pathlib import Path

import numpy as np
import pillow_heif
import pydicom
import pytest
from PIL import Image

from scope_flwr.data.catalog import Sample
from scope_flwr.data.dataset import load_dataset
from scope_flwr.data.images.intensity import Intensity
from scope_flwr.data.scans.views import read_samples
from scope_flwr.errors import ScopeError
from tests.data.helpers import (
    SIZE,
    advised,
    encode,
    messages,
    pixels,
    refusal,
    settled,
    write,
    write_dicom,
)
from tests.helpers import PER_IMAGE, decode_image

GREY = np.linspace(0, 255, 32 * 32).astype(np.uint8).reshape(32, 32)
TWELVE = np.rint(GREY / 255 * 4095).astype(np.uint16)
HOUNSFIELD = np.repeat([[-1000, -160, -60, 40, 80, 140, 239, 700]], SIZE, axis=0)


def grey(image, size=32, window="auto"):
    return decode_image(image, size, Intensity.of(window))[..., 0]


def rows(root, cache, **options):
    """The first row of each image, by its file's name, and the data set."""
    with load_dataset(settled(root, cache), SIZE, cache, **options) as dataset:
        images = np.load(dataset.images_path)[dataset.rows, 0, :, 0].astype(int)
    names = (Path(sample.path).stem for sample in dataset.catalog.samples)
    return dict(zip(names, images.tolist(), strict=True)), dataset


@pytest.mark.parametrize("compression", [None, "RLELossless", "JPEGLSLossless", "JPEG2000Lossless"])
@pytest.mark.parametrize("inverted", [False, True])
def test_a_twelve_bit_dicom_gives_the_pixels_of_its_png(tmp_path, compression, inverted):
    kind, values = ("MONOCHROME1", 4095 - TWELVE) if inverted else ("MONOCHROME2", TWELVE)
    path = write_dicom(
        tmp_path / "IM1", values, "", 12, compression, PhotometricInterpretation=kind
    )
    np.testing.assert_array_equal(grey(path), GREY)
    np.testing.assert_array_equal(grey(path.read_bytes()), GREY)


def test_colour_dicom_and_heic(tmp_path):
    rgb = pixels("rgb")
    np.testing.assert_array_equal(decode_image(write_dicom(tmp_path / "a.dcm", rgb), SIZE), rgb)
    pillow_heif.from_pillow(Image.fromarray(GREY).convert("RGB")).save(
        tmp_path / "a.heic", quality=95
    )
    np.testing.assert_allclose(grey(tmp_path / "a.heic").astype(int), GREY, atol=4)


def write_ct(path, slope=1, intercept=-1024, **tags):
    stored = ((HOUNSFIELD - intercept) / slope).astype(np.int16)
    tags |= {"RescaleSlope": slope, "RescaleIntercept": intercept}
    return write_dicom(path, stored, Modality="CT", **tags)


def test_rescaling_and_a_files_own_window(tmp_path):
    # By hand: ((x − 39.5) / 399 + 0.5) · 255.
    wanted = [0, 0, 64, 128, 153, 192, 255, 255]
    for slope, intercept in ((1, -1024), (0.5, -2000)):
        path = write_ct(
            tmp_path / "a.dcm", slope, intercept, WindowCenter=[40, 0], WindowWidth=[400, 9]
        )
        assert grey(path, SIZE, "per_image")[0].tolist() == wanted
    assert grey(path, SIZE, "0..100")[0].tolist() == [0, 0, 0, 102, 204, 255, 255, 255]


@pytest.mark.parametrize("curve", ["SIGMOID", "table"])
def test_a_files_own_curve_is_pydicoms(tmp_path, curve):
    tags = {"WindowCenter": 2000, "WindowWidth": 1500, "VOILUTFunction": curve}
    if curve == "table":
        item = pydicom.Dataset()
        item.add_new("LUTDescriptor", "US", [2048, 1000, 12])
        item.add_new("LUTData", "US", [n * n // 1024 for n in range(2048)])
        tags = {"VOILUTSequence": [item]}
    data = pydicom.dcmread(path := write_dicom(tmp_path / "a.dcm", TWELVE, bits=12, **tags))
    wanted = pydicom.pixels.apply_voi_lut(data.pixel_array, data) / 4095 * 255
    np.testing.assert_allclose(grey(path), wanted, atol=0.6)


def test_ct_files_whose_windows_differ_get_one_range(tmp_path, cache):
    write_ct(tmp_path / "set/x/lung.dcm", WindowCenter=-600, WindowWidth=1500)
    write_ct(tmp_path / "set/y/soft.dcm", 0.5, WindowCenter=40, WindowWidth=400)
    found, dataset = rows(tmp_path / "set", cache)
    assert found["lung"] == found["soft"] and len(set(found["lung"])) == 8
    assert dataset.window == "hounsfield:-1350..249"


@pytest.mark.parametrize("offset", [1024, 32768])
def test_equal_values_are_equally_bright_with_usable_contrast(tmp_path, cache, offset):
    with_metal = np.where(HOUNSFIELD == 700, 3200, HOUNSFIELD)
    for name, values in {"plain": HOUNSFIELD, "metal": with_metal}.items():
        write(tmp_path / f"set/{name}/{name}.png", encode((values + offset).astype(np.uint16)))
    found, dataset = rows(tmp_path / "set", cache)
    assert found["plain"][:7] == found["metal"][:7] and len(set(found["plain"])) == 8
    assert rows(tmp_path / "set", cache, rule=Intensity.of(dataset.window))[0] == found
    assert dataset.window in dataset.catalog.notes[-1]


@pytest.mark.parametrize(
    ("kind", "shape", "is_negative"),
    [("2", "INVERSE", True), ("1", "INVERSE", True), ("2", "IDENTITY", False)],
)
def test_an_image_is_inverted_once(tmp_path, kind, shape, is_negative):
    tags = {"PhotometricInterpretation": f"MONOCHROME{kind}", "PresentationLUTShape": shape}
    path = write_dicom(tmp_path / "a.dcm", TWELVE, bits=12, **tags)
    np.testing.assert_array_equal(grey(path), 255 - GREY if is_negative else GREY)


@pytest.mark.parametrize(("depth", "words"), [(8, "<u2"), (8, "u1"), (16, "<u2")])
def test_a_table_of_4096_bytes_gives_all_greys(tmp_path, depth, words):
    item, table = pydicom.Dataset(), 255 - np.arange(4096) // 16
    item.add_new("LUTDescriptor", "US", [4096, 0, depth])
    item.add_new("LUTData", "OW", table.astype(words).tobytes())
    path = write_dicom(tmp_path / "a.dcm", TWELVE, bits=12, VOILUTSequence=[item])
    np.testing.assert_array_equal(grey(path), table[TWELVE])


def test_images_are_chosen_by_their_class(tmp_path, cache):
    uids = pydicom.uid
    others = {"dose": uids.RTDoseStorage, "seg": uids.SegmentationStorage}
    others |= {"csa": "1.3.12.2.1107.5.9.1", "XX_0001": "1.3.46.670589.11.0.0.12.2"}
    images = {"portal": uids.RTImageStorage, "private": "1.2.392.200036.9125.1.1.2"}
    for name, kind in (others | images).items():
        write_dicom(tmp_path / f"set/x/{name}", GREY, SOPClassUID=kind)
    catalog = settled(tmp_path / "set", cache)
    assert {Path(sample.path).name for sample in catalog.samples} == set(images)
    assert "4 DICOM files" in messages(catalog.problems, "no-image")
    with pytest.raises(ScopeError, match="no image"):
        grey((tmp_path / "set/x/dose").read_bytes())
    assert len(settled(tmp_path / "set", cache, pixel_rule=2).samples) == 6


@pytest.mark.parametrize("placeholder", ["Anonymous", "ANON", "n/a", "0000", "SITE7"])
def test_a_placeholder_beside_a_real_id_is_no_patient(tmp_path, cache, placeholder):
    for n in range(20):
        patient, study = "real" if n > 17 else placeholder, f"1.2.{n // 2}"
        write_dicom(tmp_path / f"set/{'xy'[n % 2]}/{n}.dcm", GREY, patient, StudyInstanceUID=study)
    assert len({sample.group for sample in settled(tmp_path / "set", cache).samples}) == 10
    assert len({s.group for s in settled(tmp_path / "set", cache, pixel_rule=2).samples}) == 2


def test_a_sixteen_bit_tiff_may_have_white_as_zero():
    data = (GREY.astype("<u2") * 257).tobytes()
    tags = {256: 32, 257: 32, 258: 16, 259: 1, 262: 0, 273: 8, 277: 1, 278: 32, 279: len(data)}
    table = b"".join(struct.pack("<HHII", tag, 4, 1, value) for tag, value in tags.items())
    file = b"II*\0" + struct.pack("<I", 8 + len(data)) + data + b"\x09\0" + table + bytes(4)
    np.testing.assert_array_equal(grey(file, window="integer:0..65535"), 255 - GREY)
    earlier = decode_image(file, 32, Intensity.of("per_image", version=2))
    np.testing.assert_array_equal(earlier[..., 0], GREY)  # as the first release's models learnt it


def test_patients_are_groups_and_nothing_of_a_header_is_said(tmp_path, cache, caplog, recwarn):
    for name in "xy":
        for number in range(4):
            path = tmp_path / f"set/{name}/1.2.840.{number}"
            write_dicom(path, GREY + number, f"SECRET-{number // 2}{name}")
    write_dicom(
        tmp_path / "set/x/series.dcm",
        np.stack([GREY] * 5),
        "SECRET-5",
        PhotometricInterpretation="MONOCHROME2",
    )
    faulty = write_dicom(tmp_path / "set/y/faulty.dcm", GREY, "SECRET-6", WindowWidth="123456")
    write(faulty, faulty.read_bytes().replace(b"123456", b"SECRET"))
    report = pydicom.dcmread(path)
    report.SOPClassUID = pydicom.uid.BasicTextSRStorage
    del report.PixelData, report.Rows
    report.save_as(tmp_path / "set/y/report.dcm")

    caplog.set_level(logging.DEBUG)
    with load_dataset(
        settled(tmp_path / "set", cache), SIZE, cache, skip_bad_images=True
    ) as dataset:
        catalog = dataset.catalog
    assert [len({s.group for s in catalog.samples[n : n + 2]}) for n in range(7)] == [1, 2] * 3 + [
        1
    ]
    assert "several frames" in messages(catalog.problems, "skipped")
    assert "faulty.dcm" in messages(catalog.problems, "skipped")
    assert "report.dcm" in messages(catalog.problems, "no-image")
    assert "secret" not in f"{catalog} {caplog.text} {[w.message for w in recwarn]}".lower()
    assert not any(s.group for s in settled(tmp_path / "set", cache, group_column="none").samples)


def test_folders_of_one_patient_each_are_no_classes(tmp_path, cache):
    for name in ("anne", "bob", "cy"):
        write_dicom(tmp_path / f"set/{name}/0.dcm", GREY, name)
    assert "each holds one patient" in (said := refusal(tmp_path / "set", cache))
    assert len(settled(tmp_path / "set", cache, **advised(said, "layout")).classes) == 3


def test_an_anonymisers_one_id_is_no_group(tmp_path, cache):
    for name in "xy":
        write_dicom(tmp_path / f"set/{name}/0.dcm", GREY, "Anonymous")
    catalog = settled(tmp_path / "set", cache)
    assert not any(sample.group for sample in catalog.samples)
    assert "one patient id" in messages(catalog.problems, "ungrouped")


def test_pydicoms_own_samples_are_read_or_refused_by_name():
    files = sorted((Path(pydicom.__file__).parent / "data/test_files").glob("*.dcm"))
    samples = [Sample(path.name, "", 0, path=str(path)) for path in files]
    found = dict(
        zip((path.name for path in files), read_samples(samples, 32, PER_IMAGE), strict=True)
    )
    refused = {name for name, one in found.items() if isinstance(one, ScopeError)}
    assert all(str(found[name]).startswith(f"{name} cannot be read: it") for name in refused)
    assert {"rtplan.dcm", "MR_truncated.dcm"} <= refused and len(found) - len(refused) > 40
    for twin in ("RLE", "bigendian", "implicit", "jp2klossless", "jpeg_ls_lossless", "padded"):
        np.testing.assert_array_equal(found[f"MR_small_{twin}.dcm"], found["MR_small.dcm"])
    np.testing.assert_array_equal(found["SC_rgb_jpeg_gdcm.dcm"], found["SC_rgb_rle.dcm"])
