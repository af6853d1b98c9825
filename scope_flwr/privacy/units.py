"""What differential privacy protects at a site: one image, or one group such as a patient.

`groups` is always as `Dataset.group_numbers` gives it: a number for each training image, which is
below 0 for an image without a group, or None if no image has one.
"""

from typing import Literal, NamedTuple

import numpy as np

from scope_flwr.config.groups.reading import AUTO
from scope_flwr.data.options import ReadingOptions

Kind = Literal["image", "group"]


class Unit(NamedTuple):
    """What one site's ε protects, and what defined its groups if it has any."""

    kind: Kind  # "group" only if every image has one
    groups_from: str | None  # what defined the groups, if there are any

    @classmethod
    def of(cls, groups: np.ndarray | None, form: ReadingOptions) -> "Unit":
        """The unit of a site whose images were read with `form`."""
        if groups is None:
            return cls("image", None)
        stated = {
            "group_column": form.group_column not in (AUTO, "none"),
            "layout": "group" in form.levels,
            "group_pattern": form.group_pattern,
        }
        rules = [f"{key}={getattr(form, key)}" for key, is_used in stated.items() if is_used]
        source = " and ".join(rules) or "the ids in its table or its DICOM files"
        return cls("image" if groups.min() < 0 else "group", source)


def members(groups: np.ndarray | None, images: int) -> list[np.ndarray]:
    """The indices of each group's images. An image without a group stands alone."""
    numbers = np.arange(images) if groups is None else groups
    order = np.argsort(numbers, kind="stable")
    return np.split(order, np.flatnonzero(np.diff(numbers[order])) + 1)
