"""A site's one private release for the closed-form head.

Features share most of their length, which would use up the bound. So the site first takes their
mean, with noise, and then the sums of what is left, with noise. Each gets noise in proportion to
how far a replaced image can move it. Their precisions add up, so together they are one Gaussian
mechanism. A group's part is the mean of its images' parts, so a replaced group moves neither more.
"""

import math
from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np

from scope_flwr.algorithms import Arrays
from scope_flwr.algorithms.layout import Shapes
from scope_flwr.algorithms.rows import unit_rows
from scope_flwr.privacy.randomness import gaussian

MEAN_SHARE = 0.15  # of the precision
# Each sum's share of one image's squared length. They add up to 1, and see `bounded_sums`.
SHARES = {"second": 0.25, "sums": 0.5, "counts": 0.25}
# How far replacing one image or group can move `direction_sum` and `bounded_sums`.
MEAN_SENSITIVITY, SUMS_SENSITIVITY = 2.0, math.sqrt(2)
RADIUS = 0.85  # of the usual distance from the mean: cutting a little short costs less than noise


class Chunk(NamedTuple):
    """A batch of images, as the sums need them.

    Attributes:
        features: Images × width.
        labels: Each image's class.
        weights: Each image's weight. Those of one group add up to 1.
    """

    features: np.ndarray
    labels: np.ndarray
    weights: np.ndarray


class Frame(NamedTuple):
    """The ball to which the features' directions are cut, with a centre of the features' width."""

    centre: np.ndarray
    radius: float


def shapes(classes: int, width: int) -> Shapes:
    """Return the shapes of a `release`. All four arrays add up across sites.

    "noise" holds the variance in each value of the other three.
    """
    sums: Shapes = {"second": (width * (width + 1) // 2,), "sums": (classes, width)}
    return sums | {"counts": (classes,), "noise": (3,)}


def release(
    chunks: Callable[[], Iterable[Chunk]], units: int, classes: int, noise: float
) -> Arrays:
    """Return noisy sums of the features' directions u: Σ u uᵀ, and each class's Σ u and count.

    Args:
        chunks: Gives all the site's training images. It is called twice.
        units: The number of its images or groups.
        classes: The number of classes.
        noise: That of an `accounting.Release`.

    Returns:
        Arrays with the `shapes` above, in which Σ u uᵀ is `packed`.
    """
    of_mean = noise * MEAN_SENSITIVITY / 2 / math.sqrt(MEAN_SHARE)
    of_sums = _noise_of_sums(noise)
    total = np.sum([direction_sum(chunk) for chunk in chunks()], axis=0)
    frame = _frame(with_noise(total, of_mean) / units, len(total) * (of_mean / units) ** 2)
    sums: Arrays = {}
    for chunk in chunks():
        sums = {k: sums.get(k, 0) + v for k, v in bounded_sums(chunk, classes, frame).items()}
    return _restored({k: with_noise(v, of_sums) for k, v in sums.items()}, frame, of_sums)


def is_possible(total: Arrays, units: int, noise: float) -> bool:
    """Whether `total` can be a `release` of at most `units` images or groups, or a sum of several.

    For a sum, `noise` is the root of the sites' squared noises. This reads only what has its
    noise, so it costs no budget. An honest release fails with a chance far below one in a billion.
    """
    of_sums, counts = _noise_of_sums(noise), total["counts"].astype(float)
    of_count = of_sums / math.sqrt(SHARES["counts"])
    size = sum(array.size for array in total.values())
    length = math.hypot(*(np.linalg.norm(total[name].astype(float)) for name in SHARES))
    # The noisy centre can be twice as long as a direction, which stretches parts and noise.
    return bool(
        length <= 5 * units + 16 * of_sums * (math.sqrt(size) + 8)
        and abs(counts.sum()) <= 1.001 * units + 12 * of_count * math.sqrt(len(counts))
        and total["noise"].max() <= (2 * of_count) ** 2
    )


def direction_sum(chunk: Chunk) -> np.ndarray:
    """Return the weighted sum of the features, each scaled to the length 1."""
    return chunk.weights @ _directions(chunk.features)


def bounded_sums(chunk: Chunk, classes: int, frame: Frame) -> Arrays:
    """The sums of each image's part (e eᵀ / 2, y eᵀ / √2, y / 2), where y is its one-hot label.

    e is its distance from the centre, in radii and cut to 1, so no part is longer than 1. With
    p = e · e', two parts have the inner product (1 + p)² / 4 in one class, and p² / 4 in two.
    Neither is negative, so two parts are at most √2 apart, where two gradients can be 2.
    """
    rest = _directions(chunk.features) - frame.centre
    rest /= np.maximum(np.linalg.norm(rest, axis=1, keepdims=True), frame.radius)
    hot = np.zeros((len(rest), classes))
    hot[np.arange(len(rest)), chunk.labels] = chunk.weights
    second = packed((rest.T * chunk.weights) @ rest)
    sums = {"second": second, "sums": hot.T @ rest, "counts": hot.sum(axis=0)}
    return {name: math.sqrt(share) * sums[name] for name, share in SHARES.items()}


def with_noise(values: np.ndarray, noise: float) -> np.ndarray:
    """Add Gaussian noise of this standard deviation, and round to float32's precision."""
    return (values + noise * gaussian(values.shape)).astype(np.float32).astype(np.float64)


def packed(symmetric: np.ndarray) -> np.ndarray:
    """Return a symmetric matrix's upper triangle, as a vector with the matrix's Frobenius norm."""
    rows, columns = np.triu_indices(len(symmetric))
    return symmetric[rows, columns] * np.where(rows == columns, 1, math.sqrt(2))


def unpacked(vector: np.ndarray, width: int) -> np.ndarray:
    """Return the symmetric matrix, width × width, that `packed` turned into `vector`."""
    half, (rows, columns) = np.zeros((width, width)), np.triu_indices(width)
    half[rows, columns] = vector / np.where(rows == columns, 2, math.sqrt(2))
    return half + half.T


def _noise_of_sums(noise: float) -> float:
    return noise * SUMS_SENSITIVITY / 2 / math.sqrt(1 - MEAN_SHARE)


def _directions(features: np.ndarray) -> np.ndarray:
    finite = np.where(np.isfinite(features).all(axis=1, keepdims=True), features, 0).astype(float)
    return unit_rows(finite)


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
