"""Tell a site whose classes carry each other's names, from sums that hide each site.

A site's style moves all its features alike, so the directions from its middle to its classes'
means are much the same everywhere. Each site adds its directions to a sum, gets the sum back, takes
its own part out, and compares. Every site weighs the same, so a large one cannot outvote the rest.
"""

import numpy as np
import scipy

from scope_flwr.algorithms import Arrays
from scope_flwr.algorithms.layout import Shapes
from scope_flwr.algorithms.rows import unit_rows
from scope_flwr.config.protection import FEWEST_IMAGES

MOST_IMAGES = 4096  # on which a site tests what the means suggest
# Other names must fit this well, and this much better than the site's own. Both are mean cosines
# over the classes that would be renamed. Less will do where its own names do not fit at all.
FIT_AND_GAIN, IF_NONE_FITS, NO_FIT = (0.4, 0.5), (0.2, 0.25), 0.05
# In fewer directions, anything can fit. A pretrained ViT's features vary in 10 to 40.
FEWEST_DIRECTIONS = 7
CHANCE, _DRAWS = 0.01, 300  # with which unrelated classes may fit as well
CERTAINTY = 0.999  # with which its images must bear that gain out


def shapes(classes: int, width: int) -> Shapes:
    """Return the shapes of the arrays that `directions` gives."""
    return {"sums": (classes, width), "sites": (classes,)}


def directions(sums: Arrays) -> Arrays:
    """A site's part of the sum, from its `class_sums`.

    Returns:
        "sums": each class's mean less the mean of those, scaled to a mean square length of 1.
        "sites": 1 for each class that has a direction, and 0 for the others.
    """
    held = sums["counts"] >= FEWEST_IMAGES
    scaled = np.zeros_like(sums["sums"], np.float64)
    if held.sum() > 1:
        means = sums["sums"][held] / sums["counts"][held, None]
        gaps = means - means.mean(axis=0)
        scaled[held] = gaps / max(np.sqrt(np.square(gaps).sum(axis=1).mean()), 1e-12)
    return {"sums": scaled, "sites": (held & (held.sum() > 1)).astype(np.float64)}


def likelier_names(
    site: Arrays, others: Arrays, features: np.ndarray, labels: np.ndarray
) -> dict[int, int]:
    """For each class that is clearly another one at the other sites, that other class.

    Args:
        site: This site's `directions`.
        others: The sum of the other sites' `directions`.
        features: Of this site's images, images × width.
        labels: Those images' classes.
    """
    common = np.flatnonzero((site["sites"] > 0.5) & (others["sites"] > 0.5))
    if len(common) < 2:
        return {}
    sums, sites = others["sums"][common], others["sites"][common]
    # A sum of unrelated directions is this long. A shorter one is of sites that disagree.
    if sites.max() > 1.5 and np.square(sums).sum() < sites.sum():
        return {}
    theirs = _unit(sums / sites[:, None])
    cosines = _unit(site["sums"][common]) @ theirs.T
    _, best = scipy.optimize.linear_sum_assignment(cosines, maximize=True)
    moved = np.flatnonzero(best != np.arange(len(common)))
    if not len(moved):
        return {}
    fit, as_named = cosines[moved, best[moved]].mean(), cosines[moved, moved].mean()
    least_fit, least_gain = IF_NONE_FITS if cosines.diagonal().mean() < NO_FIT else FIT_AND_GAIN
    if fit < least_fit or fit - as_named < least_gain:
        return {}
    # The means of a few images point anywhere, so the gain is weighed against their spread.
    gains = [features[labels == common[n]] @ (theirs[best[n]] - theirs[n]) for n in moved]
    sizes = np.array([len(each) for each in gains])
    variances = np.array([each.var(ddof=1) for each in gains]) / sizes + 1e-12
    freedom = variances.sum() ** 2 / (np.square(variances) / (sizes - 1)).sum()  # Welch's
    margin = scipy.special.stdtrit(freedom, CERTAINTY) * np.sqrt(variances.sum())
    if sum(each.mean() for each in gains) < margin:
        return {}
    # A style can reverse all the directions, as a negative does. No renaming fits as well as that.
    if len(moved) > 2 and fit < -as_named:
        return {}
    if cosines[np.arange(len(common)), best].mean() <= _fit_by_chance(features, labels, theirs):
        return {}
    return dict(zip(common[moved].tolist(), common[best[moved]].tolist(), strict=True))


def _fit_by_chance(features: np.ndarray, labels: np.ndarray, theirs: np.ndarray) -> float:
    """How well the best names seldom fit a site whose classes have nothing to do with theirs.

    Some renaming always fits best, and it fits well where the features vary in few directions. The
    unrelated classes are drawn from the ways in which this site's images vary within a class.
    """
    spread = features.astype(np.float64)
    for label in np.unique(labels):
        spread[labels == label] -= spread[labels == label].mean(axis=0)
    scatter, freedom = spread.T @ spread, len(spread) - len(np.unique(labels))
    # The directions in which they vary, by the participation ratio. Few images show fewer.
    if np.trace(scatter) ** 2 * (1 / FEWEST_DIRECTIONS + 1 / freedom) < np.square(scatter).sum():
        return np.inf
    rng, fits = np.random.default_rng(0), []
    for _ in range(_DRAWS):
        cosines = _unit(rng.normal(size=(len(theirs), len(spread))) @ spread) @ theirs.T
        fits.append(cosines[scipy.optimize.linear_sum_assignment(cosines, maximize=True)].mean())
    return float(np.quantile(fits, 1 - CHANCE))


def _unit(means: np.ndarray) -> np.ndarray:
    """Centred again, since the sites need not hold the same classes."""
    return unit_rows(means - means.mean(axis=0))
