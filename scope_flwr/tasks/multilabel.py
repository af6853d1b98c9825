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
    images: np.ndarray  # one number
    confusion: np.ndarray  # findings × whether it is there × whether it is named
    ranks: Sequence[np.ndarray]

    @classmethod
    def of(
        cls, targets: np.ndarray, probabilities: np.ndarray, named: np.ndarray, summable: bool
    ) -> "FindingCounts":
        rank, confusion, ranks = ranking.binned if summable else ranking.exact, [], []
        for truth, scores, said in zip(targets.T, probabilities.T, named.T, strict=True):
            known = truth >= 0
            confusion.append(np.bincount(2 * truth[known] + said[known], minlength=4).reshape(2, 2))
            ranks.append(rank(scores[known], truth[known] == 1))
        return cls(np.array([len(targets)]), np.array(confusion), ranks)

    @staticmethod
    def shapes(classes: int) -> Shapes:
        return {"images": (1,), "confusion": (classes, 2, 2), "ranks": (classes, 2, ranking.BINS)}

    @property
    def size(self) -> int:
        return int(self.images[0])

    @property
    def is_possible(self) -> bool:
        totals = self.confusion.sum(axis=2)
        return (
            np.array_equal(np.sum(self.ranks, axis=2), totals) and totals.sum(1).max() <= self.size
        )


class FindingScores:
    def __init__(self, classes: list[str], counts: FindingCounts, positive: int = 1) -> None:
        self.classes, self.counts = classes, counts

    def figures(self) -> dict[str, Any]:
        """The means are over the findings that are both present and absent in these images."""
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
        scored = [own for own in by_class.values() if own["auroc"]["value"] is not None]
        names = ("auroc", "average_precision", "sensitivity", "specificity")
        means = {name: _mean([own[name] for own in scored]) for name in names}
        return {"count": self.counts.size, **means, "classes": by_class}


def _mean(figures: list[dict[str, Any]]) -> dict[str, Any]:
    """Its interval is the mean of the findings' bounds, which is on the wide side."""
    if not figures:
        return figure(None, None)
    low, high = np.mean([own["interval"] for own in figures], axis=0).tolist()
    return figure(float(np.mean([own["value"] for own in figures])), (low, high))


class Multilabel(Classification):
    validated_by: ClassVar = "auroc"
    tested_by = ("auroc", "average_precision")
    counts_type = FindingCounts
    scores_type = FindingScores

    def count_shape(self, classes: int) -> tuple[int, ...]:
        return (2, classes)

    def count(self, targets: np.ndarray, classes: int) -> np.ndarray:
        """The images without each finding, and those with it."""
        return np.stack([(targets == value).sum(axis=0) for value in (0, 1)])

    def head_weights(self, counts: np.ndarray) -> np.ndarray:
        """Each finding's prevalence."""
        return (counts[1] + 0.5) / (counts.sum(axis=0) + 1)

    def head_sums(self, features: np.ndarray, targets: np.ndarray, weights: np.ndarray) -> Arrays:
        """An unknown target is taken as the prevalence, so that all findings share one ZᵀZ."""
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
        """Twice the pairs of a present and an absent finding that are in order, and all pairs."""
        found = np.zeros((2, targets.shape[1]), np.int64)
        for place, (truth, scores) in enumerate(zip(targets.T, probabilities.T, strict=True)):
            ranks = ranking.exact(scores[truth >= 0], truth[truth >= 0] == 1)
            pairs = 2 * ranks.sum(axis=1).prod()
            found[:, place] = round((ranking.auroc(ranks) or 0) * pairs), pairs
        return found

    def named(self, scores: Mapping[str, float]) -> dict[str, float]:
        return {self.validated_by: scores["balanced_accuracy"]} if scores else {}

    def calibration_shapes(self, classes: int) -> Shapes:
        return {"images": (1,), "ranks": (classes, 2, ranking.BINS)}

    def calibration_sums(self, probabilities: np.ndarray, targets: np.ndarray) -> Arrays:
        counts = FindingCounts.of(targets, probabilities, np.zeros_like(targets), summable=True)
        return {"images": counts.images, "ranks": np.array(counts.ranks)}
