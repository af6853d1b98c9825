"""One class for each image. The other tasks replace what differs."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import numpy as np

from scope_flwr.algorithms import Arrays, ridge
from scope_flwr.algorithms.layout import Shapes
from scope_flwr.metrics import calibration
from scope_flwr.metrics.predictions import Counts, Scores
from scope_flwr.metrics.scores import tally


class Classification:
    """`targets` are the images' labels, findings or masks."""

    validated_by: ClassVar = "accuracy"
    tested_by: ClassVar[tuple[str, ...]] = ("accuracy", "balanced_accuracy")  # a study's first
    chunk: ClassVar = 4096  # images whose features are held at once
    setup_images: ClassVar[int | None] = None  # the most that the closed-form head reads at a site
    counts_type: ClassVar[Any] = Counts
    scores_type: ClassVar[Any] = Scores

    # The closed-form head.

    def count_shape(self, classes: int) -> tuple[int, ...]:
        return (classes,)

    def count(self, targets: np.ndarray, classes: int) -> np.ndarray:
        return np.bincount(targets, minlength=classes)

    def head_weights(self, counts: np.ndarray) -> np.ndarray:
        """One number a class that the sites need for `head_sums`, from all their counts."""
        return ridge.class_weights(counts)

    def head_sums(self, features: np.ndarray, targets: np.ndarray, weights: np.ndarray) -> Arrays:
        return ridge.statistics(features, targets, weights)

    def solve(
        self, parts: Sequence[Arrays], counts: np.ndarray, penalty: float | None
    ) -> tuple[np.ndarray, np.ndarray]:
        return ridge.solve(parts, penalty)

    # Validation.

    def tally(self, targets: np.ndarray, probabilities: np.ndarray) -> np.ndarray:
        """2 × classes whole numbers, whose ratio is each class's score."""
        return tally(targets, probabilities.argmax(axis=1), probabilities.shape[1])

    def named(self, scores: Mapping[str, float]) -> dict[str, float]:
        """A tally's `scores`, under the names that they have in this task."""
        return dict(scores)

    def calibration_shapes(self, classes: int) -> Shapes:
        return calibration.shapes(classes)

    def calibration_sums(self, probabilities: np.ndarray, targets: np.ndarray) -> Arrays:
        return calibration.sums(probabilities, targets)
