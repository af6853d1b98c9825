"""Turn any sample into the pixels that the model sees. Training and prediction both do it here."""

import functools
import io
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import IO, NamedTuple, TypeVar

import numpy as np
from PIL import Image

from scope_flwr.data.catalog import Sample
from scope_flwr.data.images import dicom, tiff
from scope_flwr.data.images.decode import (
    ImageLike,
    attempt,
    in_rgb,
    map_sources,
    open_image,
    opened_image,
    resized,
)
from scope_flwr.data.images.intensity import Intensity
from scope_flwr.data.images.raw import WHOLE_SLIDE, Raw, Unreadable
from scope_flwr.data.images.rows import RowCursor
from scope_flwr.data.scans import dicom_scans, nifti, stacks, video, zipped
from scope_flwr.data.scans.choice import View, of_frames
from scope_flwr.data.scans.volume import volume_views
from scope_flwr.data.walk import SLIDE_SUFFIXES, is_dicom
from scope_flwr.errors import ScopeError

VIEW_RULES = 2  # Raise it with any change that gives a scan other views.
_START = 352  # bytes, which hold the mark of every format
_ANIMATIONS = (b"GIF8", b"\x89PNG", b"RIFF")

Result = TypeVar("Result")
Source = ImageLike | tuple[str, ...]  # A tuple has the files of one scan.


class Views(NamedTuple):
    """A sample as the model sees it.

    Attributes:
        pixels: uint8 of the shape that `shape_of` gives.
        names: each view's name. There are none for a model of single images.
        size: a single image's own width and height.
    """

    pixels: np.ndarray
    names: tuple[str, ...]
    size: tuple[int, int]


def shape_of(size: int, views: int | None) -> tuple[int, ...]:
    """Return the shape of one sample's pixels. Single images go without an axis of views."""
    return (views, size, size, 3) if views else (size, size, 3)


def decode_views(source: Source, size: int, rule: Intensity) -> Views:
    """Read one sample. Among scans, a single image is each of its own views."""
    if not rule.views and not isinstance(source, tuple):
        return Views(resized(image := open_image(source, rule), size), (), image.size)
    with _opened(source, rule) as views:
        names, pixels = zip(*((v.name, _square(v, size, rule)) for v in views), strict=True)
    return Views(np.stack(pixels), names, (size, size))


def source_of(sample: Sample, fetched: ImageLike) -> Source:
    """Return what `decode_views` needs, given what `map_sources` has fetched for the sample."""
    return sample.parts or fetched


def read_samples(
    samples: Sequence[Sample], size: int, rule: Intensity
) -> Iterator[np.ndarray | ScopeError]:
    """Decode in order, on the CPUs given to this process. A bad sample yields its error."""
    return map_sources(
        samples, lambda sample, one: decode_views(source_of(sample, one), size, rule).pixels
    )


def inspect_samples(
    samples: Sequence[Sample], rule: Intensity, look: Callable[[Image.Image | Raw], Result]
) -> Iterator[tuple[Sample, Result]]:
    """Yield each readable sample with what `look` makes of its opened image, one at a time.

    An ordinary picture reaches `look` as a Pillow image whose pixels are not yet decoded. A scan is
    stood for by the view in its middle.
    """

    def looked_at(sample: Sample) -> Result:
        fetched = cursor.fetch(sample)
        if not rule.views:
            with opened_image(fetched, rule) as image:
                return look(image)
        with _opened(source_of(sample, fetched), replace(rule, views=1)) as views:
            return look(next(views).image)

    cursor = RowCursor()
    for sample in samples:
        result = attempt(sample.name, functools.partial(looked_at, sample))
        if not isinstance(result, ScopeError):
            yield sample, result


def side_by_side(pixels: np.ndarray) -> Image.Image:
    """Return a sample as one picture, with its views in rows of six."""
    views = pixels.reshape(-1, *pixels.shape[-3:])
    columns = min(len(views), 6)
    views = np.concatenate([views, np.zeros((-len(views) % columns, *views.shape[1:]), np.uint8)])
    rows = [np.hstack(list(views[n : n + columns])) for n in range(0, len(views), columns)]
    return Image.fromarray(np.vstack(rows))


def holds_scan(source: ImageLike, channels: str, is_stated: bool = False) -> bool:
    """Say from its header whether one file or array holds several slices or frames."""
    if isinstance(source, np.ndarray | Image.Image):
        return isinstance(source, np.ndarray) and stacks.is_scan_array(source)
    with _as_file(source) as file:
        rule = Intensity(channels=channels, views=1)
        return _reader(file, source, rule, is_stated) is not None


@contextmanager
def _opened(source: Source, rule: Intensity) -> Iterator[Iterator[View]]:
    if isinstance(source, tuple):
        yield _of_files(source, rule)
    elif isinstance(source, np.ndarray) and stacks.is_scan_array(source):
        yield stacks.array_views(source, rule)
    elif isinstance(source, str | Path | bytes):
        with _as_file(source) as file:
            read = _reader(file, source, rule, is_stated=True)
            file.seek(0)
            views = read() if read else _of_images(["the image"], lambda _: source, rule)
            with closing(_each(views)) as started:  # A reader must end before its file does.
                yield started
    else:
        yield _of_images(["the image"], lambda _: source, rule)


def _each(views: Iterable[View]) -> Generator[View, None, None]:
    yield from views


def _as_file(source: str | Path | bytes) -> IO[bytes]:
    return io.BytesIO(source) if isinstance(source, bytes) else Path(source).open("rb")


def _reader(
    file: IO[bytes], source: str | Path | bytes, rule: Intensity, is_stated: bool
) -> Callable[[], Iterable[View]] | None:
    """Return the function that reads a file's views, or None if it holds a single image."""
    start, name = file.read(_START), "" if isinstance(source, bytes) else str(source)
    file.seek(0)
    if name.lower().endswith(SLIDE_SUFFIXES):
        raise Unreadable(WHOLE_SLIDE)
    if dicom.has_mark(start, name):
        with dicom.quietly():
            count = dicom_scans.frame_count(header := dicom.whole_header(file))
        return (lambda: dicom_scans.multiframe_views(file, header, rule)) if count > 1 else None
    if start[:4] in tiff.SIGNATURES:
        is_stack = stacks.is_tiff_stack(file, rule.channels, is_stated)
        return (lambda: stacks.tiff_views(file, rule)) if is_stack else None
    if container := video.container_of(start):
        return lambda: video.video_views(file, container, rule.views)
    if start[:4] in _ANIMATIONS:
        if not getattr(Image.open(file, formats=("GIF", "PNG", "WEBP")), "is_animated", False):
            return None
        return lambda: stacks.animation_views(Image.open(file), rule.views)
    if start[:4] == zipped.SIGNATURE and isinstance(source, bytes):
        return lambda: _of_zip(zipped.ZippedScan(file), rule)
    if nifti.is_nifti(start):
        return lambda: volume_views(nifti.open_nifti(file, rule.channels), rule)
    return None


def _of_files(paths: tuple[str, ...], rule: Intensity) -> Iterator[View]:
    if is_dicom(paths[0]):
        return dicom_scans.series_views(paths, rule)
    return _of_images(paths, str, rule)


def _of_zip(scan: zipped.ZippedScan, rule: Intensity) -> Iterator[View]:
    names, are_dicom = scan.parts()
    if are_dicom:
        return dicom_scans.series_views(names, rule, scan.open)
    return _of_images(names, scan.read, rule)


def _of_images(
    names: Sequence[str], fetch: Callable[[str], ImageLike], rule: Intensity
) -> Iterator[View]:
    def read(places: list[int]) -> Iterator[Image.Image | Raw]:
        for place in places:
            with opened_image(fetch(names[place]), rule) as image:
                yield image

    return of_frames(len(names), rule.views, read, lambda place: Path(names[place]).name)


def _square(view: View, size: int, rule: Intensity) -> np.ndarray:
    """Squeeze a view into a square, or fit it into a black one if it has an `extent`."""
    image = in_rgb(view.image, rule)
    if view.extent is None:
        return resized(image, size)
    # The rounding keeps two formats, which store a spacing to other digits, from differing.
    sides = [max(1, round(round(size * side / max(view.extent), 3))) for side in view.extent]
    square = Image.new("RGB", (size, size))
    fitted = image.resize((sides[0], sides[1]), Image.Resampling.BICUBIC)
    square.paste(fitted, ((size - sides[0]) // 2, (size - sides[1]) // 2))
    return np.array(square)
