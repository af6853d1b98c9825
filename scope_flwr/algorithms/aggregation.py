"""One round's aggregation in SCOPE, for the product and the plug-in alike."""

from collections.abc import Sequence
from dataclasses import dataclass

from scope_flwr.algorithms import Arrays, drift, elma
from scope_flwr.algorithms.averaging import weighted_mean
from scope_flwr.seeding import derive_rng


@dataclass(frozen=True)
class Upload:
    """What one site sends after a round of SCOPE."""

    model: Arrays
    count: int
    accuracy: float  # of the trained model, on the site's validation images
    moments: Arrays  # empty without DRIFT


@dataclass(frozen=True)
class Aggregate:
    """The mean of a round's uploads, and how ELMA matched them to get it."""

    model: Arrays
    aligned: list[Arrays]  # each site's model, with its experts numbered as in `model`
    anchor: int | None
    orders: list[elma.Orders]  # empty without ELMA
    targets: Arrays


def aggregate(
    uploads: Sequence[Upload],
    layers: Sequence[elma.ExpertAxes] | None,
    previous: Arrays | None,
    *,
    temperature: float,
    seed: int,
    round: int,
) -> Aggregate:
    """ELMA over `layers`, or without them a plain average, and DRIFT's next targets.

    `uploads` come sorted by site, so that the order of arrival changes no byte. Experts keep the
    numbers that they have in `previous`.
    """
    models, counts = [one.model for one in uploads], [one.count for one in uploads]
    targets = drift.targets([one.moments for one in uploads], counts)
    if layers is None:
        return Aggregate(weighted_mean(models, counts), models, None, [], targets)
    accuracies = [one.accuracy for one in uploads]
    anchor = elma.draw_anchor(accuracies, temperature, derive_rng(seed, "anchor", round))
    merged = elma.merge(models, counts, layers, anchor, previous)
    return Aggregate(merged.model, merged.aligned, anchor, merged.orders, targets)
