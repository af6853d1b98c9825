import struct
import zlib

import numpy as np
import pytest
from PIL import Image

from scope_flwr.data.dataset import load_dataset
from scope_flwr.data.images.decode import MAX_PIXELS
from scope_flwr.data.sources import open_catalog
from scope_flwr.errors import ScopeError
from tests.data.helpers import SIZE, encode, messages, pixels, write
from tests.helpers import decode_image

RGB = pixels("clean")
GREY = np.linspace(0, 255, SIZE * SIZE).astype(np.uint8).reshape(SIZE, SIZE)
GREY_RGB = np.stack([GREY] * 3, axis=2)


@pytest.mark.parametrize("kind", ["PNG", "BMP", "TIFF", "WEBP", "GIF"])
def test_formats_are_told_by_content(tmp_path, kind):
    path = write(tmp_path / "a.jpg", encode(RGB, kind, lossless=True))
    np.testing.assert_array_equal(decode_image(path, SIZE), RGB)


def test_every_kind_of_argument_gives_the_same_pixels():
    wanted = np.array(Image.fromarray(RGB).resize((5, 5), Image.Resampling.BICUBIC))
    for image in (RGB, RGB / 255, RGB.astype(np.int64), Image.fromarray(RGB), encode(RGB)):
        np.testing.assert_array_equal(decode_image(image, 5), wanted)
    with pytest.raises(ScopeError, match="shape"):
        decode_image(RGB.transpose(2, 0, 1), 5)


def test_transparency_is_laid_on_white():
    palette = Image.new("P", (4, 4))
    palette.putpalette([0, 0, 0])
    clear = [encode(Image.new(mode, (4, 4))) for mode in ("RGBA", "LA")]
    for content in (*clear, encode(palette, transparency=0)):
        assert (decode_image(content, SIZE) == 255).all()


@pytest.mark.parametrize("kind", ["PNG", "TIFF"])
@pytest.mark.parametrize("bits", [8, 10, 12, 16])
def test_high_bit_greyscale_keeps_its_contrast(kind, bits):
    deep = np.rint(GREY / 255 * (2**bits - 1)).astype(np.uint16)
    np.testing.assert_array_equal(decode_image(encode(deep, kind), SIZE), GREY_RGB)


def test_signed_values_are_stretched():
    content = encode(GREY.astype(np.int32) * 8 - 1000, "TIFF")
    np.testing.assert_array_equal(decode_image(content, SIZE), GREY_RGB)


@pytest.mark.parametrize("kind", ["PNG", "TIFF", "WEBP"])
def test_exif_orientation_is_applied_once(kind):
    exif = Image.Exif()
    exif[0x0112] = 6
    content = encode(np.rot90(RGB), kind, exif=exif, lossless=True)
    np.testing.assert_array_equal(decode_image(content, SIZE), RGB)


def test_cmyk_and_greyscale_become_rgb():
    cmyk = encode(Image.fromarray(RGB).convert("CMYK"), "JPEG", quality=100)
    np.testing.assert_allclose(decode_image(cmyk, SIZE).astype(int), RGB, atol=3)
    np.testing.assert_array_equal(decode_image(encode(GREY), SIZE), GREY_RGB)


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("side", [16_000, 60_000])
def test_a_huge_image_is_refused_from_its_header(tmp_path, side):
    content = bytearray(encode(RGB))
    content[16:24] = struct.pack(">II", side, side)
    content[29:33] = struct.pack(">I", zlib.crc32(content[12:29]))
    with pytest.raises(ScopeError, match=f"huge.png.*{MAX_PIXELS:,}"):
        decode_image(write(tmp_path / "huge.png", bytes(content)), SIZE)


def test_bad_images_are_all_named_and_skipped_only_on_request(tree, cache):
    whole = encode(np.tile(RGB, (16, 16, 1)), "JPEG")
    write(tree / "art/dog/half.jpg", whole[: len(whole) // 2])
    write(tree / "art/dog/empty.png", b"")
    (tree / "art/dog/link.png").symlink_to("gone.png")
    catalog = open_catalog(str(tree), cache)
    with pytest.raises(ScopeError, match=r"(?s)empty.png.*half.jpg.*link.png.*skip_bad_images"):
        load_dataset(catalog, SIZE, cache)
    with load_dataset(catalog, SIZE, cache, skip_bad_images=True) as dataset:
        assert len(dataset.rows) == len(dataset.catalog.samples) == 18
        assert "Skipped 3" in messages(dataset.catalog.problems, "skipped")


def test_copies_in_two_domains_or_splits_are_reported(tmp_path, cache):
    for name, key in {"a/train": 0, "a/val": 0, "b/train": 1, "c/train": 1}.items():
        write(tmp_path / "set" / name / "dog/0.png", encode(pixels(key)))
    with load_dataset(open_catalog(str(tmp_path / "set"), cache), SIZE, cache) as dataset:
        reported = messages(dataset.catalog.problems, "duplicate")
    assert "splits train and val of a" in reported
    assert "domains b and c" in reported
