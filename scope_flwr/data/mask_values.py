"""Read a mask's file as numbers, whatever they turn out to mean."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from scope_flwr.data.decode import upright

COLOUR = 1 << 24  # added to a colour's 0xRRGGBB, so that it cannot be taken for a grey value
_FORMATS = ("PNG", "BMP", "TIFF", "GIF", "PPM", "WEBP", "JPEG")
_MOST_BLURRED = 0.3  # of a JPEG mask's pixels that are not black, those that are not white either


def read_values(paths: Sequence[str]) -> np.ndarray:
    """Grey values, a palette's indices, or colours. Several files for one image are laid
    together.
    """
    first, *others = map(_values, paths)
    if any(own.shape != first.shape for own in others):
        raise ValueError("its masks differ in size")
    return np.maximum.reduce([first, *others])


def described(value: int) -> str:
    return f"#{value - COLOUR:06x}" if value >= COLOUR else str(value)


def _values(path: str) -> np.ndarray:
    with Path(path).open("rb") as file:
        opened = Image.open(file, formats=_FORMATS)
        image = upright(opened)
        if opened.format in ("JPEG", "MPO"):
            return _two_classes(np.asarray(image.convert("RGB")).max(axis=2))
    if image.mode == "P" and not _is_grey_ramp(image):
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
    """A GIF or an optimised PNG keeps only the greys in use, so its indices mean nothing."""
    colours = np.array(image.getpalette() or [], int).reshape(-1, 3)[np.unique(np.asarray(image))]
    return bool((colours == colours[:, :1]).all() and len(np.unique(colours[:, 0])) == len(colours))


def _two_classes(brightness: np.ndarray) -> np.ndarray:
    lit, blurred = brightness > 63, (brightness > 63) & (brightness < 192)
    if blurred.sum() > max(_MOST_BLURRED * lit.sum(), 50) or 0 < brightness.max() < 64:
        raise ValueError("as a JPEG it can hold only black and white. Save masks as PNG")
    return np.where(brightness > 127, 255, 0).astype(np.int32)
