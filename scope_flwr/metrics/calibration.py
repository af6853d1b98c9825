"""Temperature scaling (Guo et al., 2017), from sums over the sites' validation images."""

from dataclasses import dataclass

import numpy as np
import scipy

from scope_flwr.algorithms import Arrays
from scope_flwr.algorithms.layout import Shapes
from scope_flwr.metrics import ranking

POWERS = 2.0 ** (np.arange(-32, 49) / 8)  # 1 / temperature
TINY = float(np.finfo(np.float32).tiny)


def shapes(classes: int) -> Shapes:
    """Return the shapes of the arrays that `sums` gives."""
    always: Shapes = {"losses": (2, len(POWERS)), "images": (1,)}
    return always | ({"ranks": (2, ranking.BINS)} if classes == 2 else {})


def sums(probabilities: np.ndarray, labels: np.ndarray) -> Arrays:
    """Sum, at each power, the true class's loss and the mean loss of all classes."""
    logs, losses = _logs(probabilities), np.zeros((2, len(POWERS)))
    for place, power in enumerate(POWERS):
        by_class = -scipy.special.log_softmax(power * logs, axis=1)
        losses[:, place] = (
            by_class[np.arange(len(labels)), labels].sum(),
            by_class.mean(axis=1).sum(),
        )
    summed = {"losses": losses, "images": np.array([len(labels)])}
    if probabilities.shape[1] == 2:
        summed["ranks"] = ranking.binned(probabilities[:, 1], labels == 1)
    return summed


@dataclass(frozen=True)
class Calibration:
    """The power that calibrates a model's confidence, and the ranks that set its thresholds."""

    power: np.ndarray  # one number. It changes no answer, only the confidence
    ranks: np.ndarray | None = None  # of the second of two classes, before the power; or by finding

    @classmethod
    def of(cls, total: Arrays) -> "Calibration | None":
        """Choose the best power from the total of the `sums`. Return None if it has no images.

        Labels are doubted by 1 / (n + 2), as in Platt's scaling. Otherwise a few validation
        images that are all right would make every answer certain.
        """
        if not (images := float(total["images"][0])):
            return None
        doubt, best = 1 / (images + 2), 1.0
        if "losses" in total:
            best = POWERS[np.argmin(np.array([1 - doubt, doubt]) @ total["losses"])]
        ranks = total["ranks"].round().astype(np.int64) if "ranks" in total else None
        return cls(np.array([best], np.float32), ranks)

    def apply(self, probabilities: np.ndarray) -> np.ndarray:
        """Return the calibrated probabilities, images × classes."""
        return scipy.special.softmax(self.power[0] * _logs(probabilities), axis=1).astype(
            np.float32
        )

    def threshold(self, positive: int, sensitivity: float) -> tuple[float, float] | None:
        """Return the threshold that gives this sensitivity, and the specificity that it had.

        It applies to the calibrated probability of the class `positive`. The result is None if
        the validation images had too few positives to tell.
        """
        assert self.ranks is not None
        ranks = self.ranks if positive else self.ranks[::-1, ::-1]
        if (edge := ranking.threshold_for(ranks, sensitivity)) is None:
            return None
        below = ranks[0, : np.searchsorted(ranking.EDGES, edge, "right")].sum()
        calibrated = self.apply(np.array([[1 - edge, edge]]))[0, 1] if edge else 0
        return float(calibrated), float(below / max(ranks[0].sum(), 1))


def _logs(probabilities: np.ndarray) -> np.ndarray:
    return np.log(np.maximum(probabilities.astype(np.float64), TINY))
