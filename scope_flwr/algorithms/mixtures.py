"""DualAdapt's densities: Gaussian mixtures over features reduced by PCA."""

import warnings

import numpy as np
from scipy.linalg import solve_triangular
from scipy.special import logsumexp
from sklearn.decomposition import PCA
from sklearn.exceptions import ConvergenceWarning
from sklearn.mixture import GaussianMixture

from scope_flwr.algorithms import Arrays
from scope_flwr.algorithms.layout import Shapes

VARIANCE_FLOOR = 1e-4
IMAGES_A_COMPONENT = 10
CELLS = 32  # of each image, where there is a feature for each


def some_rows(features: np.ndarray) -> np.ndarray:
    """The rows that a mixture is fitted to: each image's, or some cells of each image's map."""
    if features.ndim == 2:
        return features
    cells = features.reshape(len(features), -1, features.shape[-1])
    drawn = np.random.default_rng(0).integers(cells.shape[1], size=(len(cells), CELLS, 1))
    return np.take_along_axis(cells, drawn, axis=1).reshape(-1, cells.shape[2])


def fit_reduction(features: np.ndarray, size: int) -> Arrays:
    """Fit a PCA to images × width features. Return its "centre" and at most `size` "axes"."""
    pca = PCA(min(size, *features.shape), svd_solver="full").fit(features)
    return {"centre": pca.mean_.astype(np.float32), "axes": pca.components_.astype(np.float32)}


def reduced(features: np.ndarray, reduction: Arrays) -> np.ndarray:
    """Project features of any leading shape onto the PCA's axes, giving rows × axes."""
    rows = features.reshape(-1, features.shape[-1]).astype(np.float64)
    return (rows - reduction["centre"]) @ reduction["axes"].T


def mixture_shapes(images: int, components: int, size: int, covariance: str) -> Shapes:
    """Return the shapes of a mixture over `size` dimensions. Few images get few components."""
    count = min(components, max(1, images // IMAGES_A_COMPONENT))
    spread = {"var": (count, size)} if covariance == "diag" else {"covariance": (count, size, size)}
    return {"weights": (count,), "means": (count, size), **spread}


def fit_mixture(points: np.ndarray, components: int, covariance: str, seed: int) -> Arrays:
    """Fit a Gaussian mixture to rows × size points. `covariance` is "diag" or "full"."""
    shapes = mixture_shapes(len(points), components, points.shape[1], covariance)
    # Relative too, or float32 would round a large, flat covariance to one that is not definite.
    floor = VARIANCE_FLOOR * max(1.0, float(points.var(axis=0).max()) * (covariance == "full"))
    mixture = GaussianMixture(
        shapes["weights"][0], covariance_type=covariance, reg_covar=floor, random_state=seed % 2**32
    )
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        mixture.fit(points if len(points) > 1 else points.repeat(2, axis=0))
    fitted = (mixture.weights_, mixture.means_, mixture.covariances_)
    return {name: array.astype(np.float32) for name, array in zip(shapes, fitted, strict=True)}


def is_density(mixture: Arrays) -> bool:
    """Whether the weights are shares that add up to 1, and every spread is positive."""
    spread = mixture["var"] if "var" in mixture else np.linalg.eigvalsh(mixture["covariance"])
    weights = mixture["weights"]
    return bool((spread > 0).all() and (weights >= 0).all() and abs(weights.sum() - 1) < 1e-3)


def log_density(points: np.ndarray, mixture: Arrays) -> np.ndarray:
    """Return the mixture's log density at each of the rows × size points."""
    parts = []
    for index, mean in enumerate(mixture["means"]):
        cov = np.diag(mixture["var"][index]) if "var" in mixture else mixture["covariance"][index]
        root = np.linalg.cholesky(cov.astype(np.float64))
        distances = (solve_triangular(root, (points - mean).T, lower=True) ** 2).sum(axis=0)
        parts.append(
            -(distances + len(mean) * np.log(2 * np.pi)) / 2 - np.log(root.diagonal()).sum()
        )
    return logsumexp(parts, axis=0, b=mixture["weights"][:, None].astype(np.float64))


def batch_weights(log_densities: np.ndarray) -> np.ndarray:
    """Rescale to [0, 1] over the batch: raw densities span many orders of magnitude."""
    low, high = log_densities.min(), log_densities.max()
    scaled = (log_densities - low) / (high - low) if high > low else np.ones(len(log_densities))
    return scaled.astype(np.float32)
