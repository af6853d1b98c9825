"""A class for each pixel. A target is a mask of class indices, with IGNORED where none counts."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from PIL import Image

from scope_flwr.algorithms import Arrays, ridge
from scope_flwr.algorithms.layout import Shapes
from scope_flwr.metrics.intervals import bounded_mean_interval
from scope_flwr.metrics.predictions import Summable, figure
from scope_flwr.tasks.classification import Classification

IGNORED = 255
PENALTY = 0.03  # of the closed-form head. An image has hundreds of patches, so it is small


def confusion_of(truth: np.ndarray, predicted: np.ndarray, classes: int) -> np.ndarray:
    """Count pixels by true class (rows) and predicted class, leaving out the ignored ones."""
    known = truth != IGNORED
    pairs = truth[known].astype(np.int64) * classes + predicted[known]
    return np.bincount(pairs, minlength=classes * classes).reshape(classes, classes)


def mask_at(probabilities: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """Return one image's likeliest classes as uint8 [height, width], at `size` = (width, height).

    `probabilities` is [classes, y, x]. Only one class is resized at a time, to save memory.
    """
    best, mask = np.full(size[::-1], -1, np.float32), np.zeros(size[::-1], np.uint8)
    for index, of_class in enumerate(probabilities):
        scores = np.asarray(Image.fromarray(of_class).resize(size, Image.Resampling.BILINEAR))
        mask[scores > best] = index
        np.maximum(best, scores, out=best)
    return mask


@dataclass(frozen=True)
class PixelCounts(Summable):
    """What is counted on test images to score masks. Several sites' counts can be added.

    Attributes:
        confusion: pixels by true class (rows) and predicted class.
        dice: the number of images, the sum of their Dice for class 1, and the sum of its squares.
    """

    confusion: np.ndarray
    dice: np.ndarray

    @classmethod
    def of(cls, truth: np.ndarray, predicted: np.ndarray, classes: int) -> "PixelCounts":
        """Count one image. If neither mask has any foreground, its Dice is 1."""
        confusion = confusion_of(truth, predicted, classes)
        both = confusion[1].sum() + confusion[:, 1].sum()
        dice = 2 * confusion[1, 1] / both if both else 1.0
        return cls(confusion, np.array([1, dice, dice * dice]))

    @staticmethod
    def shapes(classes: int) -> Shapes:
        """Return the shape of each field."""
        return {"confusion": (classes, classes), "dice": (3,)}

    @property
    def size(self) -> int:
        """The number of images."""
        return int(self.dice[0])

    @property
    def is_possible(self) -> bool:
        """Whether the sums of Dice are within what so many images can give."""
        return bool(self.dice.max() <= self.dice[0])


class PixelScores:
    """Turns `PixelCounts` into Dice and IoU."""

    def __init__(self, classes: list[str], counts: PixelCounts, positive: int = 1) -> None:
        self.classes, self.counts = classes, counts

    def figures(self) -> dict[str, Any]:
        """Return each class's scores, and their means over the classes in either set of masks."""
        confusion = self.counts.confusion
        right, both = confusion.diagonal(), confusion.sum(axis=0) + confusion.sum(axis=1)
        ious, dices = right / np.maximum(both - right, 1), 2 * right / np.maximum(both, 1)
        by_class = {
            name: {
                "count": int(confusion[index].sum()),
                "iou": figure(float(ious[index]) if both[index] else None, None),
                "dice": figure(float(dices[index]) if both[index] else None, None),
            }
            for index, name in enumerate(self.classes)
        }
        miou, dice = (
            float(scores[both > 0].mean()) if both.any() else None for scores in (ious, dices)
        )
        return {
            "count": self.counts.size,
            "dice": self._dice_by_image() if len(self.classes) == 2 else figure(dice, None),
            "miou": figure(miou, None),
            "classes": by_class,
            "confusion": confusion.astype(np.int64).tolist(),
        }

    def _dice_by_image(self) -> dict[str, Any]:
        images, total, squares = self.counts.dice.tolist()
        return figure(total / images, bounded_mean_interval(images, total, squares))


class Segmentation(Classification):
    """The task of giving each pixel a class.

    Features are [images, rows, columns, width], and probabilities [images, classes, y, x].
    """

    validated_by: ClassVar = "miou"
    tested_by = ("dice", "miou")
    chunk: ClassVar = 32
    setup_images = 100
    counts_type = PixelCounts
    scores_type = PixelScores

    def count(self, targets: np.ndarray, classes: int) -> np.ndarray:
        """Count each class's pixels, in units of one image's pixels."""
        return np.bincount(targets.ravel(), minlength=classes)[:classes] / targets[0].size

    def head_weights(self, counts: np.ndarray) -> np.ndarray:
        """Weight the classes halfway to balance.

        Full balance would smear a small class outwards.
        """
        return np.sqrt(ridge.class_weights(counts))

    def head_sums(self, features: np.ndarray, targets: np.ndarray, weights: np.ndarray) -> Arrays:
        """Sum over patches, with each class's share of a patch's pixels as that patch's target."""
        images, rows, columns, width = features.shape
        ys, xs = (
            np.arange(n) * cells // n
            for n, cells in zip(targets.shape[1:], (rows, columns), strict=True)
        )
        cell = (np.arange(images)[:, None, None] * rows + ys[:, None]) * columns + xs
        known, classes = targets != IGNORED, len(weights)
        places = cell[known] * classes + targets[known]
        pixels = np.bincount(places, minlength=images * rows * columns * classes).reshape(
            -1, classes
        )
        shares = pixels / np.maximum(pixels.sum(axis=1, keepdims=True), 1)
        return ridge.sums(features.reshape(-1, width), shares, pixels @ weights / targets[0].size)

    def solve(
        self, parts: Sequence[Arrays], counts: np.ndarray, penalty: float | None
    ) -> tuple[np.ndarray, np.ndarray]:
        return ridge.solve(parts, penalty or PENALTY)

    def tally(self, targets: np.ndarray, probabilities: np.ndarray) -> np.ndarray:
        """Count each class's intersection and union, in pixels, as [2, classes]."""
        confusion = confusion_of(targets, probabilities.argmax(axis=1), probabilities.shape[1])
        right = confusion.diagonal()
        return np.stack([right, confusion.sum(axis=0) + confusion.sum(axis=1) - right])

    def named(self, scores: Mapping[str, float]) -> dict[str, float]:
        return {self.validated_by: scores["balanced_accuracy"]} if scores else {}
