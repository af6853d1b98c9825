"""Scans in formats that also hold single images: arrays, TIFF stacks and animations."""

import math
from collections.abc import Iterator, Sequence
from typing import IO, Any

import numpy as np
import tifffile
from PIL import Image

from scope_flwr.config.groups.reading import AUTO
from scope_flwr.data.images import tiff
from scope_flwr.data.images.channels import chosen, raw_of
from scope_flwr.data.images.intensity import Intensity
from scope_flwr.data.images.raw import WHOLE_SLIDE, Raw, Unreadable
from scope_flwr.data.scans.choice import View, check_size, of_frames
from scope_flwr.data.scans.volume import Volume, steps_of, volume_views

_MANY_PAGES = 16  # More pages than this are hardly channels.
_NO_CHANNELS = 8  # An array whose last axis is so long is a volume.
_SLIDES = ("is_svs", "is_ndpi", "is_scn", "is_bif", "is_philips", "is_qpi")


def is_scan_array(array: np.ndarray) -> bool:
    """Say whether an array is slices × height × width, with or without channels after that."""
    return array.ndim == 4 or (array.ndim == 3 and array.shape[2] >= _NO_CHANNELS)


def array_views(array: np.ndarray, rule: Intensity) -> Iterator[View]:
    """Take a grey array for a volume of cubic voxels, and one with colours for a clip."""

    def read(places: Sequence[int]) -> Iterator[Raw]:
        return (raw_of(array[place], rule.channels) for place in places)

    if array.ndim == 4 and array.shape[3] > 1:
        return of_frames(len(array), rule.views, read)
    shape = (array.shape[0], array.shape[1], array.shape[2])
    return iter(volume_views(Volume(shape, steps_of(), read, is_oriented=False), rule))


def animation_views(image: Any, count: int) -> Iterator[View]:
    """Yield frames of an animated GIF, PNG or WebP file."""
    check_size(1, image.width * image.height)

    def read(places: list[int]) -> Iterator[Image.Image]:
        for place in places:
            image.seek(place)
            yield image.convert("RGBA")

    return of_frames(image.n_frames, count, read)


def is_tiff_stack(file: IO[bytes], channels: str, is_stated: bool) -> bool:
    """Say whether a TIFF's pages are slices or frames.

    A few pages of which the file says nothing may be channels. They count as slices only if the
    data `is_stated` to be scans, and `channels` does not choose among them.
    """
    with tifffile.TiffFile(file, _multifile=False) as opened:
        if any(getattr(opened, name, False) for name in _SLIDES):
            if is_stated:
                raise Unreadable(WHOLE_SLIDE)
            return False
        parts = tiff.main_series(opened)
        length, axes = sum(map(_length, parts)), tiff.axes_of(parts[0])
        sizes = dict(zip(axes, parts[0].shape, strict=True))
        if sizes.get("Z", 1) * sizes.get("T", 1) > 1:
            return True
        return channels == AUTO and length > (1 if is_stated else _MANY_PAGES)


def tiff_views(file: IO[bytes], rule: Intensity) -> Iterator[View]:
    """Yield pages of a TIFF stack as they lie, each with all its channels."""
    with tifffile.TiffFile(file, _multifile=False) as opened:
        if not tiff.is_whole(opened):
            raise Unreadable("it is cut short, or some of its pages are in other files")
        parts = tiff.main_series(opened)
        if len({part.keyframe.shape for part in parts}) > 1:
            raise Unreadable("its pages differ in size, so they are not the slices of one scan")
        length, first = sum(map(_length, parts)), parts[0].keyframe
        check_size(length, math.prod(first.shape) // first.samplesperpixel)
        slices = [(part, pages) for part in parts for pages in _pages_by_slice(part)]

        def read(places: list[int]) -> Iterator[Raw]:
            return (_slice(*slices[place], rule.channels) for place in places)

        yield from of_frames(length, rule.views, read, lambda n: f"slice {n + 1} of {length}")


def _length(series: Any) -> int:
    sizes = zip(tiff.axes_of(series), series.shape, strict=True)
    return math.prod(size for axis, size in sizes if axis not in "YXSC")


def _pages_by_slice(series: Any) -> list[list[int]]:
    """Return for each slice the numbers of its pages, of which there is one for each channel."""
    outer = len(series.shape) - len(series.keyframe.shape)
    pages = np.arange(math.prod(series.shape[:outer])).reshape(series.shape[:outer])
    if "C" in series.axes[:outer]:
        pages = np.moveaxis(pages, series.axes.index("C"), -1)
    if pages.size != len(series.pages) or pages.size % _length(series):
        raise Unreadable("its slices are not stored as pages. Save it as NIfTI or as OME-TIFF")
    return pages.reshape(_length(series), -1).tolist()


def _slice(series: Any, pages: list[int], channels: str) -> Raw:
    first = series.keyframe
    if first.photometric not in tiff.MEASURED and first.compression != tifffile.COMPRESSION.JPEG:
        raise Unreadable("it has several pages that are neither grey nor RGB")
    planes = [tiff.planes_of(series.pages[n].asarray(maxworkers=1), first.axes) for n in pages]
    values = np.moveaxis(np.concatenate(planes), 0, 2)
    return tiff.as_raw(values[..., chosen(channels, values.shape[2])], first, channels)
