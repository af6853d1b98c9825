"""What a site leaves out of its statistics, because too few images stand behind it.

The images themselves still train. Only what is reported class by class goes without them.
"""

from dataclasses import replace

import numpy as np

from scope_flwr.config.protection import FEWEST_IMAGES
from scope_flwr.privacy.small_classes import are_small, images_by_class
from scope_flwr.tasks.segmentation import IGNORED
from scope_flwr.training.batches import Images

_MASKS_AT_ONCE = 32


def counted(images: Images, classes: int) -> np.ndarray:
    """Return `images_by_class` for these images, reading their masks a few at a time."""
    none = images_by_class(images.targets(slice(0)), classes)
    chunks = [images] if images.masks is None else images.chunks(_MASKS_AT_ONCE)
    return sum((images_by_class(chunk.targets(), classes) for chunk in chunks), none)


def without(images: Images, small: np.ndarray) -> Images:
    """The images as if the classes that `small` marks had never been labelled.

    An image of such a class is dropped, such a finding is unknown, and such pixels are ignored.
    """
    if not small.any():
        return images
    if images.masks is not None:
        table = np.arange(256, dtype=np.uint8) if images.mask_table is None else images.mask_table
        is_small = np.isin(table, np.flatnonzero(small))
        return replace(images, mask_table=np.where(is_small, IGNORED, table).astype(np.uint8))
    if images.labels.ndim > 1:
        return replace(images, labels=np.where(small, -1, images.labels))
    return images.some(~np.isin(images.labels, np.flatnonzero(small)))


def class_tally(tally: np.ndarray) -> np.ndarray:
    """A tally of one class an image, with the small classes moved into one further column.

    That column keeps the accuracy whole. It is left out if it is too small itself.
    """
    small = are_small(tally[1:])
    together, rest = tally[:, small].sum(axis=1, keepdims=True), tally * ~small
    return np.hstack([rest, together]) if together[1, 0] >= FEWEST_IMAGES else rest


def histograms(ranks: np.ndarray) -> np.ndarray:
    """Histograms along the last axis, with zeros for each one that counts too few images."""
    return ranks * (ranks.sum(axis=-1, keepdims=True) >= FEWEST_IMAGES)
