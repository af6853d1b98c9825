"""Read a mask's file as numbers, whatever they turn out to mean."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
import scipy
from PIL import ExifTags, Image

from scope_flwr.data.images.decode import upright

WHITE = 255
COLOUR = 1 << 24  # added to a colour's 0xRRGGBB, so that it cannot be taken for a grey value
_FORMATS = ("PNG", "BMP", "TIFF", "GIF", "PPM", "WEBP", "JPEG")
_MOST_BLURRED = 0.3  # of a JPEG mask's pixels that are not black, those that are not white either
_JPEG_NOISE = 24  # by which the pixels of one class may differ
# For each EXIF orientation: whether to mirror, and then the quarter turns to the left.
_TURNS = {1: (0, 0), 2: (1, 0), 3: (0, 2), 4: (1, 2), 5: (1, 1), 6: (0, 3), 7: (1, 3), 8: (0, 1)}


def read_values(
    paths: Sequence[str], is_strict: bool = True, by_colour: bool = False
) -> np.ndarray:
    """Read one image's mask files as int32 [height, width], and lay them together.

    A value is a grey level, a palette's index, or COLOUR plus 0xRRGGBB. Unless `is_strict`, a
    JPEG's second class goes unnoticed, as in release 0.2.0. With `by_colour`, a palette gives its
    colours, and not its indices.
    """
    first, *others = (_values(path, is_strict, by_colour) for path in paths)
    if any(other.shape != first.shape for other in others):
        raise ValueError("its masks differ in size")
    return np.maximum.reduce([first, *others])


def described(value: int) -> str:
    """Write a mask value for a message, as a number or as `#rrggbb`."""
    return f"#{value - COLOUR:06x}" if value >= COLOUR else str(value)


def channels_of(values: np.ndarray) -> np.ndarray:
    """Split values into red, green and blue along a new last axis.

    A grey gives three equal ones.
    """
    values = values[..., None]
    return np.where(values >= COLOUR, (values >> np.array([16, 8, 0])) & 255, values)


def orientation_of(path: str) -> int:
    """Return a file's EXIF orientation, or 1 if it has none, as a DICOM file has not."""
    with suppress(Exception), Image.open(path, formats=_FORMATS) as image:  # as `upright` does
        # A PNG would be decoded for this, and rarely has any.
        if image.format != "PNG" or "exif" in image.info:
            orientation = image.getexif().get(ExifTags.Base.Orientation)
            return orientation if orientation in _TURNS else 1
    return 1


def turned_like(values: np.ndarray, mask: str, image: str) -> np.ndarray:
    """Take the values of the file `mask` back to its stored pixels, and turn them as `image` is."""
    mirrors, turns = _TURNS[orientation_of(mask)]
    values = np.rot90(values, -turns)[:, :: -1 if mirrors else 1]
    return turned(values, orientation_of(image))


def turned(values: np.ndarray, orientation: int) -> np.ndarray:
    """Turn values that lie on stored pixels upright, as an EXIF orientation says."""
    mirrors, turns = _TURNS[orientation]
    return np.rot90(values[:, :: -1 if mirrors else 1], turns)


def _values(path: str, is_strict: bool, by_colour: bool) -> np.ndarray:
    with Path(path).open("rb") as file:
        opened = Image.open(file, formats=_FORMATS)
        image = upright(opened)
        if opened.format in ("JPEG", "MPO"):
            colours = np.asarray(image.convert("RGB"))
            if is_strict and _has_two_objects(colours):
                raise ValueError("as a JPEG it can hold only black and white. Save masks as PNG")
            return _two_classes(colours.max(axis=2))
    if image.mode == "P" and not (by_colour or _is_grey_ramp(image)):
        return np.asarray(image, np.int32)
    if image.mode == "F" or image.mode.startswith("I"):
        values = np.asarray(image)
        if (values % 1).any() or values.min() < 0 or values.max() >= COLOUR:
            raise ValueError("its values are not all whole numbers from 0")
        return values.astype(np.int32)
    red, green, blue, alpha = np.moveaxis(np.asarray(image.convert("RGBA"), np.int32), 2, 0)
    if not alpha.all() and not (red | green | blue).any():  # drawn in black on nothing
        return alpha
    grey = (red == green) & (green == blue)
    return np.where(grey, red, COLOUR + (red << 16) + (green << 8) + blue) * (alpha > 0)


def _is_grey_ramp(image: Image.Image) -> bool:
    """Say whether a palette holds only distinct greys.

    A GIF or an optimised PNG keeps only the greys in use, so its indices mean nothing.
    """
    colours = np.array(image.getpalette() or [], int).reshape(-1, 3)[np.unique(np.asarray(image))]
    return bool((colours == colours[:, :1]).all() and len(np.unique(colours[:, 0])) == len(colours))


def _has_two_objects(colours: np.ndarray) -> bool:
    """Say whether a JPEG has even areas of two shades or colours besides black, however small."""
    window = (5, 5, 1)
    spread = scipy.ndimage.maximum_filter(colours, window) - scipy.ndimage.minimum_filter(
        colours, window
    )
    even = colours[(spread.max(axis=2) <= _JPEG_NOISE) & (colours.max(axis=2) > 1.5 * _JPEG_NOISE)]
    return bool(len(even) and np.ptp(even, axis=0).max() > 3 * _JPEG_NOISE)


def _two_classes(brightness: np.ndarray) -> np.ndarray:
    lit, blurred = brightness > 63, (brightness > 63) & (brightness < 192)
    if blurred.sum() > max(_MOST_BLURRED * lit.sum(), 50) or 0 < brightness.max() < 64:
        raise ValueError("as a JPEG it can hold only black and white. Save masks as PNG")
    return np.where(brightness > 127, 255, 0).astype(np.int32)
