"""Generalization Adjustment (Zhang et al., 2023), in the form of its authors' code."""

import numpy as np


def adjusted(weights: np.ndarray, gaps: np.ndarray, step: float, centre: bool) -> np.ndarray:
    """Return b'_k ∝ clip(b_k + (step / K) G_k / max |G|, 0, 1), where G_k is site k's gap.

    A site with a NaN gap was not heard, and only its share changes.
    """
    heard = ~np.isnan(gaps)
    gaps = np.where(heard, gaps - (gaps[heard].mean() if centre and heard.any() else 0), 0)
    if not gaps.any():
        return weights
    moved = np.clip(weights + step / len(weights) * gaps / np.abs(gaps).max(), 0, 1)
    return moved / moved.sum() if moved.any() else weights
