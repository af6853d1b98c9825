"""A predicted mask as a file, and laid over its image."""

import functools

import numpy as np
from PIL import Image


def as_picture(mask: np.ndarray) -> Image.Image:
    """Its values are the class numbers, and a palette makes them visible."""
    picture = Image.fromarray(mask)
    picture.putpalette(_palette().tobytes())
    return picture


def overlay(image: Image.Image, mask: np.ndarray) -> Image.Image:
    """Each class but 0 is tinted, and outlined in its colour."""
    edge = np.zeros(mask.shape, bool)
    for axis in (0, 1):
        padded = np.pad(mask, [(1, 1) if own == axis else (0, 0) for own in (0, 1)], mode="edge")
        for start in (0, 2):
            edge |= padded.take(range(start, start + mask.shape[axis]), axis) != mask
    opacity = np.where(mask > 0, np.where(edge, 255, 90), 0).astype(np.uint8)
    return Image.composite(Image.fromarray(_palette()[mask]), image, Image.fromarray(opacity))


@functools.cache
def _palette() -> np.ndarray:
    """Black, and then hues a golden angle apart, from green."""
    hues = (85 + 97.8 * np.arange(255)) % 256
    levels = np.resize([255, 255, 255, 255, 190, 190, 190], 255)
    colours = np.stack([hues, np.full(255, 220), levels], axis=1).astype(np.uint8)
    rgb = np.asarray(Image.frombytes("HSV", (255, 1), colours.tobytes()).convert("RGB"))[0]
    return np.vstack([np.zeros((1, 3), np.uint8), rgb])
