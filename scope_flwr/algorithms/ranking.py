"""How a score ranks positives above negatives, from counts that add up across sites.

`ranks` is 2 × bins: the negatives and the positives in each bin, the lowest scores first.
"""

import numpy as np
import scipy

BINS = 512
_WIDEST = 16  # log-odds: a float32 probability ends about there
EDGES = scipy.special.expit(np.linspace(-_WIDEST, _WIDEST, BINS + 1)[1:-1])
Z = 1.959964  # of a 95% interval


def binned(scores: np.ndarray, positive: np.ndarray) -> np.ndarray:
    """On bins that all sites share, of probabilities."""
    return _counted(np.searchsorted(EDGES, scores, "right"), positive, BINS)


def exact(scores: np.ndarray, positive: np.ndarray) -> np.ndarray:
    """A bin for each positive's score, and one for the negatives between two of those."""
    edges = np.unique(scores[positive])
    places = np.searchsorted(edges, scores, "left") + np.searchsorted(edges, scores, "right")
    return _counted(places, positive, 2 * len(edges) + 1)


def auroc(ranks: np.ndarray) -> float | None:
    negatives, positives = ranks
    if not (negatives.any() and positives.any()):
        return None
    return float(positives @ _share_below(negatives) / positives.sum())


def auroc_interval(ranks: np.ndarray) -> tuple[float, float] | None:
    """DeLong's, on the log-odds. Without any spread, the exact bound for that few images."""
    if (area := auroc(ranks)) is None:
        return None
    negatives, positives = ranks
    pairs = ((positives, _share_below(negatives)), (negatives, 1 - _share_below(positives)))
    variance = sum(n @ (own - area) ** 2 / max(n.sum() - 1, 1) / n.sum() for n, own in pairs)
    if variance < 1e-18 or min(negatives.sum(), positives.sum()) < 2:
        margin = 1 - 0.025 ** (1 / min(negatives.sum(), positives.sum()))
        return max(0.0, float(area - margin)), min(1.0, float(area + margin))
    margin = Z * np.sqrt(variance) / (area * (1 - area))
    return float(scipy.special.expit(scipy.special.logit(area) - margin)), float(
        scipy.special.expit(scipy.special.logit(area) + margin)
    )


def average_precision(ranks: np.ndarray) -> float | None:
    wrong, right = np.cumsum(ranks[:, ::-1], axis=1)
    if not right[-1]:
        return None
    return float(ranks[1, ::-1] @ (right / np.maximum(right + wrong, 1)) / right[-1])


def precision_interval(ranks: np.ndarray) -> tuple[float, float]:
    """For the average precision: Wilson's, as if it were a share of the positives."""
    return wilson((average_precision(ranks) or 0) * ranks[1].sum(), ranks[1].sum())


def wilson(hits: float, total: float) -> tuple[float, float]:
    """A share's 95% interval, which stays honest near 0 and 1 and for few images."""
    margin = Z * np.sqrt(max(hits * (total - hits) / total, 0) + Z * Z / 4)
    low, high = (hits + Z * Z / 2 + np.array([-margin, margin])) / (total + Z * Z)
    return (float(low) if hits else 0.0), (float(high) if hits < total else 1.0)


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


def _counted(places: np.ndarray, positive: np.ndarray, bins: int) -> np.ndarray:
    return np.stack([np.bincount(places[own], minlength=bins) for own in (~positive, positive)])


def _share_below(counts: np.ndarray) -> np.ndarray:
    """A tie counts half."""
    return (np.cumsum(counts) - counts / 2) / counts.sum()
