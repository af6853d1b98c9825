"""All that a reply may add to a secure sum, as one vector of integers. The rest is withheld."""

import math
from collections.abc import Mapping

import numpy as np

from scope_flwr import wire
from scope_flwr.algorithms import Arrays
from scope_flwr.algorithms.layout import Shapes
from scope_flwr.errors import SharedError
from scope_flwr.metrics.scores import scores
from scope_flwr.protocol.message import Message, Need
from scope_flwr.wire import Packet

# These say nothing of the images, and stay readable.
IN_CLEAR = ("site", "step", "fingerprint", "seconds", "epsilon", "delta", "unit")
SCORES = ("accuracy", "balanced_accuracy")

FRACTION_BITS = 26


def summands(reply: Packet, images: int) -> Arrays:
    """Return what a site with that many training images adds to a sum, by "section/name".

    The reply's type says which sections can be summed, and which of those are averaged.
    """
    parts = reply.parts() if isinstance(reply, Message) else {}
    summable = {name for name, part in parts.items() if part.is_section and part.need is Need.SUM}
    sections: dict[str, Arrays] = {}
    for section, arrays in reply.sections.items():
        if section not in summable:
            raise SharedError(f"Its upload '{section}' cannot be summed, so it is not sent.")
        weight = images if parts[section].averaged else 1
        sections[section] = {k: weight * v.astype(np.float64) for k, v in arrays.items()}
    if losses := reply.fields.get("losses"):
        sections["losses"] = {k: np.array([images * v]) for k, v in sorted(losses.items())}
    if tally := reply.fields.get("incoming"):
        # Not the tally: its images by class never change, and would show when a site drops out.
        scored, by_name = sum(tally[1]), scores(np.array(tally))
        sections["scores"] = {"sums": scored * np.array([1, *(by_name.get(k, 0) for k in SCORES)])}
    return wire.flatten(sections)


def pooled(sums: Arrays, images: int, kind: type[Message]) -> Packet:
    """Turn the sum of the sites' `summands` into the reply of one site with all their images."""
    sections, fields = wire.unflatten(sums), {}
    if losses := sections.pop("losses", None):
        fields["losses"] = {name: float(total[0] / images) for name, total in losses.items()}
    scored, *totals = sections.pop("scores", {"sums": np.zeros(1)})["sums"].tolist()
    if scored:
        # The right answers are a whole number, which settles a tie as it is settled in the clear.
        fields["scores"] = dict(
            zip(SCORES, (round(totals[0]) / scored, totals[1] / scored), strict=True)
        )
    for section in sections.keys() & {n for n, part in kind.parts().items() if part.averaged}:
        sections[section] = {
            k: (v / images).astype(np.float32) for k, v in sections[section].items()
        }
    return Packet(sections, fields)


def encode(arrays: Arrays, sites: int) -> np.ndarray:
    """Fixed-point numbers, small enough that the sum of `sites` of them cannot wrap around."""
    limit = 2.0 ** (62 - FRACTION_BITS) / sites
    for name, array in arrays.items():
        if not np.isfinite(array).all():
            raise SharedError(f"Its '{name}' holds NaN or infinity.")
        if np.abs(array).max(initial=0) > limit:
            raise SharedError(f"Its '{name}' is too large for a secure sum of {sites} sites.")
    flat = np.concatenate([array.ravel() for array in arrays.values()])
    return np.rint(np.ldexp(flat, FRACTION_BITS)).astype("<i8").view("<u8")


def decode(vector: np.ndarray, shapes: Shapes) -> Arrays:
    """Undo `encode`, for a vector or a sum of vectors whose parts have these shapes."""
    flat = np.ldexp(vector.view("<i8").astype(np.float64), -FRACTION_BITS)
    parts = np.split(flat, np.cumsum([math.prod(shape) for shape in shapes.values()])[:-1])
    return {name: part.reshape(shapes[name]) for name, part in zip(shapes, parts, strict=True)}


def in_clear(fields: Mapping[str, object]) -> dict[str, object]:
    """Return the fields of a reply that may leave beside its masked vector."""
    return {key: fields[key] for key in IN_CLEAR if key in fields}
