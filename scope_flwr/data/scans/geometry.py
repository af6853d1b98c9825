"""Where DICOM slices lie, and the volume that they make."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from scope_flwr.data.images.raw import Unreadable
from scope_flwr.data.scans.choice import check_size

_SAME_PLACE = 0.01  # millimetres
_SAME_DIRECTION = 0.01  # in a direction's cosines
_FANNED = 0.7  # The cosine of 45 degrees. A localiser's planes lie at right angles.
_LOCALISER = re.compile(r"locali[sz]er|scout|topogram|surview|survey", re.IGNORECASE)
_OF_BONES = re.compile(r"(skeletal|bone|myeloma)[\W_]*survey", re.IGNORECASE)  # a real examination
_GROUPS = ("PlanePositionSequence", "PlaneOrientationSequence", "PixelMeasuresSequence")


class Plane(NamedTuple):
    """One slice's place in the patient, in millimetres.

    Attributes:
        corner: the centre of its first pixel.
        down: the step from one row to the next.
        across: the step from one column to the next.
    """

    corner: np.ndarray
    down: np.ndarray
    across: np.ndarray

    @property
    def normal(self) -> np.ndarray:
        """The unit vector that stands upright on the slice."""
        normal = np.cross(self.across, self.down)
        return normal / np.linalg.norm(normal)

    def is_like(self, other: "Plane") -> bool:
        """Say whether two slices are parallel, and have the same pixel spacing."""
        pairs = ((self.down, other.down), (self.across, other.across))
        return all(np.abs(a - b).max() <= _SAME_DIRECTION * np.abs(a).max() for a, b in pairs)


class Stack(NamedTuple):
    """Parallel slices at even steps.

    Attributes:
        order: for each step, the nearest slice. One stands in for a neighbour that is missing.
        steps: as in `Volume`.
        missing: the number of steps that have no slice of their own.
    """

    order: list[int]
    steps: np.ndarray
    missing: int


def plane_of(header: Any, frame: Any = None) -> Plane | None:
    """Return where an image lies, or one `frame` of an enhanced file, or None if it is not said."""
    groups = [frame, *(header.get("SharedFunctionalGroupsSequence") or [])]
    items = [item for group in groups if group for key in _GROUPS for item in group.get(key) or []]

    def numbers(key: str, default: Any = ()) -> np.ndarray:
        stated = (item.get(key) for item in (*items, header))
        return np.array(next(filter(None, stated), default), float)

    try:
        corner = numbers("ImagePositionPatient").reshape(3)
        across, down = numbers("ImageOrientationPatient").reshape(2, 3)
        row_step, column_step = numbers("PixelSpacing", (1, 1))
    except (ValueError, TypeError):
        return None
    plane = Plane(corner, down * row_step, across * column_step)
    return plane if np.isfinite(plane).all() and np.cross(plane.down, plane.across).any() else None


def is_localiser(header: Any) -> bool:
    """Say whether a header calls its image a localiser, which only serves to plan a scan."""
    said = f"{header.get('ImageType')} {header.get('SeriesDescription')}"
    return bool(_LOCALISER.search(_OF_BONES.sub("", said)))


def are_parallel(planes: Sequence[Plane]) -> bool:
    """Say whether slices could make one volume."""
    return all(map(planes[0].is_like, planes))


def fan_axis(planes: Sequence[Plane]) -> np.ndarray | None:
    """Return the direction that slices roughly face, as along a spine, or None if there is none."""
    normals = np.array([plane.normal for plane in planes])
    axis = np.linalg.eigh(normals.T @ normals)[1][:, -1]
    # Two planes at a right angle are each 45 degrees from their mean, so one of them is the judge.
    central = normals[np.abs(normals @ axis).argmax()]
    return axis if np.abs(normals @ central).min() > _FANNED else None


def fanned_order(planes: Sequence[Plane], rows: int, columns: int) -> list[int] | None:
    """Order slices at several angles by their centres, from the head, the front or the right."""
    if (axis := fan_axis(planes)) is None:
        return None
    nearest = np.abs(axis).argmax()
    axis = axis * np.sign(axis[nearest]) * (-1 if nearest == 2 else 1)
    centres = [one.corner + (rows * one.down + columns * one.across) / 2 for one in planes]
    return np.argsort(np.array(centres) @ axis, kind="stable").tolist()


def count_places(planes: Sequence[Plane]) -> int:
    """Count the different places at which parallel slices lie."""
    return 1 + int((np.diff(np.sort(_heights(planes))) > _SAME_PLACE).sum())


def stacked(planes: Sequence[Plane]) -> Stack:
    """Order two or more parallel slices by their positions.

    Raises:
        Unreadable: if several lie at one place.
    """
    if (places := count_places(planes)) < len(planes):
        raise Unreadable(
            f"its {len(planes)} slices lie at only {places} places, as with several phases or "
            "echoes. Keep the slices of one of them"
        )
    heights = _heights(planes)
    order = np.argsort(heights)
    heights = heights[order]
    usual = np.quantile(np.diff(heights), 0.5, method="lower")
    check_size(count := round((heights[-1] - heights[0]) / usual) + 1)
    grid = np.linspace(heights[0], heights[-1], count)
    nearest = np.searchsorted((heights[1:] + heights[:-1]) / 2, grid)
    steps = np.column_stack([planes[0].normal * (grid[1] - grid[0]), *planes[0][1:]])
    return Stack(order[nearest].tolist(), steps, count - len(set(nearest.tolist())))


def _heights(planes: Sequence[Plane]) -> np.ndarray:
    return np.array([plane.corner for plane in planes]) @ planes[0].normal
