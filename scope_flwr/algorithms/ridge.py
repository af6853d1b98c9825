"""A linear head in closed form, from sums that add up across clients."""

from collections.abc import Sequence

import numpy as np

from scope_flwr.algorithms import Arrays
from scope_flwr.algorithms.averaging import summed

PRIOR_IMAGES = 20  # the prior weighs as much as this many images of each class
PENALTIES = (0.1, 2.0)  # the least and the most, as multiples of the mean diagonal of ZᵀWZ
LOGIT_SCALE = 8.0  # regression outputs lie near 0 and 1, too close together to serve as logits


def class_weights(counts: np.ndarray) -> np.ndarray:
    """Weights that give every class of the pooled data the same total."""
    present = counts > 0
    return np.where(present, counts.sum() / present.sum() / np.maximum(counts, 1), 0.0)


def statistics(features: np.ndarray, labels: np.ndarray, weights: np.ndarray) -> Arrays:
    """The `sums` for one class an image, with a weight for each class."""
    return sums(features, np.eye(len(weights))[labels], weights[labels])


def sums(features: np.ndarray, targets: np.ndarray, weights: np.ndarray) -> Arrays:
    """Return ZᵀWZ and ZᵀWY, where Z is the features with a column of ones appended."""
    z = np.hstack([features, np.ones((len(features), 1))]).astype(np.float64)
    weighted = z * weights[:, None]
    return {"gram": weighted.T @ z, "cross": weighted.T @ targets}


def usual_penalty(images: float, classes: int) -> float:
    """Return the default penalty, which falls as each class gets more images."""
    return float(np.clip(PRIOR_IMAGES * classes / images, *PENALTIES))


def solve(parts: Sequence[Arrays], penalty: float | None = None) -> tuple[np.ndarray, np.ndarray]:
    """Return the weight (classes × width) and the bias that the pooled data would give."""
    total = summed(parts)
    gram, cross = total["gram"], total["cross"]
    # The weighted counts add up to the number of images.
    added = (penalty or usual_penalty(gram[-1, -1], cross.shape[1])) * np.trace(gram) / len(gram)
    solution = LOGIT_SCALE * np.linalg.solve(gram + added * np.eye(len(gram)), cross)
    return np.ascontiguousarray(solution[:-1].T, np.float32), solution[-1].astype(np.float32)
