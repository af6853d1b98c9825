"""What held-out predictions say about a model: accuracy, confusion and calibration."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy.stats import binomtest
from sklearn.metrics import confusion_matrix, roc_auc_score

BINS = 10


class Share(NamedTuple):
    hits: int
    total: int

    @property
    def value(self) -> float | None:
        return self.hits / self.total if self.total else None

    @property
    def interval(self) -> tuple[float, float]:
        """Wilson's 95% interval, which stays honest near 0 and 1 and for few images."""
        if not self.total:
            return 0.0, 1.0
        low, high = binomtest(self.hits, self.total).proportion_ci(method="wilson")
        return float(low), float(high)


class Bin(NamedTuple):
    start: float
    confidence: float
    right: Share


@dataclass(frozen=True)
class Predictions:
    classes: list[str]
    labels: np.ndarray
    probabilities: np.ndarray  # images × classes

    @cached_property
    def confusion(self) -> np.ndarray:
        """Images by true class (rows) and predicted class."""
        predicted = self.probabilities.argmax(axis=1)
        return confusion_matrix(self.labels, predicted, labels=np.arange(len(self.classes)))

    @property
    def accuracy(self) -> Share:
        return Share(int(self.confusion.trace()), len(self.labels))

    @property
    def recalls(self) -> list[Share]:
        """With two classes: the specificity and the sensitivity, the second being positive."""
        return [Share(int(row[own]), int(row.sum())) for own, row in enumerate(self.confusion)]

    @property
    def balanced_accuracy(self) -> float:
        return float(np.mean([own.hits / own.total for own in self.recalls if own.total]))

    @property
    def commonest_share(self) -> float:
        """The accuracy of always naming the commonest class."""
        return max(own.total for own in self.recalls) / len(self.labels)

    @property
    def auroc(self) -> float | None:
        if len(self.classes) != 2 or len(np.unique(self.labels)) != 2:
            return None
        return float(roc_auc_score(self.labels, self.probabilities[:, 1]))

    @property
    def confidence(self) -> np.ndarray:
        return self.probabilities.max(axis=1).astype(np.float64)

    @cached_property
    def bins(self) -> list[Bin]:
        """Those of the confidence bins (0, 0.1], (0.1, 0.2], … that hold an image."""
        confidence = self.confidence
        right = self.probabilities.argmax(axis=1) == self.labels
        # Rounded, so that a confidence on an edge falls on the same side in any precision.
        places = (np.ceil((confidence * BINS).round(5)) - 1).clip(0, BINS - 1)
        found = []
        for place in np.unique(places):
            own = places == place
            share = Share(int(right[own].sum()), int(own.sum()))
            found.append(Bin(float(place) / BINS, float(confidence[own].mean()), share))
        return found

    @property
    def ece(self) -> float:
        """The expected calibration error: Σ over bins of (n_b / n) |accuracy − confidence|."""
        gaps = [abs(own.right.hits - own.confidence * own.right.total) for own in self.bins]
        return sum(gaps) / len(self.labels)


def pool(parts: Sequence[Predictions | None]) -> Predictions | None:
    """Join predictions, leaving out any whose classes differ from the first's."""
    present = [part for part in parts if part]
    alike = [part for part in present if part.classes == present[0].classes]
    if not alike:
        return None
    labels = np.concatenate([part.labels for part in alike])
    probabilities = np.concatenate([part.probabilities for part in alike])
    return Predictions(alike[0].classes, labels, probabilities)
