"""Teach a model's linear head with a few labels from one site."""

import numpy as np
import scipy


def taught_head(
    weight: np.ndarray,
    bias: np.ndarray,
    features: np.ndarray,
    rows: np.ndarray,
    targets: np.ndarray,
    classes: int,
    probabilities: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """Return the weight (classes × width) and the bias of the taught head."""
    added = ((0, classes - len(weight)),)
    weight, bias = np.pad(weight, (*added, (0, 0))), np.pad(bias, added)
    wanted, weights = np.pad(probabilities, ((0, 0), *added)), np.ones((len(features), 1))
    are_findings = targets.ndim == 2
    if are_findings:
        wanted[rows] = np.where(targets < 0, wanted[rows], targets)
    else:
        wanted[rows] = np.eye(classes)[targets]
    weights[rows] = max(len(features) / max(len(rows), 1), 1)
    mean = features.mean(axis=0)
    scale = np.sqrt(features.var(axis=0).sum()) + 1e-12
    inputs = np.c_[(features - mean) / scale, np.ones(len(features))]
    start = features @ weight.T + bias

    def loss(flat: np.ndarray) -> tuple[float, np.ndarray]:
        logits = start + inputs @ flat.reshape(-1, classes)
        total = (
            np.logaddexp(0, logits)
            if are_findings
            else scipy.special.logsumexp(logits, axis=1, keepdims=True)
        )
        value = (weights * total).sum() - (weights * wanted * logits).sum()
        slope = inputs.T @ (weights * (np.exp(logits - total) - wanted))
        return value + flat @ flat / 2, slope.ravel() + flat

    zeros = np.zeros(inputs.shape[1] * classes)
    change = scipy.optimize.minimize(loss, zeros, jac=True, method="L-BFGS-B").x
    change = change.reshape(-1, classes)
    turn = change[:-1].T / scale
    return (weight + turn).astype(np.float32), (bias + change[-1] - turn @ mean).astype(np.float32)
