"""The closed-form head from one private release: bounded sums with noise, and their repair."""

import numpy as np

from scope_flwr.algorithms import Arrays, ridge, text_prior
from scope_flwr.algorithms.layout import Shapes
from scope_flwr.privacy.randomness import gaussian

# Each sum's share of one image's squared length. They add up to 1, which is the bound.
SHARES = {"second": 0.4, "sums": 0.55, "counts": 0.05}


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


def class_counts(total: Arrays, noise: float) -> np.ndarray:
    """`noise` is the deviation in each value of `total`. A count below that means nothing."""
    return np.maximum(total["counts"], noise) / np.sqrt(SHARES["counts"])


def solve(
    total: Arrays, noise: float, text: np.ndarray | None, penalty: float | None
) -> tuple[np.ndarray, np.ndarray]:
    """As `ridge.solve` or `text_prior.solve`, for features of the length √width."""
    counts, (classes, width) = class_counts(total, noise), total["sums"].shape
    means = total["sums"] / np.sqrt(SHARES["sums"]) / counts[:, None]
    second, (rows, columns) = np.zeros((width, width)), np.triu_indices(width)
    second[rows, columns] = total["second"] / np.where(rows == columns, 2, np.sqrt(2))
    within = (second + second.T) / np.sqrt(SHARES["second"]) - (means.T * counts) @ means
    values, axes = np.linalg.eigh(within)
    within = (axes * values.clip(min=0)) @ axes.T
    z = np.hstack([means * np.sqrt(width), np.ones((classes, 1))])
    gram = counts.mean() * z.T @ z + np.pad(width * within, (0, 1))
    parts = [{"gram": gram, "cross": counts.mean() * z.T}]
    return ridge.solve(parts, penalty) if text is None else text_prior.solve(parts, text, penalty)
