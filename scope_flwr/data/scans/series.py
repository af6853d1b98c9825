"""Sort the DICOM files of a data set into series. A series' id never reaches a name."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from scope_flwr.data.catalog import Entry
from scope_flwr.data.images import dicom
from scope_flwr.data.images.raw import Unreadable
from scope_flwr.data.names import sort_key
from scope_flwr.data.scans.dicom_scans import Opener, frame_count
from scope_flwr.data.scans.geometry import (
    Plane,
    are_parallel,
    count_places,
    fan_axis,
    is_localiser,
    plane_of,
)

_FEW = 8  # Fewer slices than this, beside others of another direction, only plan the scan.
_PHASES = ("EchoNumbers", "TemporalPositionIdentifier", "AcquisitionNumber")


class Slice(NamedTuple):
    """What the header of a DICOM file says of its part in a scan."""

    entry: Entry
    study: str
    series: str
    number: int
    frames: int
    size: tuple[object, object]
    plane: Plane | None
    phases: tuple[str, ...]
    is_localiser: bool


@dataclass
class Sorted:
    """DICOM files by what they are.

    Attributes:
        series: the files of each scan that has several.
        alone: files that are each a sample, such as a radiograph or a file of many frames.
        localisers: files that only served to plan a scan.
        extras: single pictures in a study that has a series, such as a report of the dose.
    """

    series: list[list[Slice]] = field(default_factory=list)
    alone: list[Entry] = field(default_factory=list)
    localisers: list[Entry] = field(default_factory=list)
    extras: list[Entry] = field(default_factory=list)


def slice_of(entry: Entry, opener: Opener) -> Slice | None:
    """Read a file's header, or return None if it is damaged, which decoding reports later."""
    try:
        with dicom.quietly():
            header = dicom.whole_header(opener(entry.path))
            frames = header.get("PerFrameFunctionalGroupsSequence") or [None]
            return Slice(
                entry,
                str(header.get("StudyInstanceUID", "")),
                str(header.get("SeriesInstanceUID", "")),
                int(header.get("InstanceNumber") or 0),
                frame_count(header),
                (header.Rows, header.Columns),
                plane_of(header, frames[0]),
                tuple(str(header.get(key)) for key in _PHASES),
                is_localiser(header),
            )
    except (Unreadable, OSError):
        return None


def sort_into_series(entries: Sequence[Entry], opener: Opener = str) -> Sorted:
    """Sort DICOM files by their headers. A series keeps to one folder, or to one stated scan."""
    result, by_folder = Sorted(), defaultdict(list)
    for entry in entries:
        one = slice_of(entry, opener)
        if one and one.is_localiser:
            result.localisers.append(entry)
        elif one and one.frames == 1:
            by_folder[entry.domain, entry.scan or Path(entry.path).parent].append(one)
        else:
            result.alone.append(entry)
    singles: list[Slice] = []
    for slices in (part for folder in by_folder.values() for part in _by_id(folder)):
        slices.sort(key=lambda one: (one.number, sort_key(one.entry.path)))
        stacks = _by_direction([one for one in slices if one.plane])
        for stack in stacks:
            if len(stacks) > 1 and len(stack) < _FEW:
                result.localisers += [one.entry for one in stack]
            elif len(stack) > 1:
                result.series += _by_phase(stack)
            else:
                singles += stack
        unplaced = [one for one in slices if not one.plane]
        if len(unplaced) > 1 and unplaced[0].entry.scan and not stacks:
            result.series.append(unplaced)
        else:
            singles += unplaced
    studies = {(series[0].entry.domain, series[0].study) for series in result.series}
    for one in singles:
        is_extra = one.study and (one.entry.domain, one.study) in studies
        (result.extras if is_extra else result.alone).append(one.entry)
    return result


def planes_of(slices: Sequence[Slice]) -> list[Plane]:
    """Return the planes of those slices that have one."""
    return [one.plane for one in slices if one.plane]


def _by_id(slices: list[Slice]) -> list[list[Slice]]:
    """Part a folder's slices by their series' ids, unless those mean nothing in a stated scan."""
    is_stated, parts = bool(slices[0].entry.scan), defaultdict(list)
    # Some anonymisers give each file an id of its own.
    if is_stated and len({one.series for one in slices}) == len(slices) >= _FEW:
        return [slices]
    for one in slices:
        parts[one.series if one.plane or not is_stated else ""].append(one)
    return list(parts.values())


def _by_direction(slices: list[Slice]) -> list[list[Slice]]:
    stacks: list[list[Slice]] = []
    for one in slices:
        for stack in stacks:
            first, plane = planes_of([stack[0], one])
            if stack[0].size == one.size and first.is_like(plane):
                stack.append(one)
                break
        else:
            stacks.append([one])
    # Along a spine, a few slices are tilted to each disc. Such groups are no localisers.
    is_in_groups = 1 < min(map(len, stacks), default=0) < _FEW
    is_of_one_size = len({one.size for one in slices}) == 1
    if is_in_groups and is_of_one_size and fan_axis(planes_of(slices)) is not None:
        return [slices]
    return stacks


def _by_phase(stack: list[Slice]) -> list[list[Slice]]:
    """Keep apart the echoes or phases of a series that passes each place several times."""
    planes = planes_of(stack)
    if count_places(planes) in (1, len(stack)) or not are_parallel(planes):
        return [stack]
    for key in range(len(_PHASES)):
        parts = defaultdict(list)
        for one in stack:
            parts[one.phases[key]].append(one)
        if all(1 < len(part) == count_places(planes_of(part)) for part in parts.values()):
            return list(parts.values())
    return [stack]
