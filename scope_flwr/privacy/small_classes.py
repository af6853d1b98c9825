"""Which classes have too few images for a statistic of them to be read.

The mean feature of a class with one image is that image's feature. So a site reports on a class
only if it has five images of it, or if a census by secure sum has found five at the sites together.
"""

import numpy as np

from scope_flwr.config.protection import FEWEST_IMAGES


def images_by_class(targets: np.ndarray, classes: int) -> np.ndarray:
    """The images behind each class's statistics, as rows × classes.

    Args:
        targets: Each image's class, its row of findings, or its mask.
        classes: The number of classes or findings.

    Returns:
        One row, or two for findings: the images without each, and those with it.
    """
    if targets.ndim == 2:
        return np.stack([(targets == value).sum(axis=0) for value in (0, 1)])
    shown = targets if targets.ndim == 1 else [c for mask in targets for c in np.unique(mask)]
    labels = np.asarray(shown, np.int64)
    return np.bincount(labels[labels >= 0], minlength=classes)[None, :classes]


def census_shape(classes: int, has_findings: bool) -> tuple[int, int]:
    """The shape of `images_by_class`."""
    return (2 if has_findings else 1, classes)


def are_small(counts: np.ndarray, fewest: int = FEWEST_IMAGES) -> np.ndarray:
    """For each class, whether one of its `images_by_class` is above 0 and below `fewest`."""
    return np.asarray(((counts > 0) & (counts < fewest)).any(axis=0))


def for_census(counts: np.ndarray) -> np.ndarray:
    """A site's part in a census. It counts no further than the census needs to know."""
    return np.minimum(counts, FEWEST_IMAGES).astype(np.float32)
