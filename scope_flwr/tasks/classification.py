"""The task of giving each image one class. The other tasks replace what differs from it."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import numpy as np

from scope_flwr.algorithms import Arrays, ridge
from scope_flwr.algorithms.layout import Shapes
from scope_flwr.metrics import calibration
from scope_flwr.metrics.predictions import Counts, Scores
from scope_flwr.metrics.scores import tally


class Classification:
    """How a task's head is solved in closed form, and how its answers are scored.

    In all methods, `targets` are the images' labels [images], findings [images, classes] or masks
    [images, height, width]. Whatever a site computes here can be added up across sites.

    Attributes:
        validated_by: the score that chooses the round.
        tested_by: the scores that a result reports. A study ranks by the first.
        chunk: how many images' features are held in memory at once.
        setup_images: the most images that a site reads for the closed-form head, if not all.
        counts_type: what a site counts on its test images.
        scores_type: what turns the sum of those counts into figures.
    """

    validated_by: ClassVar = "accuracy"
    tested_by: ClassVar[tuple[str, ...]] = ("accuracy", "balanced_accuracy")
    chunk: ClassVar = 4096
    setup_images: ClassVar[int | None] = None
    counts_type: ClassVar[Any] = Counts
    scores_type: ClassVar[Any] = Scores

    # The closed-form head.

    def count_shape(self, classes: int) -> tuple[int, ...]:
        """Return the shape of what `count` gives."""
        return (classes,)

    def count(self, targets: np.ndarray, classes: int) -> np.ndarray:
        """Count one site's images of each class."""
        return np.bincount(targets, minlength=classes)

    def head_weights(self, counts: np.ndarray) -> np.ndarray:
        """Turn the sum of all sites' counts into one number for each class, for `head_sums`."""
        return ridge.class_weights(counts)

    def head_sums(self, features: np.ndarray, targets: np.ndarray, weights: np.ndarray) -> Arrays:
        """Return one site's sums for the ridge regression, from `features` [images, width]."""
        return ridge.statistics(features, targets, weights)

    def solve(
        self, parts: Sequence[Arrays], counts: np.ndarray, penalty: float | None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Solve for the head's weight [classes, width] and bias [classes].

        `parts` are the sites' `head_sums`, and `counts` is the sum of their counts.
        """
        return ridge.solve(parts, penalty)

    # Validation.

    def tally(self, targets: np.ndarray, probabilities: np.ndarray) -> np.ndarray:
        """Return whole numbers [2, classes].

        The first row over the second is each class's score.
        """
        return tally(targets, probabilities.argmax(axis=1), probabilities.shape[1])

    def named(self, scores: Mapping[str, float]) -> dict[str, float]:
        """Give the scores of a tally the names that they have in this task."""
        return dict(scores)

    def calibration_shapes(self, classes: int) -> Shapes:
        """Return the shapes of what `calibration_sums` gives."""
        return calibration.shapes(classes)

    def calibration_sums(self, probabilities: np.ndarray, targets: np.ndarray) -> Arrays:
        """Return one site's sums, from which the server calibrates the model's confidence."""
        return calibration.sums(probabilities, targets)
