"""The server's half of DRIFT, from SCOPE. Moments are {"mean", "var"}, each blocks × width."""

from collections.abc import Sequence

import numpy as np

from scope_flwr.algorithms import Arrays
from scope_flwr.algorithms.averaging import weighted_mean


def targets(moments: Sequence[Arrays], counts: Sequence[float]) -> Arrays:
    """μ = Σ a_k μ_k and σ² = Σ a_k σ²_k: the spread within a client, not that of pooled data."""
    return weighted_mean(moments, counts)


def distance(moments: Sequence[Arrays], counts: Sequence[float]) -> float:
    """How far the clients are from their targets, in units that no backbone's scale changes.

    The mean over clients, blocks and features of (μ_k − μ)² + (σ_k − σ)², each block divided by
    its mean target variance.
    """
    target = targets(moments, counts)
    scale = np.maximum(target["var"].mean(axis=1, keepdims=True), 1e-12)
    gaps = [
        (site["mean"] - target["mean"]) ** 2 + (np.sqrt(site["var"]) - np.sqrt(target["var"])) ** 2
        for site in moments
    ]
    return float(np.average([(gap / scale).mean() for gap in gaps], weights=counts))
