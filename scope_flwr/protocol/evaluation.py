"""The exchanges of `deploy evaluate`, and its counts as arrays that add up across sites."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from scope_flwr import wire
from scope_flwr.algorithms import Arrays
from scope_flwr.algorithms.layout import Shapes
from scope_flwr.protocol.message import Message, Need, section, value
from scope_flwr.wire import Step

GREETING, SCORING, CENSUS = (Step(wire.EVALUATE, 0, part) for part in range(3))
LEVELS = ("by_image", "by_group", "unadapted")
# The numbers of the section "images". The first three count images, and the others sites.
TOTALS = (
    *("left_out", "flagged", "flagged_and_right"),
    *("can_flag", "has_groups", "adapted", "on_new", "on_unused", "on_validation"),
)
# Pixels would overflow a secure sum, so counts go in these units. It is a power of two, and exact.
UNIT = 2.0**10
KEEPS_ITS_SCORES = "It has its own scores in its state folder."


class EvaluationRequest(Message):
    """Asks a site to score a model. Its other sections are the model's, without the library."""

    fingerprint: str = value()
    took_part: bool = value(default=False)
    sensitivity: float | None = value()
    positive: int = value(default=1)
    pooled_classes: list[int] | None = value()  # of which the census found enough images
    # With site centring: the run's class "means", and the "shift" that the model's head removes.
    as_validated: Arrays = section()


class SiteCounts(Message):
    """A site's counts. Without groups or adaptation, it repeats `by_image` in their place."""

    by_image: Arrays = section(Need.SUM)
    by_group: Arrays = section(Need.SUM)
    unadapted: Arrays = section(Need.SUM)
    images: Arrays = section(Need.SUM)  # "totals", in the order of TOTALS
    census: Arrays = section(Need.SUM)  # This alone is sent in the step CENSUS.


def count_shapes(counts_type: Any, classes: int) -> dict[str, Shapes]:
    """Return the shapes of the sections of `SiteCounts`, for a task's type of counts."""
    levels = {level: counts_type.shapes(classes) for level in LEVELS}
    return levels | {"images": {"totals": (len(TOTALS),)}}


def in_units(sections: Mapping[str, Arrays], unit: float) -> dict[str, Arrays]:
    """Return every array divided by `unit`."""
    return {
        name: {key: np.asarray(array, np.float64) / unit for key, array in arrays.items()}
        for name, arrays in sections.items()
    }
