"""Which of a scan's pictures the model sees."""

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from PIL import Image

from scope_flwr.data.images.raw import Raw, Unreadable

MAX_VOXELS = 2_000_000_000  # of a volume
MAX_FRAME_PIXELS = 40_000_000  # of one slice or frame. 8K video has 33 million.
MAX_FRAMES = 500_000  # of a clip or a stack. A video has this many in four and a half hours.


class View(NamedTuple):
    """One picture of a scan, before the rule for brightness.

    Attributes:
        name: what a prediction calls it, such as "axial 23 of 45". It holds nothing of a header.
        extent: its width and height in any one unit, if it must keep its proportions.
    """

    name: str
    image: Image.Image | Raw
    extent: tuple[float, float] | None = None


def evenly(length: int, count: int) -> list[int]:
    """Return `count` places that cut `length` things into equal parts, so never just the ends.

    If there are fewer things than places, every thing is taken, and some are repeated.
    """
    return [(number + 1) * length // (count + 1) for number in range(count)]


def of_frames(
    length: int,
    count: int,
    read: Callable[[list[int]], Iterable[Image.Image | Raw]],
    name: Callable[[int], str] | None = None,
) -> Iterator[View]:
    """Yield `count` views of a clip or a stack of `length` pictures.

    Args:
        read: yields the pictures at some places, which rise and are all different.
        name: names the picture at a place. Without it, the frames are counted from 1.
    """
    check_size(length)
    places = evenly(length, count)
    distinct = sorted(set(places))
    for place, image in zip(distinct, read(distinct), strict=True):
        view = View(name(place) if name else f"frame {place + 1} of {length}", image)
        yield from [view] * places.count(place)


def check_size(frames: int, pixels: int = 1, is_volume: bool = False) -> None:
    """Refuse a scan that is empty or past a limit, from what its header says."""
    if frames < 1 or pixels < 1:
        raise Unreadable("it holds no picture")
    if pixels > MAX_FRAME_PIXELS:
        raise Unreadable(f"each frame has more pixels than the limit of {MAX_FRAME_PIXELS:,}")
    if frames > MAX_FRAMES:
        raise Unreadable(f"it has more frames than the limit of {MAX_FRAMES:,}. Cut it into clips")
    if is_volume and frames * pixels > MAX_VOXELS:
        raise Unreadable(f"it has more voxels than the limit of {MAX_VOXELS:,}")
