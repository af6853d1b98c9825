"""The closed-form head from the sites' noisy sums. It only reads them, and so costs no budget."""

import numpy as np

from scope_flwr.algorithms import Arrays, ridge
from scope_flwr.privacy.head import unpacked

NOISE_PENALTY = 100  # times the variance of the noise in a class mean
_LEAST_SIGNAL = 0.1  # of the margin that the noisy means seem to have
_USUAL_TILT = 0.03  # of the mean direction towards one class's name


def class_counts(total: Arrays) -> np.ndarray:
    """Return each class's noisy count, but at least the noise, below which it means nothing."""
    return np.maximum(total["counts"], np.sqrt(total["noise"][2]))


def solve(
    total: Arrays, text: np.ndarray | None, penalty: float | None
) -> tuple[np.ndarray, np.ndarray]:
    """Solve a ridge regression in which every class weighs alike, for features of length √width.

    Args:
        total: The sum of the sites' `head.release`.
        text: A head from the class names, classes × width, to shrink towards.
        penalty: The ridge penalty, or None for the usual one.

    Returns:
        The head's weight, classes × width, and its bias.
    """
    counts, (classes, width) = class_counts(total), total["sums"].shape
    means = total["sums"] / counts[:, None]
    errors = total["noise"][1] / counts**2  # the variance in each value of a class's mean
    between = (means.T * counts) @ means - counts @ errors * np.eye(width)
    scatter, middle = unpacked(total["second"], width) - between, means.mean(axis=0)
    within = _denoised(scatter, total["noise"][0], means, counts, errors)
    # A count's noise stretches its class's mean along the direction that all features share.
    along = middle / np.linalg.norm(middle)
    spread = (means - middle) - np.outer((means - middle) @ along, along)
    cross, covariance = spread.T / classes, within + spread.T @ spread / classes

    added = (penalty or ridge.usual_penalty(counts.sum(), classes)) / width
    inverse = np.linalg.inv(within + (added + NOISE_PENALTY * errors.mean()) * np.eye(width))
    # Ridge regression by Woodbury's identity, which keeps the means' noise out of `inverse`.
    mixing = np.linalg.inv(classes * np.eye(classes) + spread @ inverse @ spread.T)
    prior, prior_bias = np.zeros_like(cross), np.zeros(classes)
    if text is not None:
        prior, prior_bias = _fitted_text(text, cross, covariance, middle, errors.mean() / classes)
    left = inverse @ (cross - covariance @ prior)
    rest = left - inverse @ spread.T @ mixing @ (spread @ left)
    weight, bias = prior + rest, prior_bias - middle @ rest
    # A small class's noise is in both `middle` and its own weights, and would count against it.
    of_noise = np.trace(inverse) * mixing @ (np.eye(classes) - spread @ prior) / classes
    true_share = max(1 - width * errors.mean() / classes / (middle @ middle), 0)
    bias += true_share * (errors - errors.mean()) @ of_noise

    # The large penalty leaves small logits. Scale them by the margin that is not the noise's own.
    seeming, centring = np.sum(weight * cross), np.eye(classes) - 1 / classes
    margin = max(
        seeming - np.trace(centring * errors @ centring @ of_noise), _LEAST_SIGNAL * seeming
    )
    # Along these few directions the noisy scatter is itself a fair measure.
    variance = max(
        np.sum(weight * (matrix @ weight)) for matrix in (within, scatter / counts.sum())
    )
    as_ridge = ridge.LOGIT_SCALE * margin / (variance + margin**2 * classes / (classes - 1))
    scale = min(as_ridge, classes * margin / variance)  # the second suits Gaussian classes
    weight = np.ascontiguousarray(scale * weight.T / np.sqrt(width), np.float32)
    return weight, (scale * bias).astype(np.float32)


def _denoised(
    scatter: np.ndarray, variance: float, means: np.ndarray, counts: np.ndarray, errors: np.ndarray
) -> np.ndarray:
    """The covariance, with only the directions that stand out of the noise, and the rest even."""
    (values, axes), width = np.linalg.eigh(scatter), len(scatter)
    edge = np.sqrt(2 * width * variance)  # the largest eigenvalue of noise alone
    values = np.sqrt(np.maximum(values.clip(min=0) ** 2 - edge**2, 0))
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
