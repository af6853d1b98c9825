"""ELMA, from SCOPE: match each client's experts to an anchor's, then average."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import scipy

from scope_flwr.algorithms import Arrays
from scope_flwr.algorithms.averaging import weighted_mean
from scope_flwr.algorithms.rows import unit_rows


@dataclass(frozen=True)
class ExpertAxes:
    """The arrays of one mixture-of-experts layer that have an expert axis.

    `axes` maps each of them, `signatures` included, to that axis.
    """

    name: str
    signatures: str
    axes: Mapping[str, int]


# For each layer, order[e] is the expert that takes place e.
Orders = dict[str, np.ndarray]


@dataclass(frozen=True)
class Merged:
    """The mean of the matched models, each of those models, and the orders that matched them."""

    model: Arrays
    aligned: list[Arrays]
    orders: list[Orders]


def draw_anchor(accuracies: Sequence[float], temperature: float, rng: np.random.Generator) -> int:
    """Draw a client with probabilities softmax(accuracy / temperature)."""
    scores = np.asarray(accuracies, dtype=np.float64) / temperature
    odds = np.exp(scores - scores.max())
    return int(rng.choice(len(odds), p=odds / odds.sum()))


def match(anchor: Arrays, model: Arrays, layers: Sequence[ExpertAxes]) -> Orders:
    """Find each layer's π that maximises Σ_e cos(anchor's signature e, model's signature π(e))."""
    orders = {}
    for layer in layers:
        cosines = _unit_signatures(anchor, layer) @ _unit_signatures(model, layer).T
        orders[layer.name] = scipy.optimize.linear_sum_assignment(cosines, maximize=True)[1]
    return orders


def permute(model: Arrays, layers: Sequence[ExpertAxes], orders: Orders) -> Arrays:
    """Renumber the experts. Signatures and experts move alike, so the output is unchanged."""
    moved = {
        name: np.take(model[name], orders[layer.name], axis=axis)
        for layer in layers
        for name, axis in layer.axes.items()
    }
    return model | moved


def merge(
    models: Sequence[Arrays],
    weights: Sequence[float],
    layers: Sequence[ExpertAxes],
    anchor: int,
    previous: Arrays | None = None,
) -> Merged:
    """Align the models to `models[anchor]` and average them.

    The result is renumbered to match `previous`, so an expert keeps its number across rounds.
    """
    orders = [match(models[anchor], model, layers) for model in models]
    aligned = [permute(model, layers, order) for model, order in zip(models, orders, strict=True)]
    mean = weighted_mean(aligned, weights)
    if previous is None:
        return Merged(mean, aligned, orders)
    back = match(previous, mean, layers)
    return Merged(
        permute(mean, layers, back),
        [permute(model, layers, back) for model in aligned],
        [{name: order[name][back[name]] for name in order} for order in orders],
    )


def _unit_signatures(model: Arrays, layer: ExpertAxes) -> np.ndarray:
    signatures = np.moveaxis(model[layer.signatures], layer.axes[layer.signatures], 0)
    return unit_rows(signatures.reshape(len(signatures), -1).astype(np.float64))
