"""A site's one private release for the closed-form head: bounded sums, with noise."""

import numpy as np

from scope_flwr.algorithms import Arrays
from scope_flwr.algorithms.layout import Shapes
from scope_flwr.privacy.randomness import gaussian

# Each sum's share of one image's squared length. They add up to 1, which is the bound.
SHARES = {"second": 0.3, "sums": 0.65, "counts": 0.05}


def shapes(classes: int, width: int) -> Shapes:
    return {"second": (width * (width + 1) // 2,), "sums": (classes, width), "counts": (classes,)}


def bounded_sums(
    features: np.ndarray, labels: np.ndarray, weights: np.ndarray, classes: int
) -> Arrays:
    """Together they move by at most Σ weights when some images are added or removed.

    For a direction u and a one-hot label y, each of u uᵀ, y uᵀ and y has the length 1.
    """
    features = np.where(np.isfinite(features).all(axis=1, keepdims=True), features, 0).astype(float)
    unit = features / np.maximum(np.linalg.norm(features, axis=1, keepdims=True), 1e-12)
    hot = np.zeros((len(labels), classes))
    hot[np.arange(len(labels)), labels] = weights
    second, (rows, columns) = (unit.T * weights) @ unit, np.triu_indices(unit.shape[1])
    sums = {
        "second": second[rows, columns] * np.where(rows == columns, 1, np.sqrt(2)),
        "sums": hot.T @ unit,
        "counts": hot.sum(axis=0),
    }
    return {name: np.sqrt(share) * sums[name] for name, share in SHARES.items()}


def with_noise(sums: Arrays, noise: float) -> Arrays:
    return {k: (v + noise * gaussian(v.shape)).astype(np.float32) for k, v in sums.items()}
