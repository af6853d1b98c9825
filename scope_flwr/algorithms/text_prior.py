"""Shrink the closed-form head towards the head that the class names give, not towards zero."""

from collections.abc import Sequence

import numpy as np

from scope_flwr.algorithms import Arrays, ridge


def solve(
    parts: Sequence[Arrays], text: np.ndarray, penalty: float | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Solve as `ridge.solve` does, for what the head `text` (classes × width) leaves over."""
    prior = fitted(parts, text)
    rest = [part | {"cross": part["cross"] - part["gram"] @ prior} for part in parts]
    weight, bias = ridge.solve(rest, penalty)
    logits = (ridge.LOGIT_SCALE * prior).astype(np.float32)
    return np.ascontiguousarray(weight + logits[:-1].T), bias + logits[-1]


def fitted(parts: Sequence[Arrays], text: np.ndarray) -> np.ndarray:
    """The text head with one scale and a bias for each class, by least squares on the sums.

    Names that say nothing of the images, or the wrong thing, get a scale near or at zero.
    The result is (width + 1) × classes, with the biases last.
    """
    gram, cross = (
        np.stack([part[name] for part in parts], dtype=np.float64).sum(axis=0)
        for name in ("gram", "cross")
    )
    total = gram[-1, -1]
    mean, shares = gram[-1, :-1] / total, cross[-1] / total
    directions = (text - text.mean(axis=0)).T.astype(np.float64)  # only differences choose a class
    covariance = np.sum(directions * (cross[:-1] / total - np.outer(mean, shares)))
    variance = np.sum(directions * ((gram[:-1, :-1] / total - np.outer(mean, mean)) @ directions))
    weight = directions * (max(covariance / variance, 0) if variance > 0 else 0)
    return np.vstack([weight, shares - mean @ weight])
