"""95% intervals for shares, for their mean, and for the mean of scores between 0 and 1.

Each is made to hold the truth also with few images or a rare class, where the usual estimate plus
or minus two standard errors does not. They need only sums, which add up across sites.
"""

import numpy as np
import scipy

Interval = tuple[float, float]

Z = 1.959964  # of a 95% interval
TAIL = 0.025
# A small sample often lacks the few images on which a model fails. So each bound is worked out as
# if there were one more image, of this weight, with the most extreme score.
UNSEEN = 0.75


def share_interval(hits: float, total: float) -> Interval:
    """Wilson's interval, as Brown, Cai and DasGupta (2001) modify it next to 0 and 1.

    With fewer than ten images it would still be too narrow, and Clopper and Pearson's is given.
    """
    return _lowest_share(hits, total), 1 - _lowest_share(total - hits, total)


def mean_share_interval(hits: np.ndarray, totals: np.ndarray) -> Interval:
    """The score interval for the mean of independent shares, such as the classes' recalls.

    `hits` and `totals` have one number for each share, and no total is 0.
    """
    return _lowest_mean_share(hits, totals), 1 - _lowest_mean_share(totals - hits, totals)


def bounded_mean_interval(count: float, total: float, squares: float) -> Interval:
    """For the mean of `count` scores between 0 and 1, from their sum and their squares' sum."""

    def lowest(total: float, squares: float) -> float:
        mean = total / (weight := count + UNSEEN)
        return lower_bound(mean, (squares / weight - mean**2) / (weight + 1))

    return lowest(total, squares), 1 - lowest(count - total, count - 2 * total + squares)


def lower_bound(mean: float, variance: float) -> float:
    """The 2.5% point of the beta distribution that has this mean and variance."""
    if mean < 1e-9 or variance <= 0:
        return 0.0
    size = mean * (1 - mean) / variance - 1
    return (
        float(scipy.special.betaincinv(mean * size, (1 - mean) * size, TAIL)) if size > 0 else 0.0
    )


def _lowest_share(hits: float, total: float) -> float:
    if hits <= 0:
        return 0.0
    if total < 10:
        return float(scipy.special.betaincinv(hits, total - hits + 1, TAIL))
    wilson = hits + Z * Z / 2 - Z * np.sqrt(max(hits * (total - hits) / total, 0) + Z * Z / 4)
    wilson /= total + Z * Z
    if hits > (2 if total <= 50 else 3):
        return float(wilson)
    # With so few hits Wilson's bound is too high, and the exact one-sided bound takes its place.
    return float(min(wilson, scipy.special.betaincinv(hits, total - hits + 1, 2 * TAIL)))


def _lowest_mean_share(hits: np.ndarray, totals: np.ndarray) -> float:
    """The lowest mean that is within Z of its own standard errors of the measured one."""
    measured, half_step = np.mean(hits / totals), 0.5 / (len(totals) * totals.min())

    def likeliest(pull: float) -> np.ndarray:
        """The likeliest shares with a lower mean, for which `pull` is the Lagrange multiplier."""
        root = np.sqrt(np.maximum((totals + pull) ** 2 - 4 * pull * hits, 0))
        return np.minimum(2 * hits / (totals + pull + root), 1)

    def excess(pull: float) -> float:
        shares = likeliest(pull)
        # One image shows nothing of its class's variance, which is at most a quarter.
        variances = np.where(totals > 1, shares * (1 - shares) / np.maximum(totals - 1, 1), 0.25)
        error = np.sqrt(variances.sum()) / len(totals)
        return float(measured - shares.mean() - half_step - Z * error)

    strongest = 1e6 * totals.max()
    if excess(strongest) <= 0:
        return 0.0
    return float(likeliest(scipy.optimize.brentq(excess, 0, strongest)).mean())
