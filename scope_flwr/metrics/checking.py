"""Check a model at one site, with the labels of a small random sample of its images."""

import numpy as np
import scipy

from scope_flwr.metrics import calibration
from scope_flwr.metrics.intervals import share_interval

POWER_SPREAD = 0.5  # the deviation of the power's logarithm, before any label is seen
RISK = 0.05  # with which one threshold may pass although its answers miss the stated accuracy


def local_power(probabilities: np.ndarray, labels: np.ndarray) -> float:
    """Return the power (1 / temperature) that calibrates `probabilities` on these labels.

    It is drawn towards 1, so that a few labels cannot make the model certain or helpless.

    Args:
        probabilities: Images × classes.
        labels: Each image's true class.
    """
    if not len(labels):
        return 1.0
    doubt = 1 / (len(labels) + 2)  # as in Platt's scaling
    losses = np.array([1 - doubt, doubt]) @ calibration.sums(probabilities, labels)["losses"]
    prior = np.square(np.log(calibration.POWERS) / POWER_SPREAD) / 2
    return float(calibration.POWERS[np.argmin(losses + prior)])


def sure_from(confidences: np.ndarray, are_right: np.ndarray, accuracy: float) -> float | None:
    """Return the lowest confidence from which on the answers reach `accuracy`.

    The sampled answers at or above it must show that with Clopper and Pearson's one-sided bound.
    The result is None if no confidence does, as with fewer than `fewest_to_show` labels.
    """
    order = np.argsort(-confidences, kind="stable")
    falling, right = confidences[order], np.cumsum(are_right[order])
    chance = scipy.stats.binom.sf(right - 1, np.arange(1, len(order) + 1), accuracy)
    # A threshold cannot separate answers of the same confidence.
    passes = (chance <= RISK) & (np.diff(falling, append=-np.inf) < 0)
    return float(falling[passes][-1]) if passes.any() else None


def fewest_to_show(accuracy: float) -> int:
    """Return how many labels `sure_from` needs for an accuracy below 1, if all are right."""
    return int(np.ceil(np.log(RISK) / np.log(accuracy)))


def labels_to_halve(labels_so_far: int, right: int) -> int:
    """Return how many more labels would make the accuracy's interval half as wide.

    Args:
        labels_so_far: The size of the random sample, at least 1.
        right: How many of its answers were right.
    """
    share = right / labels_so_far

    def width(labels: int) -> float:
        low, high = share_interval(share * labels, labels)
        return high - low

    wanted, more = width(labels_so_far) / 2, 1
    while width(labels_so_far + more) > wanted:
        more += 1
    return more
