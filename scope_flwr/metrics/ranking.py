"""How a score ranks positives above negatives, from counts that add up across sites.

`ranks` is 2 × bins: the negatives and the positives in each bin, the lowest scores first.
"""

import numpy as np
import scipy

from scope_flwr.metrics.intervals import UNSEEN, Interval, lower_bound, share_interval

BINS = 512
_WIDEST = 16  # log-odds: a float32 probability ends about there
EDGES = scipy.special.expit(np.linspace(-_WIDEST, _WIDEST, BINS + 1)[1:-1])
_UNSEEN_ON_TOP = 0.3  # less than UNSEEN, since one negative there lowers every precision


def binned(scores: np.ndarray, positive: np.ndarray) -> np.ndarray:
    """Return the ranks of probabilities, on bins that all sites share."""
    return _counted(np.searchsorted(EDGES, scores, "right"), positive, BINS)


def exact(scores: np.ndarray, positive: np.ndarray) -> np.ndarray:
    """Return ranks with a bin for each positive's score, and one for each gap between those."""
    edges = np.unique(scores[positive])
    places = np.searchsorted(edges, scores, "left") + np.searchsorted(edges, scores, "right")
    return _counted(places, positive, 2 * len(edges) + 1)


def auroc(ranks: np.ndarray) -> float | None:
    """Return the area under the ROC curve, or None without both positives and negatives."""
    negatives, positives = ranks
    if not (negatives.any() and positives.any()):
        return None
    return float(positives @ _share_below(negatives) / positives.sum())


def auroc_interval(ranks: np.ndarray) -> Interval | None:
    """Return a 95% interval from DeLong's variance, with one more image that ranks worst."""
    if auroc(ranks) is None:
        return None
    # Two scores in one shared bin may be in either order. Exact ranks have an odd number of bins.
    unknown = ranks[0] @ (ranks[1] / ranks.sum(axis=1).prod()) / 2 if ranks.shape[1] == BINS else 0
    low, high = _lowest_area(ranks) - unknown, 1 - _lowest_area(ranks[::-1]) + unknown
    return max(0.0, float(low)), min(1.0, float(high))


def average_precision(ranks: np.ndarray) -> float | None:
    """Return the mean precision at the positives, or None if there are none."""
    wrong, right = np.cumsum(ranks[:, ::-1], axis=1)
    if not right[-1]:
        return None
    return float(ranks[1, ::-1] @ (right / np.maximum(right + wrong, 1)) / right[-1])


def precision_interval(ranks: np.ndarray) -> Interval:
    """For the average precision: the wider of two intervals, on each side.

    One takes it as a share of the positives (Boyd et al., 2013). The other allows for the
    negatives too, of which a few with high scores can decide it.
    """
    value, variance = _precision_and_variance(ranks)
    low, high = share_interval(value * ranks[1].sum(), ranks[1].sum())
    with_unseen = _precision_and_variance(np.hstack([ranks, [[_UNSEEN_ON_TOP], [0]]]))
    return min(low, lower_bound(*with_unseen)), max(high, 1 - lower_bound(1 - value, variance))


def best_threshold(ranks: np.ndarray) -> float:
    """The edge of `binned` with the highest sensitivity + specificity, or the middle of several.

    With fewer than three images on a side, the prevalence, which weighs both errors alike.
    """
    negatives, positives = ranks.sum(axis=1)
    if min(negatives, positives) < 3:
        return float((positives + 1) / (negatives + positives + 2))
    gains = (np.cumsum(ranks[0]) / negatives - np.cumsum(ranks[1]) / positives)[:-1]
    best = np.flatnonzero(gains >= gains.max() - 1e-12)
    return float(EDGES[best[len(best) // 2]])


def curve(ranks: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The shares of negatives and of positives at or above each bin, from the top."""
    totals = np.cumsum(np.pad(ranks[:, ::-1], ((0, 0), (1, 0))), axis=1)
    false, true = totals / np.maximum(totals[:, -1:], 1)
    return false, true


def threshold_for(ranks: np.ndarray, sensitivity: float) -> float | None:
    """The highest edge of `binned` that a new positive reaches with at least this chance.

    A new positive is as likely to fall into any of the n + 1 gaps between n known ones. None if
    they are too few for that.
    """
    missable = int((1 - sensitivity) * (ranks[1].sum() + 1) + 1e-9)
    if missable < 1:
        return None
    place = int(np.searchsorted(np.cumsum(ranks[1]), missable))
    return float(EDGES[place - 1]) if place else 0.0


def _lowest_area(ranks: np.ndarray) -> float:
    # The rarer kind gets more of the unseen image, since its failures are more easily missed.
    as_positive, as_negative = UNSEEN * ranks.sum(axis=1) / ranks.sum()
    negatives, positives = np.hstack([[[0], [as_positive]], ranks, [[as_negative], [0]]])
    sides = ((positives, _share_below(negatives)), (negatives, 1 - _share_below(positives)))
    area = positives @ sides[0][1] / positives.sum()
    variance = sum(n @ (wins - area) ** 2 / n.sum() / (n.sum() + 1) for n, wins in sides)
    return lower_bound(area, variance)


def _precision_and_variance(ranks: np.ndarray) -> tuple[float, float]:
    """The average precision, and its variance from each image's influence on it."""
    negatives, positives = from_top = ranks[:, ::-1].astype(np.float64)
    wrong, right = np.cumsum(from_top, axis=1)
    named = np.maximum(right + wrong, 1)
    value = positives @ (right / named) / right[-1]
    # An image changes the precision at every positive that does not lie above it.
    gain, loss = (np.cumsum((positives * side / named**2)[::-1])[::-1] for side in (wrong, right))
    variance = positives @ (right / named - value + gain) ** 2 + negatives @ loss**2
    return float(value), float(variance / right[-1] ** 2)


def _counted(places: np.ndarray, positive: np.ndarray, bins: int) -> np.ndarray:
    return np.stack([np.bincount(places[side], minlength=bins) for side in (~positive, positive)])


def _share_below(counts: np.ndarray) -> np.ndarray:
    """A tie counts half."""
    return (np.cumsum(counts) - counts / 2) / counts.sum()
