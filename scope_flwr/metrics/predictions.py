"""What predictions say about a model, from counts that add up across sites."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np

from scope_flwr.algorithms import Arrays
from scope_flwr.algorithms.averaging import summed
from scope_flwr.algorithms.layout import Shapes
from scope_flwr.metrics import ranking
from scope_flwr.metrics.intervals import TAIL, Interval, Z, mean_share_interval, share_interval

BINS = 10
DRAWS = 2000


class Share(NamedTuple):
    """So many hits out of a total, such as the right answers among all answers."""

    hits: int
    total: int

    @property
    def value(self) -> float | None:
        """The share, or None if the total is 0."""
        return self.hits / self.total if self.total else None

    @property
    def interval(self) -> Interval:
        """Its 95% interval."""
        return share_interval(self.hits, self.total) if self.total else (0.0, 1.0)

    def figures(self) -> dict[str, Any]:
        """Return the share and its interval as evaluation.json holds them."""
        return figure(self.value, self.interval if self.total else None)


class Bin(NamedTuple):
    """The answers within one range of confidence: their mean confidence and their accuracy."""

    start: float
    confidence: float
    right: Share


class Summable:
    """A task's counts: a dataclass of arrays, and perhaps of "ranks", whose lengths may differ."""

    @classmethod
    def from_arrays(cls, arrays: Any) -> Self:
        """Rebuild the counts from the result of `arrays` or `lists`."""

        def numbers(array: Any) -> np.ndarray:
            array = np.asarray(array)
            return array if (array % 1).any() else array.astype(np.int64)

        return cls(
            **{k: list(map(numbers, v)) if k == "ranks" else numbers(v) for k, v in arrays.items()}
        )

    @classmethod
    def total(cls, parts: Sequence[Self]) -> Self:
        """Add up several sites' counts."""
        return (
            parts[0]
            if len(parts) == 1
            else cls.from_arrays(summed([part.arrays() for part in parts]))
        )

    def arrays(self) -> Arrays:
        """Return the counts as arrays, for a message or a sum."""
        return {name: np.asarray(array, np.float64) for name, array in vars(self).items()}

    def lists(self) -> dict[str, Any]:
        """Return the counts as lists, for JSON."""
        return {name: [row.tolist() for row in array] for name, array in vars(self).items()}


@dataclass(frozen=True)
class Counts(Summable):
    """All that the scores of a classifier need to know about its answers."""

    confusion: np.ndarray  # by true class (rows) and predicted class
    ranks: Sequence[np.ndarray]  # of each class's probability, against the other classes
    calibration: np.ndarray  # by bin of confidence: the images, the right ones, the confidence

    @classmethod
    def of(
        cls,
        labels: np.ndarray,
        probabilities: np.ndarray,
        predicted: np.ndarray | None = None,
        summable: bool = False,
    ) -> "Counts":
        """Count the answers for some images.

        Args:
            labels: Each image's true class.
            probabilities: Images × classes.
            predicted: The answers, if a threshold chose them and not the highest probability.
            summable: Whether the ranks go on bins that all sites share. Otherwise they are exact.
        """
        classes, rank = probabilities.shape[1], ranking.binned if summable else ranking.exact
        predicted = probabilities.argmax(axis=1) if predicted is None else predicted
        confusion = np.bincount(labels * classes + predicted, minlength=classes * classes)
        confidence = probabilities[np.arange(len(labels)), predicted].astype(np.float64)
        # Rounded, so that a confidence on an edge falls on the same side in any precision.
        places = (np.ceil((confidence * BINS).round(5)) - 1).clip(0, BINS - 1).astype(int)
        weights = (np.ones(len(labels)), predicted == labels, confidence)
        return cls(
            confusion.reshape(classes, classes),
            [rank(probabilities[:, label], labels == label) for label in range(classes)],
            np.stack([np.bincount(places, weight, BINS) for weight in weights]),
        )

    @staticmethod
    def shapes(classes: int) -> Shapes:
        """Return the shapes of summable counts."""
        ranks = (classes, 2, ranking.BINS)
        return {"confusion": (classes, classes), "ranks": ranks, "calibration": (3, BINS)}

    @property
    def size(self) -> int:
        """The number of images."""
        return int(self.confusion.sum())

    @property
    def is_possible(self) -> bool:
        """Whether the counts agree with each other, as those of real answers do."""
        images, right, _ = self.calibration
        totals = (*np.sum(self.ranks, axis=(1, 2)), images.sum())
        return set(totals) == {self.size} and bool((right <= images).all())


class Scores:
    """A classifier's scores and their 95% intervals, worked out from its `Counts`.

    With two classes, `positive` is the one that sensitivity is about.
    """

    def __init__(self, classes: list[str], counts: Counts, positive: int = 1) -> None:
        self.classes, self.counts, self.positive = classes, counts, positive
        self.confusion = counts.confusion

    @property
    def accuracy(self) -> Share:
        """The right answers among all answers."""
        return Share(int(self.confusion.trace()), int(self.confusion.sum()))

    @cached_property
    def recalls(self) -> list[Share]:
        """For each class, the right answers among its images."""
        return [Share(int(row[label]), int(row.sum())) for label, row in enumerate(self.confusion)]

    @property
    def balanced_accuracy(self) -> float:
        """The mean recall of the classes that have images."""
        return float(
            np.mean([recall.hits / recall.total for recall in self.recalls if recall.total])
        )

    @property
    def balanced_interval(self) -> Interval:
        """The interval of the balanced accuracy."""
        return mean_share_interval(
            *np.transpose([recall for recall in self.recalls if recall.total])
        )

    @property
    def specificities(self) -> list[Share]:
        """For each class, the other classes' images that were not taken for it."""
        others = self.confusion.sum() - self.confusion.sum(axis=1)
        alarms = self.confusion.sum(axis=0) - self.confusion.diagonal()
        return [Share(int(n - wrong), int(n)) for n, wrong in zip(others, alarms, strict=True)]

    @property
    def commonest_share(self) -> float:
        """The accuracy of always naming the commonest class."""
        return max(recall.total for recall in self.recalls) / self.accuracy.total

    @property
    def auroc(self) -> float | None:
        """The area under the ROC curve, or None unless there are two classes."""
        return ranking.auroc(self.counts.ranks[self.positive]) if len(self.classes) == 2 else None

    @property
    def mean_auroc(self) -> float | None:
        """The mean AUROC of each class against the others."""
        areas = [area for ranks in self.counts.ranks if (area := ranking.auroc(ranks)) is not None]
        return float(np.mean(areas)) if areas else None

    @property
    def auroc_interval(self) -> Interval | None:
        """The AUROC's interval. For more than two classes it is the mean of theirs, and wide."""
        ranks = [self.counts.ranks[self.positive]] if len(self.classes) == 2 else self.counts.ranks
        bounds = list(filter(None, map(ranking.auroc_interval, ranks)))
        return tuple(np.mean(bounds, axis=0).tolist()) if bounds else None

    @property
    def mean_confidence(self) -> float:
        """The mean probability of the class that was named."""
        return float(self.counts.calibration[2].sum() / self.accuracy.total)

    @cached_property
    def bins(self) -> list[Bin]:
        """Those of the confidence bins (0, 0.1], (0.1, 0.2], … that hold an image."""
        return [
            Bin(place / BINS, float(confidence / images), Share(int(right), int(images)))
            for place, (images, right, confidence) in enumerate(self.counts.calibration.T)
            if images
        ]

    @property
    def ece(self) -> float:
        """The expected calibration error: Σ over bins of (n_b / n) |accuracy − confidence|."""
        _, right, confidence = self.counts.calibration
        return float(np.abs(right - confidence).sum() / self.accuracy.total)

    @property
    def ece_interval(self) -> Interval:
        """The calibration error's interval. Chance only adds to it, so each bound has its rule."""
        return max(0.0, self.ece - self._error_by_chance()), self._highest_error()

    def _error_by_chance(self) -> float:
        """What chance adds at most, in 97.5% of draws: the sum of the bins' own deviations."""
        images, right, confidence = self.counts.calibration
        total = self.accuracy.total
        stated, measured = np.array([confidence, right]) / np.maximum(images, 1)
        # A small bin that is all right or all wrong would otherwise seem to have no variance.
        chance = np.where(abs(measured - 0.5) < abs(stated - 0.5), measured, stated).clip(0, 1)
        shares = np.concatenate([images * chance, images * (1 - chance)]) / total
        drawn = np.random.default_rng(0).multinomial(total, shares, DRAWS) / total - shares
        deviations = np.abs(drawn[:, :BINS] * (1 - stated) - drawn[:, BINS:] * stated)
        return float(np.quantile(deviations.sum(axis=1), 1 - TAIL))

    def _highest_error(self) -> float:
        """Wilson's bound, for the mean of each image's gap between being right and its confidence.

        No gap is over 1, so a true error e has a variance of at most squares + (e − ece) − e².
        """
        images, right, confidence = self.counts.calibration
        total, stated = self.accuracy.total, confidence / np.maximum(images, 1)
        squares = (right @ (1 - stated) ** 2 + (images - right) @ stated**2) / total
        ece, reach = self.ece, Z * Z / total
        spread = max(0, reach / 4 + reach * (squares - ece) + squares - ece**2)
        return float(np.clip((ece + reach / 2 + np.sqrt(reach * spread)) / (1 + reach), ece, 1))

    def figures(self) -> dict[str, Any]:
        """Return all scores as evaluation.json holds them."""
        overall: dict[str, Any] = {
            "count": self.accuracy.total,
            "accuracy": self.accuracy.figures(),
            "balanced_accuracy": figure(self.balanced_accuracy, self.balanced_interval),
        }
        if len(self.classes) == 2:
            overall["sensitivity"] = self.recalls[self.positive].figures()
            overall["specificity"] = self.recalls[1 - self.positive].figures()
        by_class = zip(
            self.classes, self.recalls, self.specificities, self.counts.ranks, strict=True
        )
        return overall | {
            "auroc": figure(
                self.mean_auroc if self.auroc is None else self.auroc, self.auroc_interval
            ),
            "calibration_error": figure(self.ece, self.ece_interval),
            "classes": {
                name: {
                    "count": recall.total,
                    "sensitivity": recall.figures(),
                    "specificity": specificity.figures(),
                    "auroc": figure(ranking.auroc(ranks), ranking.auroc_interval(ranks)),
                }
                for name, recall, specificity, ranks in by_class
            },
            "confusion": self.confusion.tolist(),
        }


class Predictions(Scores):
    """The scores of images whose own labels and probabilities are at hand."""

    def __init__(self, classes: list[str], labels: np.ndarray, probabilities: np.ndarray) -> None:
        super().__init__(classes, Counts.of(labels, probabilities))
        self.labels, self.probabilities = labels, probabilities


def figure(value: float | None, interval: Interval | None) -> dict[str, Any]:
    """Return a score and its interval as evaluation.json holds them."""
    return {"value": value, "interval": interval and list(interval)}


def pool(parts: Sequence[Predictions | None]) -> Predictions | None:
    """Join predictions, leaving out any whose classes differ from the first's."""
    present = [part for part in parts if part]
    alike = [part for part in present if part.classes == present[0].classes]
    if not alike:
        return None
    labels = np.concatenate([part.labels for part in alike])
    probabilities = np.concatenate([part.probabilities for part in alike])
    return Predictions(alike[0].classes, labels, probabilities)
