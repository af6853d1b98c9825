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
    known = truth != IGNORED
    pairs = truth[known].astype(np.int64) * classes + predicted[known]
    return np.bincount(pairs, minlength=classes * classes).reshape(classes, classes)


def mask_at(probabilities: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """One image's likeliest classes at another width and height, one class in memory at a time."""
    best, mask = np.full(size[::-1], -1, np.float32), np.zeros(size[::-1], np.uint8)
    for index, own in enumerate(probabilities):
        scores = np.asarray(Image.fromarray(own).resize(size, Image.Resampling.BILINEAR))
        mask[scores > best] = index
        np.maximum(best, scores, out=best)
    return mask


@dataclass(frozen=True)
class PixelCounts(Summable):
    confusion: np.ndarray  # pixels by true class (rows) and predicted class
    dice: np.ndarray  # the images, and the sums of their second class's Dice and of its square

    @classmethod
    def of(cls, truth: np.ndarray, predicted: np.ndarray, classes: int) -> "PixelCounts":
        """Of one image. Where neither mask has any foreground, they agree fully."""
        confusion = confusion_of(truth, predicted, classes)
        both = confusion[1].sum() + confusion[:, 1].sum()
        dice = 2 * confusion[1, 1] / both if both else 1.0
        return cls(confusion, np.array([1, dice, dice * dice]))

    @staticmethod
    def shapes(classes: int) -> Shapes:
        return {"confusion": (classes, classes), "dice": (3,)}

    @property
    def size(self) -> int:
        return int(self.dice[0])

    @property
    def is_possible(self) -> bool:
        return bool(self.dice.max() <= self.dice[0])


class PixelScores:
    def __init__(self, classes: list[str], counts: PixelCounts, positive: int = 1) -> None:
        self.classes, self.counts = classes, counts

    def figures(self) -> dict[str, Any]:
        """The means are over the classes that are in the true masks or the predicted ones."""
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
        miou, dice = (float(own[both > 0].mean()) if both.any() else None for own in (ious, dices))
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
    """Features are images × rows × columns × width, and probabilities images × classes × y × x."""

    validated_by: ClassVar = "miou"
    tested_by = ("dice", "miou")
    chunk: ClassVar = 32
    setup_images = 100
    counts_type = PixelCounts
    scores_type = PixelScores

    def count(self, targets: np.ndarray, classes: int) -> np.ndarray:
        """In images' worth of pixels."""
        return np.bincount(targets.ravel(), minlength=classes)[:classes] / targets[0].size

    def head_weights(self, counts: np.ndarray) -> np.ndarray:
        """Halfway to balanced: full balance would spread a small class over its surroundings."""
        return np.sqrt(ridge.class_weights(counts))

    def head_sums(self, features: np.ndarray, targets: np.ndarray, weights: np.ndarray) -> Arrays:
        """A patch's target is each class's share of its pixels."""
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
        """Each class's intersection and union."""
        confusion = confusion_of(targets, probabilities.argmax(axis=1), probabilities.shape[1])
        right = confusion.diagonal()
        return np.stack([right, confusion.sum(axis=0) + confusion.sum(axis=1) - right])

    def named(self, scores: Mapping[str, float]) -> dict[str, float]:
        return {self.validated_by: scores["balanced_accuracy"]} if scores else {}
