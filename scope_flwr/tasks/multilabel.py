"""Any number of findings for each image. A target is 1, 0, or −1 where it is not known."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import scipy

from scope_flwr.algorithms import Arrays, ridge
from scope_flwr.algorithms.layout import Shapes
from scope_flwr.metrics import ranking
from scope_flwr.metrics.predictions import Share, Summable, figure
from scope_flwr.tasks.classification import Classification


@dataclass(frozen=True)
class FindingCounts(Summable):
    """What is counted on test images to score findings. Several sites' counts can be added.

    Attributes:
        images: the number of images, as an array of one.
        confusion: [findings, 2, 2], by whether the finding is there and whether it is predicted.
        ranks: for each finding, the images without it and with it, by their probability.
    """

    images: np.ndarray
    confusion: np.ndarray
    ranks: Sequence[np.ndarray]

    @classmethod
    def of(
        cls, targets: np.ndarray, probabilities: np.ndarray, named: np.ndarray, summable: bool
    ) -> "FindingCounts":
        """Count the known targets. All three arrays are [images, findings].

        `named` says which findings were predicted. If `summable`, the probabilities go into fixed
        bins, so that the counts can be added to other sites'.
        """
        rank, confusion, ranks = ranking.binned if summable else ranking.exact, [], []
        for truth, scores, predicted in zip(targets.T, probabilities.T, named.T, strict=True):
            known = truth >= 0
            confusion.append(
                np.bincount(2 * truth[known] + predicted[known], minlength=4).reshape(2, 2)
            )
            ranks.append(rank(scores[known], truth[known] == 1))
        return cls(np.array([len(targets)]), np.array(confusion), ranks)

    @staticmethod
    def shapes(classes: int) -> Shapes:
        """Return the shape of each field of summable counts."""
        return {"images": (1,), "confusion": (classes, 2, 2), "ranks": (classes, 2, ranking.BINS)}

    @property
    def size(self) -> int:
        """The number of images."""
        return int(self.images[0])

    @property
    def is_possible(self) -> bool:
        """Whether the fields agree with each other, as an honest site's do."""
        totals = self.confusion.sum(axis=2)
        return (
            np.array_equal(np.sum(self.ranks, axis=2), totals) and totals.sum(1).max() <= self.size
        )


class FindingScores:
    """Turns `FindingCounts` into AUROC, average precision, sensitivity and specificity."""

    def __init__(self, classes: list[str], counts: FindingCounts, positive: int = 1) -> None:
        self.classes, self.counts = classes, counts

    def figures(self) -> dict[str, Any]:
        """Return each finding's scores, and their means over those that have both values."""
        by_class: dict[str, dict[str, Any]] = {}
        for name, ranks, (absent, present) in zip(
            self.classes, self.counts.ranks, self.counts.confusion.tolist(), strict=True
        ):
            area = ranking.auroc(ranks)
            by_class[name] = {
                "count": sum(present),
                "auroc": figure(area, ranking.auroc_interval(ranks)),
                "average_precision": figure(
                    None if area is None else ranking.average_precision(ranks),
                    None if area is None else ranking.precision_interval(ranks),
                ),
                "sensitivity": Share(present[1], sum(present)).figures(),
                "specificity": Share(absent[0], sum(absent)).figures(),
            }
        scored = [finding for finding in by_class.values() if finding["auroc"]["value"] is not None]
        names = ("auroc", "average_precision", "sensitivity", "specificity")
        means = {name: _mean([finding[name] for finding in scored]) for name in names}
        return {"count": self.counts.size, **means, "classes": by_class}


def _mean(figures: list[dict[str, Any]]) -> dict[str, Any]:
    """Average figures. The interval is the mean of their bounds, which is on the wide side."""
    if not figures:
        return figure(None, None)
    low, high = np.mean([one["interval"] for one in figures], axis=0).tolist()
    return figure(float(np.mean([one["value"] for one in figures])), (low, high))


class Multilabel(Classification):
    """The task of giving each image any number of findings, each with a sigmoid of its own."""

    validated_by: ClassVar = "auroc"
    tested_by = ("auroc", "average_precision")
    counts_type = FindingCounts
    scores_type = FindingScores

    def count_shape(self, classes: int) -> tuple[int, ...]:
        return (2, classes)

    def count(self, targets: np.ndarray, classes: int) -> np.ndarray:
        """Count the images without each finding and those with it, as [2, classes]."""
        return np.stack([(targets == value).sum(axis=0) for value in (0, 1)])

    def head_weights(self, counts: np.ndarray) -> np.ndarray:
        """Return each finding's prevalence."""
        return (counts[1] + 0.5) / (counts.sum(axis=0) + 1)

    def head_sums(self, features: np.ndarray, targets: np.ndarray, weights: np.ndarray) -> Arrays:
        """Sum with each unknown target taken as the prevalence, so all findings share one ZᵀZ."""
        return ridge.sums(
            features, np.where(targets >= 0, targets - weights, 0), np.ones(len(targets))
        )

    def solve(
        self, parts: Sequence[Arrays], counts: np.ndarray, penalty: float | None
    ) -> tuple[np.ndarray, np.ndarray]:
        weight, bias = ridge.solve(parts, penalty)
        prior = scipy.special.logit(self.head_weights(counts))
        return weight, (bias + prior).astype(np.float32)

    def tally(self, targets: np.ndarray, probabilities: np.ndarray) -> np.ndarray:
        """Count each finding's pairs of an image with it and one without, times two.

        The first row has the pairs that are ranked rightly and the second all, so their ratio is
        the AUROC.
        """
        tallies = np.zeros((2, targets.shape[1]), np.int64)
        for place, (truth, scores) in enumerate(zip(targets.T, probabilities.T, strict=True)):
            ranks = ranking.exact(scores[truth >= 0], truth[truth >= 0] == 1)
            pairs = 2 * ranks.sum(axis=1).prod()
            tallies[:, place] = round((ranking.auroc(ranks) or 0) * pairs), pairs
        return tallies

    def named(self, scores: Mapping[str, float]) -> dict[str, float]:
        return {self.validated_by: scores["balanced_accuracy"]} if scores else {}

    def calibration_shapes(self, classes: int) -> Shapes:
        return {"images": (1,), "ranks": (classes, 2, ranking.BINS)}

    def calibration_sums(self, probabilities: np.ndarray, targets: np.ndarray) -> Arrays:
        counts = FindingCounts.of(targets, probabilities, np.zeros_like(targets), summable=True)
        return {"images": counts.images, "ranks": np.array(counts.ranks)}
