"""Scientific TIFFs, through tifffile: planar, of many bits, or with channels as pages."""

import logging
import math
from typing import IO, Any

import numpy as np
import tifffile
from tifffile import EXTRASAMPLE, PHOTOMETRIC

from scope_flwr.config.groups.reading import AUTO
from scope_flwr.data.images.channels import chosen, looks_like_alpha, raw_of
from scope_flwr.data.images.raw import (
    MAX_PIXELS,
    SEVERAL_FRAMES,
    Raw,
    Unreadable,
    check_pixel_count,
)

SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
MEASURED = (PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.MINISWHITE, PHOTOMETRIC.RGB)
_ALPHAS = (EXTRASAMPLE.ASSOCALPHA, EXTRASAMPLE.UNASSALPHA)
_ORIENTATION, _NO_DATA = 274, 42113  # tags
_FEW = 16  # a last axis that is no longer than this may hold channels

# It would log each oddity of a file that it goes on to read, or that we then name ourselves.
logging.getLogger("tifffile").disabled = True


def read_tiff(file: IO[bytes], channels: str) -> Raw | None:
    """Return the chosen channels upright, or None for an ordinary picture, which Pillow reads.

    Channels are numbered through all the pages. Thumbnails and a pyramid's levels are no pages.

    Raises:
        Unreadable: for a volume or a clip, and for pages that are not known to be channels.
    """
    with tifffile.TiffFile(file, _multifile=False) as tiff:
        if not is_whole(tiff):
            raise Unreadable("it is cut short, or some of its pages are in other files")
        parts = main_series(tiff)
        page, axes = parts[0].keyframe, [axes_of(part) for part in parts]
        sizes = [dict(zip(a, p.shape, strict=True)) for a, p in zip(axes, parts, strict=True)]
        counts = [
            math.prod(p.shape) // (s["Y"] * s["X"]) for p, s in zip(parts, sizes, strict=True)
        ]
        if any(size.get(axis, 1) > 1 for size in sizes for axis in "ZT"):
            raise Unreadable(SEVERAL_FRAMES)
        if sum(counts) == page.samplesperpixel and _is_ordinary(page):
            return None
        has_pages = len(parts) > 1 or any(n > 1 for a, n in sizes[0].items() if a not in "YXSC")
        if has_pages and channels == AUTO:
            raise Unreadable(
                "it has several pages, and does not say that they are channels. If they are, give "
                "channels=all. If they are slices, give views=18. To use the first page alone, "
                "give channels=" + "+".join(str(n + 1) for n in range(min(page.samplesperpixel, 3)))
            )
        if page.photometric not in MEASURED and page.compression != tifffile.COMPRESSION.JPEG:
            raise Unreadable("it has several pages that are neither grey nor RGB")
        places = chosen(channels, sum(counts))
        owners = np.repeat(np.arange(len(parts)), counts)
        used = sorted(set(owners[places].tolist()))
        if len({(sizes[n]["Y"], sizes[n]["X"], parts[n].dtype) for n in used}) > 1:
            raise Unreadable("its pages differ in size or type. Choose some, as in channels=1")
        check_pixel_count(sizes[used[0]]["Y"] * sizes[used[0]]["X"])
        if sum(math.prod(parts[n].shape) for n in used) > 4 * MAX_PIXELS:
            raise Unreadable(f"it has more values than the limit of {4 * MAX_PIXELS:,}")
        planes = {n: planes_of(parts[n].asarray(maxworkers=1), axes[n]) for n in used}
        values = np.dstack([planes[owners[n]][n - sum(counts[: owners[n]])] for n in places])
        return as_raw(values, page, channels)


def as_raw(values: np.ndarray, page: Any, channels: str) -> Raw:
    """Give [height, width, channels] the meaning that the tags of `page` state."""
    if values.dtype.kind not in "uifb":
        raise Unreadable("its values are not real numbers")
    if no_data := page.tags.valueof(_NO_DATA):
        values = np.where(values == np.array(float(no_data)).astype(values.dtype), np.nan, values)
    values = turned(values, int(page.tags.valueof(_ORIENTATION, 1)))
    has_alpha = (
        channels == AUTO
        and values.shape[2] == page.samplesperpixel == (4 if page.photometric > 1 else 2)
        and any(extra in _ALPHAS for extra in page.extrasamples)
        and looks_like_alpha(values)
    )
    inverted = page.photometric == PHOTOMETRIC.MINISWHITE
    return raw_of(values, AUTO, has_alpha=has_alpha, inverted=inverted)


def is_whole(tiff: tifffile.TiffFile) -> bool:
    """Say whether every page is there. tifffile would skip a lost one, or fill it with zeros."""
    if not tiff.series or any(page is None for series in tiff.series for page in series.pages):
        return False
    tiff.filehandle.seek(tiff.pages.next_page_offset or 0)
    return not any(tiff.filehandle.read(tiff.tiff.offsetsize))  # the last page links to no other


def main_series(tiff: tifffile.TiffFile) -> list[Any]:
    """Return the series of pages that are neither thumbnails nor masks."""
    main = [one for one in tiff.series if not (one.keyframe.is_reduced or one.keyframe.is_mask)]
    return main or tiff.series[:1]


def _is_ordinary(page: Any) -> bool:
    """Say whether it is one picture of at most 8 bits, or in colours that only Pillow converts."""
    if page.photometric not in MEASURED:
        return True
    usual = 3 if page.photometric == PHOTOMETRIC.RGB else 1
    is_unsigned = page.dtype is not None and page.dtype.kind in "ub"
    return is_unsigned and page.bitspersample <= 8 and page.samplesperpixel == usual


def axes_of(series: Any) -> str:
    """Return a series' axes. tifffile writes [height, width, 5] as many pages of five columns."""
    is_array = series.kind == "shaped" and series.axes == "QYX"
    if is_array and series.shape[2] <= _FEW and series.shape[2] < min(series.shape[:2]):
        return "YXC"
    return str(series.axes)


def planes_of(values: np.ndarray, axes: str) -> np.ndarray:
    """Return [channels, height, width]."""
    values = np.moveaxis(values, (axes.index("Y"), axes.index("X")), (-2, -1))
    return values.reshape(-1, *values.shape[-2:])


def turned(values: np.ndarray, orientation: int) -> np.ndarray:
    """Turn an array upright, given the value of the Orientation tag, from 1 to 8."""
    values = values.swapaxes(0, 1) if orientation in (5, 6, 7, 8) else values
    values = values[:, ::-1] if orientation in (2, 3, 6, 7) else values
    return values[::-1] if orientation in (3, 4, 7, 8) else values
