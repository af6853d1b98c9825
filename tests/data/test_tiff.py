"""Scientific TIFFs: no page, frame or channel is dropped unless `channels` says so."""

import io

import numpy as np
import pytest
import tifffile
from PIL import Image

from scope_flwr.data.images.decode import size_of
from scope_flwr.data.images.intensity import Intensity
from scope_flwr.errors import ScopeError
from tests.data.helpers import encode
from tests.helpers import decode_image

SIDE = 16
BYTES = np.random.default_rng(0).integers(0, 256, (5, SIDE, SIDE), np.uint8)
PLANES = BYTES.astype(np.uint16) * 257
RGB = np.dstack(list(BYTES[:3]))


def tiff(*arrays, **options):
    file = io.BytesIO()
    kinds = {key: options.pop(key) for key in ("imagej", "ome", "bigtiff") if key in options}
    with tifffile.TiffWriter(file, **kinds) as writer:
        for array in arrays:
            writer.write(array, **options)
    return file.getvalue()


def shown(file, channels="auto"):
    return decode_image(file, SIDE, Intensity.of("integer:0..65535+float:0..1", channels))


@pytest.mark.parametrize(
    "file",
    [
        tiff(PLANES[:3], photometric="rgb", planarconfig="separate"),
        tiff(PLANES[:3], photometric="rgb", compression="lzw", tile=(16, 16), bigtiff=True),
        tiff(BYTES[:3], photometric="rgb", planarconfig="separate"),
        tiff(BYTES[:3], photometric="minisblack", planarconfig="separate"),
        tiff(np.float32(RGB / 255), photometric="rgb"),
        tiff(PLANES[:3], imagej=True, metadata={"axes": "CYX"}),
        tiff(BYTES[:3], ome=True, photometric="minisblack", metadata={"axes": "CYX"}),
        tiff(np.rot90(RGB) * np.uint16(257), photometric="rgb", extratags=[(274, "H", 1, 6)]),
    ],
    ids=["planar", "tiled", "bytes", "samples", "floats", "imagej", "ome", "turned"],
)
def test_three_channels_become_red_green_and_blue(file):
    np.testing.assert_array_equal(shown(file), RGB)


@pytest.mark.parametrize(
    ("count", "written"),
    [
        (2, lambda planes: tiff(planes, imagej=True, metadata={"axes": "CYX"})),
        (4, lambda planes: tiff(np.dstack(list(planes)), photometric="rgb")),  # called alpha
        (5, lambda planes: tiff(planes, photometric="minisblack", planarconfig="separate")),
        (5, lambda planes: tiff(np.dstack(list(planes)))),
        (5, lambda planes: np.dstack(list(planes))),
    ],
)
def test_every_channel_shows_until_some_are_chosen(count, written):
    whole = shown(written(PLANES[:count])).astype(int)
    for channel in range(count):
        dimmed = PLANES[:count].copy()
        dimmed[channel] //= 2
        assert (whole - shown(written(dimmed))).max(axis=2).mean() > 20
    chosen = shown(written(PLANES[:count]), f"{count}+1+2")
    np.testing.assert_array_equal(chosen, np.dstack([BYTES[count - 1], BYTES[0], BYTES[1]]))
    with pytest.raises(ScopeError, match=f"beyond the {count} that it has"):
        shown(written(PLANES[:count]), "6")


@pytest.mark.parametrize("file", [tiff(PLANES[:3], photometric="minisblack"), tiff(*BYTES[:3])])
def test_pages_are_channels_only_if_the_user_says_so(file):
    with pytest.raises(ScopeError, match=r"several pages.*channels=all"):
        shown(file)
    np.testing.assert_array_equal(shown(file, "all"), RGB)
    np.testing.assert_array_equal(shown(file, "2")[..., 0], BYTES[1])
    assert size_of(file) == (SIDE, SIDE)


def test_volumes_and_clips_are_refused_and_a_thumbnail_is_no_page():
    frames = [Image.fromarray(plane) for plane in BYTES]
    clips = [
        encode(frames[0], kind, save_all=True, append_images=frames) for kind in ("GIF", "PNG")
    ]
    for file in (*clips, tiff(PLANES, imagej=True, metadata={"axes": "ZYX"})):
        with pytest.raises(ScopeError, match=r"several (slices or )?frames"):
            shown(file, "all")
    with tifffile.TiffWriter(file := io.BytesIO()) as writer:
        writer.write(PLANES[0], metadata=None)
        writer.write(RGB[:5, :5], subfiletype=1, metadata=None)
    np.testing.assert_array_equal(shown(file.getvalue())[..., 0], BYTES[0])


def test_real_transparency_is_laid_on_white_and_an_empty_alpha_hides_nothing():
    alpha = np.full((SIDE, SIDE), 255, np.uint8)
    alpha[:4] = 0
    found = shown(tiff(np.dstack([RGB, alpha]) * np.uint16(257), photometric="rgb"))
    np.testing.assert_array_equal(found, np.where(alpha[..., None], RGB, 255))
    np.testing.assert_array_equal(shown(encode(np.dstack([RGB, 0 * alpha]))), RGB)
    np.testing.assert_array_equal(shown(encode(np.dstack([RGB, BYTES[3]])), "1+2+3"), RGB)


def test_a_tiff_that_is_cut_short_is_refused():
    whole = tiff(PLANES[:3], imagej=True, metadata={"axes": "CYX"})
    pages = tiff(PLANES[:3], ome=True, photometric="minisblack", metadata={"axes": "CYX"})
    for file in (whole[:7], whole[: len(whole) // 2], pages[: len(pages) // 2]):
        with pytest.raises(ScopeError, match="cannot be read"):
            shown(file)
