"""The closed-form head from the sites' noisy sums. It only reads them, and so costs no budget."""

import numpy as np

from scope_flwr.algorithms import Arrays, ridge
from scope_flwr.privacy.head import SHARES

NOISE_PENALTY = 100  # times the variance of the noise in a class mean
_LEAST_SIGNAL = 0.1  # of the margin that the noisy means seem to have
_USUAL_TILT = 0.03  # of the mean direction towards one class's name


def class_counts(total: Arrays, noise: float) -> np.ndarray:
    """`noise` is the deviation in each value of `total`. A count below that means nothing."""
    return np.maximum(total["counts"], noise) / np.sqrt(SHARES["counts"])


def solve(
    total: Arrays, noise: float, text: np.ndarray | None, penalty: float | None
) -> tuple[np.ndarray, np.ndarray]:
    """Ridge regression with every class weighted alike, for features of the length √width.

    With a `text` head, classes × width, it shrinks towards that.
    """
    counts, (classes, width) = class_counts(total, noise), total["sums"].shape
    means = total["sums"] / np.sqrt(SHARES["sums"]) / counts[:, None]
    errors = noise**2 / SHARES["sums"] / counts**2  # the variance in each value of a class's mean
    scatter = _within_classes(total["second"], means, counts, errors)
    within, middle = _denoised(scatter, noise, means, counts, errors), means.mean(axis=0)
    # A count's noise stretches its class's mean along the direction that all features share.
    along = middle / np.linalg.norm(middle)
    spread = (means - middle) - np.outer((means - middle) @ along, along)
    cross, covariance = spread.T / classes, within + spread.T @ spread / classes

    added = (penalty or ridge.usual_penalty(counts.sum(), classes)) / width
    inverse = np.linalg.inv(covariance + (added + NOISE_PENALTY * errors.mean()) * np.eye(width))
    prior, prior_bias = np.zeros_like(cross), np.zeros(classes)
    if text is not None:
        prior, prior_bias = _fitted_text(text, cross, covariance, middle, errors.mean() / classes)
    rest = inverse @ (cross - covariance @ prior)
    weight, bias = prior + rest, prior_bias - middle @ rest

    # The large penalty leaves small logits. Scale them by the margin that is not noise's own.
    seeming = np.sum(weight * cross)
    of_noise = errors.mean() * np.trace(inverse) * (classes - 1) / classes**2
    margin = max(seeming - of_noise, _LEAST_SIGNAL * seeming)
    # Along these few directions the noisy scatter is itself a fair measure.
    variance = max(np.sum(weight * (own @ weight)) for own in (within, scatter / counts.sum()))
    as_ridge = ridge.LOGIT_SCALE * margin / (variance + margin**2 * classes / (classes - 1))
    scale = min(as_ridge, classes * margin / variance)  # the second suits Gaussian classes
    weight = np.ascontiguousarray(scale * weight.T / np.sqrt(width), np.float32)
    return weight, (scale * bias).astype(np.float32)


def _within_classes(
    packed: np.ndarray, means: np.ndarray, counts: np.ndarray, errors: np.ndarray
) -> np.ndarray:
    width = means.shape[1]
    second, (rows, columns) = np.zeros((width, width)), np.triu_indices(width)
    second[rows, columns] = packed / np.where(rows == columns, 2, np.sqrt(2))
    between = (means.T * counts) @ means - counts @ errors * np.eye(width)
    return (second + second.T) / np.sqrt(SHARES["second"]) - between


def _denoised(
    scatter: np.ndarray, noise: float, means: np.ndarray, counts: np.ndarray, errors: np.ndarray
) -> np.ndarray:
    """The covariance, with only the directions that stand out of the noise, and the rest even."""
    (values, axes), width = np.linalg.eigh(scatter), len(scatter)
    edge = noise * np.sqrt(2 * width / SHARES["second"])  # the largest eigenvalue of noise alone
    values = np.sqrt(np.maximum(values, edge) ** 2 - edge**2)
    between = counts @ np.maximum(np.square(means).sum(axis=1) - width * errors, 0)
    left = max(counts.sum() - between - values.sum(), 0.05 * counts.sum())
    return (axes * (values + left / width)) @ axes.T / counts.sum()


def _fitted_text(
    text: np.ndarray, cross: np.ndarray, covariance: np.ndarray, middle: np.ndarray, error: float
) -> tuple[np.ndarray, np.ndarray]:
    """As `text_prior.fitted`. `error` is the variance in each value of `middle`."""
    directions = (text - text.mean(axis=0)).T.astype(np.float64)
    variance = np.sum(directions * (covariance @ directions))
    if not variance > 0:
        return 0 * directions, np.zeros(len(text))
    # Names are taken to be no use only once the sums can show that.
    doubt = 2 * np.sqrt(error / len(text)) * np.linalg.norm(directions)
    weight = directions * max(np.sum(directions * cross), doubt) / variance
    return weight, -middle @ weight * _USUAL_TILT**2 / (_USUAL_TILT**2 + error)
