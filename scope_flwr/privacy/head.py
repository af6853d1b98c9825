"""A site's one private release for the closed-form head.

Features share most of their length, which would use up the bound. So the site first takes their
mean, with noise, and then the sums of what is left, with noise. Each of the two moves by at most 1
for one image or group. Their precisions add up, so together they are one Gaussian mechanism.
"""

import math
from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np

from scope_flwr.algorithms import Arrays
from scope_flwr.algorithms.layout import Shapes
from scope_flwr.privacy.randomness import gaussian

MEAN_SHARE = 0.15  # of the precision
# Each sum's share of one image's squared length. They add up to 1, which is the bound.
SHARES = {"second": 0.3, "sums": 0.65, "counts": 0.05}
RADIUS = 0.85  # of the usual distance from the mean: cutting a little short costs less than noise


class Chunk(NamedTuple):
    features: np.ndarray
    labels: np.ndarray
    weights: np.ndarray  # a group's add up to 1


class Frame(NamedTuple):
    centre: np.ndarray
    radius: float


def shapes(classes: int, width: int) -> Shapes:
    """`noise` is the variance in each value of the other three. All four add up across sites."""
    sums: Shapes = {"second": (width * (width + 1) // 2,), "sums": (classes, width)}
    return sums | {"counts": (classes,), "noise": (3,)}


def release(
    chunks: Callable[[], Iterable[Chunk]], units: int, classes: int, noise: float
) -> Arrays:
    """Of the features' directions u: Σ u uᵀ as `packed`, and each class's Σ u and count."""
    of_mean, of_sums = (noise / math.sqrt(share) for share in (MEAN_SHARE, 1 - MEAN_SHARE))
    total = np.sum([direction_sum(chunk) for chunk in chunks()], axis=0)
    frame = _frame(with_noise(total, of_mean) / units, len(total) * (of_mean / units) ** 2)
    sums: Arrays = {}
    for chunk in chunks():
        sums = {k: sums.get(k, 0) + v for k, v in bounded_sums(chunk, classes, frame).items()}
    return _restored({k: with_noise(v, of_sums) for k, v in sums.items()}, frame, of_sums)


def direction_sum(chunk: Chunk) -> np.ndarray:
    return chunk.weights @ _directions(chunk.features)


def bounded_sums(chunk: Chunk, classes: int, frame: Frame) -> Arrays:
    """For e no longer than 1 and a one-hot label y, none of e eᵀ, y eᵀ and y is longer than 1."""
    rest = _directions(chunk.features) - frame.centre
    rest /= np.maximum(np.linalg.norm(rest, axis=1, keepdims=True), frame.radius)
    hot = np.zeros((len(rest), classes))
    hot[np.arange(len(rest)), chunk.labels] = chunk.weights
    second = packed((rest.T * chunk.weights) @ rest)
    sums = {"second": second, "sums": hot.T @ rest, "counts": hot.sum(axis=0)}
    return {name: math.sqrt(share) * sums[name] for name, share in SHARES.items()}


def with_noise(values: np.ndarray, noise: float) -> np.ndarray:
    return (values + noise * gaussian(values.shape)).astype(np.float32).astype(np.float64)


def packed(symmetric: np.ndarray) -> np.ndarray:
    """Its upper triangle, as a vector of the matrix's own length."""
    rows, columns = np.triu_indices(len(symmetric))
    return symmetric[rows, columns] * np.where(rows == columns, 1, math.sqrt(2))


def unpacked(vector: np.ndarray, width: int) -> np.ndarray:
    half, (rows, columns) = np.zeros((width, width)), np.triu_indices(width)
    half[rows, columns] = vector / np.where(rows == columns, 2, math.sqrt(2))
    return half + half.T


def _directions(features: np.ndarray) -> np.ndarray:
    finite = np.where(np.isfinite(features).all(axis=1, keepdims=True), features, 0).astype(float)
    return finite / np.maximum(np.linalg.norm(finite, axis=1, keepdims=True), 1e-12)


def _frame(mean: np.ndarray, error: float) -> Frame:
    """`error` is the squared length of the noise in `mean`. With much, this is the unit ball."""
    true = float(np.clip(mean @ mean - error, 0, 0.98))
    trust = true / (true + error)
    return Frame(trust * mean, RADIUS * math.sqrt(1 - trust * true))


def _restored(noisy: Arrays, frame: Frame, noise: float) -> Arrays:
    """Undo the frame, which differs between the sites. This reads only what has its noise."""
    scales = {"second": frame.radius**2, "sums": frame.radius, "counts": 1}
    scales = {name: scales[name] / math.sqrt(share) for name, share in SHARES.items()}
    second, sums, counts = (scales[name] * noisy[name] for name in SHARES)
    mixed = np.outer(frame.centre, sums.sum(axis=0) + counts.sum() * frame.centre / 2)
    restored = {
        "second": second + packed(mixed + mixed.T),
        "sums": sums + np.outer(counts, frame.centre),
        "counts": counts,
        "noise": np.square([noise * scale for scale in scales.values()]),
    }
    return {name: array.astype(np.float32) for name, array in restored.items()}
