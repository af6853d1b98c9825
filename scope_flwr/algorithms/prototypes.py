"""FedPall's prototypes and mixed features (Zhang et al., 2025)."""

from collections.abc import Sequence

import numpy as np


def class_means(features: np.ndarray, labels: np.ndarray, classes: int) -> np.ndarray:
    """Return each class's mean feature, classes × width, with zeros for one that is absent."""
    members = np.eye(classes)[labels]
    return (members.T @ features / np.maximum(members.sum(axis=0), 1)[:, None]).astype(np.float32)


def global_prototypes(means: Sequence[np.ndarray], counts: Sequence[np.ndarray]) -> np.ndarray:
    """P_c = Σ_k n_kc unit(p_kc) / Σ_k n_kc. A class that no site holds gets zeros."""
    local, weights = (
        np.stack(means, dtype=np.float64),
        np.stack(counts, dtype=np.float64)[..., None],
    )
    units = local / np.maximum(np.linalg.norm(local, axis=2, keepdims=True), 1e-12)
    return ((weights * units).sum(axis=0) / np.maximum(weights.sum(axis=0), 1)).astype(np.float32)


def mixed_features(
    features: np.ndarray, prototypes: np.ndarray, shares: np.ndarray, mask: np.ndarray
) -> np.ndarray:
    """r = m ⊙ (λ z + (1 − λ) P_y), given each image's own prototype P_y."""
    return (mask * (shares * features + (1 - shares) * prototypes)).astype(np.float32)


def draw_mixing(
    shape: tuple[int, ...], least_share: float, keep: float, per: str, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Draw the shares λ and the mask m for images × width features.

    With `per` = "site", all images get the same, which tells the amplifier whose feature it sees.
    """
    images, width = shape
    if per == "site":
        return rng.uniform(least_share, 1, (1, 1)), rng.permutation(width) < int(keep * width)
    return rng.uniform(least_share, 1, (images, 1)), rng.random(shape) < keep
