"""One rule for brightness, fixed in training, and the check on what it gives."""

import imagecodecs
import numpy as np
import pytest
import tifffile

from scope_flwr.config import resolve
from scope_flwr.data.contrast import checked_rule
from scope_flwr.data.dataset import BlankImages
from scope_flwr.data.images.intensity import Intensity
from scope_flwr.data.options import ReadingOptions
from scope_flwr.data.sources import list_images
from scope_flwr.errors import ScopeError
from scope_flwr.federation.plan import catalog_of, dataset_of
from tests.data.helpers import encode, messages, write, write_dicom
from tests.helpers import decode_image

SIDE = 32
RAMP = np.tile(np.linspace(0, 1, SIDE), (SIDE, 1))
NOISE = np.random.default_rng(0).random((SIDE, SIDE))


def png(path, values):
    write(path.with_suffix(".png"), imagecodecs.png_encode(np.ascontiguousarray(values)))


def ramp(low, high, kind=np.uint16):
    return np.rint(low + (high - low) * RAMP).astype(kind)


def dicom(values, bits=None, **tags):
    return lambda path: write_dicom(path.with_suffix(".dcm"), values, "", bits, **tags)


def picture(values):
    return lambda path: png(path, values)


def ct(centre, width):
    units = np.tile(np.repeat([-1000, -100, 0, 20, 40, 60, 150, 900], 4), (SIDE, 1))
    return dicom(units.astype(np.int16), Modality="CT", WindowCenter=centre, WindowWidth=width)


@pytest.fixture
def decoded(tmp_path):
    """Write four images of each domain, or those listed. Give each domain's pixels and the rule."""

    def load(domains, **given):
        for domain, writers in domains.items():
            for n, writer in enumerate(writers if isinstance(writers, list) else [writers] * 4):
                writer(tmp_path / f"set/{domain}/{'xy'[n % 2]}/{n:02}")
        given |= {"dataset": tmp_path / "set", "cache_dir": tmp_path / "cache", "image_size": SIDE}
        settings = resolve(given)
        with dataset_of(settings, catalog_of(settings)) as dataset:
            images = np.load(dataset.images_path)[dataset.rows].astype(int)
        owners = np.array([sample.domain for sample in dataset.catalog.samples])
        return {domain: images[owners == domain] for domain in domains}, dataset.window

    return load


def test_equal_units_give_equal_pixels_at_a_site_with_another_window(decoded):
    found, window = decoded({"a": ct(40, 400), "new": ct(-600, 1500)}, test_domain="new")
    assert window == "hounsfield:-160..239"
    np.testing.assert_array_equal(found["new"], found["a"])
    # By hand: (x + 160) / 399 · 255.
    assert found["new"][0, 0, ::4, 0].tolist() == [0, 38, 102, 115, 128, 141, 198, 255]


@pytest.mark.parametrize(
    ("files", "wanted"),
    [
        ([ct(40, 80)] * 3 + [ct(35, 80)], "-10..79"),
        ([ct(40, 80)] * 19 + [ct(400, 1800)], "0..79"),  # one stray file, for bone
        ([ct(40, 400)] * 2 + [ct(-600, 1500)] * 2, "-1350..249"),
        ([ct(41.3, 397), ct(44.9, 391)], "-160..249"),  # nothing of one file's own is told
    ],
)
def test_ct_windows_give_their_round_union(decoded, files, wanted):
    assert decoded({"a": files})[1] == f"hounsfield:{wanted}"


def test_ct_values_give_the_range_only_where_no_site_has_a_window(decoded):
    assert decoded({"a": ct(0, 65536)})[1] == "ct_values:-1024..1023"
    assert resolve({"window": "ct_values:-1024..1023"})
    assert decoded({"b": ct(40, 80)})[1] == "hounsfield:0..79"


def test_only_the_domains_that_train_have_a_say(decoded):
    domains = {"a": picture(ramp(0, 4000)), "new": picture(ramp(0, 5000))}
    domains["unused"] = picture(ramp(0, 60000))
    assert decoded(domains, test_domain="new", source_domains="a")[1] == "integer:0..4095"


def test_a_private_run_fits_no_range(decoded):
    with pytest.raises(ScopeError, match=r"Give window=LOW\.\.HIGH"):
        decoded({"a": picture(ramp(0, 4000))}, dp_epsilon=3)


TWELVE = ramp(0, 4095)
PADDED = np.where(np.arange(SIDE)[:, None] < 4, -32768, TWELVE.astype(int)).astype(np.int16)
SAME_VALUES = {
    "colour": picture(np.dstack([TWELVE] * 3)),
    "colour with alpha": picture(np.dstack([TWELVE] * 3 + [np.full_like(TWELVE, 65535)])),
    "colour dicom": dicom(np.dstack([TWELVE] * 3)),
    "colour ppm": lambda path: write(
        path.with_suffix(".ppm"), b"P6 32 32 65535\n" + TWELVE.repeat(3).astype(">u2").tobytes()
    ),
    "floats": lambda path: write(path.with_suffix(".tif"), encode(np.float32(TWELVE), "TIFF")),
    "pet": dicom(TWELVE * 4, Modality="PT", RescaleSlope=0.25, WindowCenter=999, WindowWidth=1998),
    "spare bits": dicom(TWELVE, 15),
    "wide window": dicom(TWELVE, WindowCenter=32768, WindowWidth=65536),
    "window beside the values": dicom(TWELVE, WindowCenter=12000, WindowWidth=2000),
    "window of 8 bits": dicom(TWELVE, WindowCenter=128, WindowWidth=256),
    "padding that no header states": dicom(PADDED),
}


@pytest.mark.parametrize("test_domain", [None, "a", "b"])
@pytest.mark.parametrize("kind", SAME_VALUES)
def test_equal_values_are_as_bright_in_any_file(decoded, kind, test_domain):
    found, _ = decoded({"a": picture(TWELVE), "b": SAME_VALUES[kind]}, test_domain=test_domain)
    for own in found.values():
        assert np.abs(own[:, 4:] - 255 * RAMP[4:, :, None]).max() < 0.6


def test_stated_padding_is_black_and_has_no_say(decoded):
    def padded(path):
        import pydicom

        values = ramp(0, 1000)
        values[:4] = np.resize([3000, 3005], SIDE)
        file = dicom(values, PhotometricInterpretation="MONOCHROME1")(path)
        data = pydicom.dcmread(file)
        data.add_new("PixelPaddingValue", "US", 3005)
        data.add_new("PixelPaddingRangeLimit", "US", 3000)
        data.save_as(file)

    found, window = decoded({"a": padded})
    assert window == "integer:0..1023"
    assert not found["a"][:, :4].any() and found["a"][0, 4, [0, -1], 0].tolist() == [255, 6]


def test_a_dark_class_stays_dark_under_a_header_that_suits(decoded):
    window = {"WindowCenter": 2048, "WindowWidth": 4096}
    found, rule = decoded({"a": [dicom(ramp(0, top), **window) for top in (200, 4095) * 2]})
    assert rule == "auto" and sorted(own.max() for own in found["a"]) == [12, 12, 255, 255]


FOURTH = np.dstack([ramp(0, 255, np.uint8)] * 3 + [(90 * NOISE).astype(np.uint8)])
BLANK = {
    "nearly black through window=integer:0..65535": picture(TWELVE),
    "files use no more than 20": picture(ramp(0, 15, np.uint8)),
    "constant, black or white": picture(np.full((SIDE, SIDE), 255, np.uint8)),
    "call transparency": picture(FOURTH),
}


@pytest.mark.parametrize("cause", BLANK)
def test_a_blank_domain_is_refused_with_the_cause(decoded, cause):
    domains = {"a": picture(ramp(0, 65535)), "b": BLANK[cause]}
    with pytest.raises(BlankImages, match=f"images of b, such as .*{cause}"):
        decoded(domains)
    assert len(decoded(domains, check_contrast=False)[0]["b"]) == 4


@pytest.mark.parametrize(
    ("trained", "new", "cause"),
    [
        (picture(TWELVE), picture(ramp(0, 16000)), "mostly white.*window=0..16383"),
        (picture(TWELVE), picture(ramp(30000, 34000)), "outside the model's window"),
        (picture(ramp(0, 255, np.uint8)), picture(ramp(0, 900)), "no range.*window=0..1023"),
        (picture(ramp(0, 255, np.uint8)), ct(40, 400), "trained on none"),
        (picture(ramp(0, 255, np.uint8)), [picture(TWELVE), picture(TWELVE * 16)], "depth"),
    ],
)
def test_a_new_site_on_another_scale_is_refused_and_never_fitted(decoded, trained, new, cause):
    with pytest.raises(BlankImages, match=cause):
        decoded({"a": trained, "new": new}, test_domain="new")


def test_a_stated_window_that_misses_is_refused(decoded):
    with pytest.raises(BlankImages, match=r"nearly black through window=5000\.\.9000"):
        decoded({"a": picture(TWELVE)}, window="5000..9000")


def test_dark_sparse_and_plain_images_are_not_refused(decoded):
    spots, lines = np.zeros((512, 512), np.uint8), np.full((512, 512), 255, np.uint8)
    spots[100, 100], lines[:, 7] = 60, 0
    drawing = np.dstack([0 * FOURTH[..., :3], FOURTH[..., 3] * 2])  # soft black strokes on nothing
    deep = np.random.default_rng(0).integers(90, 110, (512, 512)).astype(np.uint16)
    deep[10:13, 10:13] = 3000
    domains = {"spots": spots, "lines": lines, "drawing": drawing, "deep": deep}
    colours = [picture(np.full((8, 8, 3), own, np.uint8)) for own in ((200, 0, 0), (0, 99, 0)) * 2]
    mostly_empty = [picture(spots)] * 2 + [picture(0 * spots)] * 8
    domains = {name: picture(values) for name, values in domains.items()}
    assert decoded(domains | {"colours": colours, "empty": mostly_empty})[1] == "integer:0..4095"


def test_a_call_fits_nothing_and_may_hold_only_dark_images(tmp_path):
    def rule(window, folder, **form):
        catalog = list_images([tmp_path / folder], ["x", "y"])
        found = checked_rule(
            catalog, resolve({"window": window}), ReadingOptions(**form), is_site=False
        )
        return str(found), messages(catalog.problems, "contrast")

    for name in "xy":
        png(tmp_path / f"site/{name}/0", ramp(0, 200))
    window, warning = rule("integer:0..4095", "site/x")
    assert window == "integer:0..4095" and "nearly black" in warning
    with pytest.raises(ScopeError, match="nearly black"):
        rule("integer:0..4095", "site")
    with pytest.raises(ScopeError, match=r"no range.*window=0\.\.255"):
        rule("auto", "site/x")
    catalog = list_images([tmp_path / "site"], ["x", "y"])
    stated = checked_rule(catalog, resolve({}), ReadingOptions(window="0..255"), is_site=True)
    assert stated.stated == (0, 255) and not catalog.problems


def test_a_model_of_eight_bits_takes_what_plainly_fills_a_usual_range():
    wanted = decode_image(ramp(0, 255, np.uint8), SIDE)
    bytes_ = wanted[..., 0].astype(np.uint16)
    for image in (bytes_ * 257, np.rint(bytes_ / 255 * 4095).astype(np.uint16), bytes_ / 255):
        np.testing.assert_array_equal(decode_image(image, SIDE, Intensity()), wanted)


def test_a_stored_run_keeps_its_pixels_and_shares_no_cache_entry(decoded, tmp_path):
    domains = {"a": picture(np.dstack([TWELVE] * 3)), "b": ct(40, 400), "c": ct(-600, 1500)}
    earlier, window = decoded(domains, test_domain="c", pixel_rule=2)
    assert window == "auto" and earlier["a"].max() == 15 and (earlier["b"] != earlier["c"]).any()
    assert decoded({"a": []}, test_domain="c", window="per_image")[0]["a"].max() == 255
    assert decoded({"a": []}, test_domain="c", window="per_image", pixel_rule=2)[0]["a"].max() == 15
    tifffile.imwrite(file := tmp_path / "pages.tif", np.stack([TWELVE, 0 * TWELVE]))
    first = decode_image(file, SIDE, Intensity.of("integer:0..4095", version=2))
    np.testing.assert_array_equal(first[..., 1], np.rint(TWELVE / 4095 * 255))
