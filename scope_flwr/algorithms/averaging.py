"""FedAvg (McMahan et al., 2017)."""

from collections.abc import Sequence

import numpy as np

from scope_flwr.algorithms import Arrays


def weighted_mean(models: Sequence[Arrays], weights: Sequence[float]) -> Arrays:
    """Return Σ_k a_k model_k with a_k = weights_k / Σ weights, summed in the order given.

    Integer arrays, such as step counters, are copied from the first model.
    """
    shares = np.asarray(weights, dtype=np.float64) / np.sum(weights)
    mean = {}
    for name, first in models[0].items():
        if not np.issubdtype(first.dtype, np.floating):
            mean[name] = first.copy()
            continue
        total = np.zeros(first.shape, dtype=np.float64)
        for model, share in zip(models, shares, strict=True):
            total += share * model[name].astype(np.float64)
        mean[name] = total.astype(first.dtype)
    return mean


def summed(parts: Sequence[Arrays]) -> Arrays:
    """Each array's sum over the parts, in float64."""
    return {k: sum((one[k] for one in parts), np.zeros(parts[0][k].shape)) for k in parts[0]}
