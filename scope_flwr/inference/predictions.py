"""What a user gets for one image, in each of the three tasks."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Prediction:
    """One class for an image.

    Attributes:
        path: The image's file, or None if it was given in memory.
        label: The class that the model names.
        confidence: That class's probability.
        probabilities: Each class's.
        unfamiliar: Whether the image is unlike those that the model knows, if it can tell.
        adapted: Whether the model adapted to the other images of the call.
        adaptation: A sentence that says why, or why not.
        unsure: Whether to pass the answer to a person, if the model has been given an accuracy.
        views: For a scan, the names of the views that weighed most, the weightiest first.
    """

    path: str | None
    label: str
    confidence: float
    probabilities: dict[str, float]
    unfamiliar: bool | None = None
    adapted: bool = False
    adaptation: str = ""
    unsure: bool | None = None
    views: list[str] | None = None


@dataclass(frozen=True)
class Findings:
    """An image's findings: `labels` are those that reach their thresholds. See `Prediction`."""

    path: str | None
    labels: list[str]
    probabilities: dict[str, float]
    unfamiliar: bool | None
    adapted: bool = False
    adaptation: str = ""
    unsure: bool | None = None
    views: list[str] | None = None


@dataclass(frozen=True, eq=False)
class Outline:
    """An image's `mask` of class numbers, at the image's own size. See `Prediction`."""

    path: str | None
    mask: np.ndarray
    unfamiliar: bool | None
    adapted: bool = False
    adaptation: str = ""


def confidences(probabilities: np.ndarray, named: np.ndarray) -> np.ndarray:
    """For each image, the probability that the model gives its own answer.

    Args:
        probabilities: Images × classes.
        named: Each image's class, or images × findings of whether each is named. With findings,
            the least certain one counts.
    """
    if named.ndim == 1:
        return probabilities[np.arange(len(named)), named]
    return np.where(named, probabilities, 1 - probabilities).min(axis=1)
