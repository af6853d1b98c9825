"""Cut views from a volume, in one orientation whatever the file's, reading a slice at a time."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from scope_flwr.config.groups.reading import AUTO
from scope_flwr.data.images.intensity import Intensity
from scope_flwr.data.images.raw import HOUNSFIELD, Range, Raw, Unreadable
from scope_flwr.data.scans.choice import View, check_size, evenly

# Axis 0 runs from the head to the feet, axis 1 from the front to the back, and axis 2 from the
# patient's right to the left. A cut across each then looks as radiologists expect.
PLANES = ("axial", "coronal", "sagittal")
FEWEST_SLICES = 16  # A thinner stack is not worth cutting across.
_FROM_LPS = np.array([[0, 0, -1], [0, 1, 0], [1, 0, 0]])
_WHITE_AT = 0.995  # of the values above the background, in a scan that has no units


@dataclass(frozen=True)
class Volume:
    """A volume as its file stores it: slices of rows and columns.

    Attributes:
        shape: the numbers of slices, rows and columns.
        steps: 3 × 3. Each column is one step along an axis of `shape`, in DICOM's patient
            coordinates, which grow towards the left, the back and the head.
        read: yields the slices at some places, which rise.
        is_oriented: whether the file says how the patient lay. If not, planes get no names.
        has_units: whether a value means the same in every scan, which is not so for MR.
    """

    shape: tuple[int, int, int]
    steps: np.ndarray
    read: Callable[[Sequence[int]], Iterable[Raw]]
    is_oriented: bool = True
    has_units: bool = True


def steps_of(spacing: Sequence[float] = (1, 1, 1)) -> np.ndarray:
    """Return the `steps` that leave the axes as they are stored."""
    return _FROM_LPS.T @ np.diag(spacing)


def volume_views(volume: Volume, rule: Intensity) -> list[View]:
    """Return `rule.views` views, shared evenly among the planes, with one range of brightness."""
    slices, rows, columns = volume.shape
    check_size(slices, rows * columns, is_volume=True)
    stored_axis, is_flipped = _orientation(volume.steps)
    lengths = [volume.shape[axis] for axis in stored_axis]
    extents = (np.linalg.norm(volume.steps, axis=0) * volume.shape)[stored_axis]
    planes = _planes(rule, lengths, stored_axis.index(0))
    cuts = [
        (plane, place)
        for number, plane in enumerate(planes)
        for place in evenly(lengths[plane], len(range(number, rule.views, len(planes))))
    ]
    as_stored = [(stored_axis[p], lengths[p] - 1 - n if is_flipped[p] else n) for p, n in cuts]
    values, like = _cut(volume, as_stored)
    views = []
    for (plane, place), cut in zip(cuts, values, strict=True):
        down, across = (axis for axis in range(3) if axis != plane)
        cut = cut.swapaxes(0, 1) if stored_axis[down] > stored_axis[across] else cut
        cut = cut[:: -1 if is_flipped[down] else 1, :: -1 if is_flipped[across] else 1]
        word = PLANES[plane] if volume.is_oriented else f"axis {plane + 1}, slice"
        image = replace(like, values=cut, shown=None, alpha=None)
        extent = (float(extents[across]), float(extents[down]))
        views.append(View(f"{word} {place + 1} of {lengths[plane]}", image, extent))
    return in_one_range(views, volume.has_units, rule)


def _orientation(steps: np.ndarray) -> tuple[list[int], list[bool]]:
    """For each of our axes, give the stored axis nearest to it, and whether that runs backwards."""
    from nibabel.orientations import io_orientation

    affine = np.eye(4)
    affine[:3, :3] = _FROM_LPS @ steps
    if not np.isfinite(affine).all() or np.isnan(nearest := io_orientation(affine)).any():
        raise Unreadable("its header gives no usable spacing or orientation")
    stored_axis = np.argsort(nearest[:, 0]).tolist()
    return stored_axis, [bool(nearest[axis, 1] < 0) for axis in stored_axis]


def _planes(rule: Intensity, lengths: list[int], stored_plane: int) -> list[int]:
    if rule.view_planes != AUTO:
        return sorted({PLANES.index(name) for name in rule.view_planes.split("+")})
    if min(lengths) >= FEWEST_SLICES:
        return [0, 1, 2]
    return [stored_plane if lengths[stored_plane] == min(lengths) else int(np.argmin(lengths))]


def _cut(volume: Volume, cuts: list[tuple[int, int]]) -> tuple[list[np.ndarray], Raw]:
    """Return the values at each stored axis and place, and the middle slice, for its meaning."""
    is_across = any(axis for axis, _ in cuts)
    wanted = range(volume.shape[0]) if is_across else sorted({place for _, place in cuts})
    lines: list[list[np.ndarray]] = [[] for _ in cuts]
    for number, raw in zip(wanted, volume.read(wanted), strict=True):
        if raw.values.shape[:2] != volume.shape[1:]:
            raise Unreadable("its slices differ in size")
        if number <= wanted[len(wanted) // 2]:
            middle = raw
        for kept, (axis, place) in zip(lines, cuts, strict=True):
            if axis:
                kept.append(raw.values.take(place, axis - 1))
            elif place == number:
                kept.append(raw.values)
    joined = [np.stack(kept) if cut[0] else kept[0] for kept, cut in zip(lines, cuts, strict=True)]
    return joined, middle


def in_one_range(views: list[View], has_units: bool, rule: Intensity) -> list[View]:
    """Give every view the range of the whole scan, so that none is judged by its own values."""
    raws = [view.image for view in views if isinstance(view.image, Raw)]
    if raws[0].is_plain or raws[0].kind == HOUNSFIELD:
        return views
    channels = raws[0].values.shape[2:]
    together = np.concatenate([raw.values.reshape(-1, 1, *channels) for raw in raws])
    if not has_units or rule.per_image:
        limits: Range | None = _own_range(together)
    elif len(views) == 1:
        return views
    else:
        limits = rule.range_for(replace(raws[0], values=together))
    return [
        view._replace(image=replace(raw, file_range=limits, shown=None, is_bytes=True))
        for view, raw in zip(views, raws, strict=True)
    ]


def _own_range(values: np.ndarray) -> Range:
    """From the lowest value to nearly the highest of those above it, however much air there is."""
    values = values[np.isfinite(values)]
    if not len(values) or values.min() == values.max():
        return 0, 1
    low = float(values.min())
    return low, float(np.quantile(values[values > low], _WHITE_AT, method="nearest"))
