"""DICOM series and multi-frame files. No value from a header gets into a message or a name."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing
from functools import partial
from typing import IO, Any

from scope_flwr.data.images import dicom
from scope_flwr.data.images.dicom_values import raw_of_dicom
from scope_flwr.data.images.intensity import Intensity
from scope_flwr.data.images.raw import WHOLE_SLIDE, Raw, Unreadable
from scope_flwr.data.scans.choice import View, check_size, of_frames
from scope_flwr.data.scans.geometry import (
    Plane,
    are_parallel,
    count_places,
    fanned_order,
    plane_of,
    stacked,
)
from scope_flwr.data.scans.volume import Volume, in_one_range, volume_views

_WHOLE_SLIDE_CLASS = "1.2.840.10008.5.1.4.1.1.77.1.6"

Read = Callable[[Sequence[int]], Iterator[Raw]]
Opener = Callable[[str], str | IO[bytes]]  # Given a name, it gives a path or an open file.


def frame_count(header: Any) -> int:
    """Return the number of frames that a header states."""
    return int(header.get("NumberOfFrames") or 1)


def series_views(paths: Sequence[str], rule: Intensity, opener: Opener = str) -> Iterator[View]:
    """Yield the views of a series, which has a file for each slice."""
    meaning = partial(raw_of_dicom, channels=rule.channels)

    def read(places: Sequence[int]) -> Iterator[Raw]:
        return (dicom.read_dicom(opener(paths[place]), meaning) for place in places)

    with dicom.quietly():
        planes = [plane_of(header := dicom.whole_header(opener(path))) for path in paths]
        yield from _views(header, planes, read, rule)


def multiframe_views(file: IO[bytes], header: Any, rule: Intensity) -> Iterator[View]:
    """Yield the views of a file of several frames: a volume if they have places, else a clip."""

    def read(places: Sequence[int]) -> Iterator[Raw]:
        decoded = held.enter_context(closing(dicom.frames(file, header, places)))
        for place, stored in zip(places, decoded, strict=True):
            if frames:  # Each frame of an enhanced file may have its own scale and window.
                header.PerFrameFunctionalGroupsSequence = [frames[place]]
            yield raw_of_dicom(stored, header, rule.channels)

    with dicom.quietly(), ExitStack() as held:
        if header.get("SOPClassUID") == _WHOLE_SLIDE_CLASS:
            raise Unreadable(WHOLE_SLIDE)
        dicom.check_is_image(header)
        check_size(count := frame_count(header), header.Rows * header.Columns)
        frames = list(header.get("PerFrameFunctionalGroupsSequence") or [])
        frames = frames if len(frames) == count else []
        planes = [plane_of(header, frame) for frame in frames] or [None] * count
        yield from _views(header, planes, read, rule)


def _views(
    header: Any, planes: Sequence[Plane | None], read: Read, rule: Intensity
) -> Iterator[View]:
    def reordered(order: Sequence[int]) -> Read:
        return lambda places: read([order[place] for place in places])

    placed = [plane for plane in planes if plane]
    is_mr, is_placed = header.get("Modality") == "MR", len(placed) == len(planes)
    if is_placed and are_parallel(placed):
        if count_places(placed) > 1:
            stack = stacked(placed)
            shape = (len(stack.order), header.Rows, header.Columns)
            volume = Volume(shape, stack.steps, reordered(stack.order), has_units=not is_mr)
            return iter(volume_views(volume, rule))
    elif is_placed and (order := fanned_order(placed, header.Rows, header.Columns)):
        return _as_frames(len(planes), reordered(order), is_mr, rule)
    return _as_frames(len(planes), read, is_mr, rule)


def _as_frames(length: int, read: Read, is_mr: bool, rule: Intensity) -> Iterator[View]:
    views = of_frames(length, rule.views, read)
    return iter(in_one_range(list(views), False, rule)) if is_mr else views
