"""Decode any image to RGB pixels. Training and prediction both do it here."""

import functools
import hashlib
import io
import os
import re
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO, Any, TypeVar

import imagecodecs
import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from scope_flwr.config.groups.data import PIXEL_RULE
from scope_flwr.config.groups.reading import AUTO
from scope_flwr.data.catalog import Sample
from scope_flwr.data.images import earlier_pixels, tiff
from scope_flwr.data.images.channels import (
    MOST_CHANNELS,
    hides_everything,
    looks_like_alpha,
    raw_of,
)
from scope_flwr.data.images.dicom import has_mark, read_dicom
from scope_flwr.data.images.dicom_values import raw_of_dicom
from scope_flwr.data.images.intensity import Intensity
from scope_flwr.data.images.raw import (
    MAX_PIXELS,
    SEVERAL_FRAMES,
    WHOLE_SLIDE,
    Raw,
    Unreadable,
    check_pixel_count,
)
from scope_flwr.data.images.rows import RowCursor
from scope_flwr.data.walk import SCAN_SUFFIXES, SLIDE_SUFFIXES
from scope_flwr.errors import ScopeError

DECODE_RULES: dict[str, str | int] = {
    "version": PIXEL_RULE,
    "orientation": "exif",
    "background": "white",
    "high_bit": "by the setting `window`",
    "resize": "bicubic, to a square",
    "max_pixels": MAX_PIXELS,
}
FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "TIFF", "GIF", "PPM")
_PHOTOMETRIC, _WHITE_IS_ZERO = 262, 0  # a TIFF tag, and its value
_ORIENTATION = 0x0112

# Pillow's own limit is below real camera sizes.
if Image.MAX_IMAGE_PIXELS is not None:
    Image.MAX_IMAGE_PIXELS = max(Image.MAX_IMAGE_PIXELS, MAX_PIXELS)

Result = TypeVar("Result")
ImageLike = str | Path | bytes | Image.Image | np.ndarray


def map_sources(
    samples: Sequence[Sample], work: Callable[[Sample, ImageLike], Result]
) -> Iterator[Result | ScopeError]:
    """Call `work` with each sample and its file or bytes, in threads, and yield in order."""
    workers = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    ahead = 4 * (workers or 1)
    cursor = RowCursor()
    pending: deque[Future[Result | ScopeError]] = deque()
    with ThreadPoolExecutor(workers) as pool:
        for sample in samples:
            try:
                call = functools.partial(work, sample, cursor.fetch(sample))
            except ScopeError as error:
                pending.append(Future())
                pending[-1].set_result(error)
            else:
                pending.append(pool.submit(attempt, sample.name, call))
            if len(pending) > ahead:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


def open_image(source: ImageLike, intensity: Intensity) -> Image.Image:
    """Return the image upright and in RGB, at its full size."""
    with opened_image(source, intensity) as image:
        return in_rgb(image, intensity)


def in_rgb(image: Image.Image | Raw, intensity: Intensity) -> Image.Image:
    """Turn an opened image into upright RGB, with any transparency laid on white."""
    if not isinstance(image, Raw):
        image = upright(image)
    elif intensity.is_earlier:
        image = Image.fromarray(earlier_pixels.to_bytes(image, intensity))
    else:
        image = Image.fromarray(intensity.to_bytes(image))
    if image.has_transparency_data:
        image = image.convert("RGBA")
        values = np.asarray(image)
        if intensity.is_earlier or not hides_everything(values[..., :3], values[..., 3]):
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image)
    return image if image.mode == "RGB" else image.convert("RGB")


def size_of(source: ImageLike) -> tuple[int, int]:
    """Return an image's width and height when upright, if possible from its header alone."""
    with ExitStack() as held:
        try:
            image = held.enter_context(opened_image(source, Intensity()))
        except Unreadable:  # the settings may choose a page, and decoding refuses what they do not
            image = held.enter_context(opened_image(source, Intensity(version=PIXEL_RULE - 1)))
        if isinstance(image, Raw):
            return image.values.shape[1], image.values.shape[0]
        # A PNG would be decoded for this, and rarely has any.
        has_exif = image.format != "PNG" or "exif" in image.info
        is_turned = has_exif and image.getexif().get(_ORIENTATION, 1) > 4 and image.format != "TIFF"
        return (image.height, image.width) if is_turned else image.size


def resized(image: Image.Image, size: int) -> np.ndarray:
    """Squeeze an RGB image into uint8 [size, size, 3], without cropping it."""
    return np.array(image.resize((size, size), Image.Resampling.BICUBIC))


def upright(image: Image.Image) -> Image.Image:
    """Decode an image, and turn it as its EXIF orientation says."""
    if image.width * image.height > MAX_PIXELS:
        raise Image.DecompressionBombError
    image.load()
    with suppress(Exception):  # damaged metadata is no reason to refuse whole pixels
        if image.getexif():
            return ImageOps.exif_transpose(image)
    return image


def attempt(name: str, work: Callable[[], Result]) -> Result | ScopeError:
    """Return the result of `work`, or else a ScopeError that says why `name` is unreadable."""
    try:
        return work()
    except MemoryError:
        raise
    except ScopeError as error:
        return error
    except Image.DecompressionBombError:
        reason = f"it has more pixels than the limit of {MAX_PIXELS:,}"
    except UnidentifiedImageError:
        reason = "it is damaged, or not JPEG, PNG, WebP, BMP, TIFF, GIF, PPM, HEIC or DICOM"
    except Exception as error:  # Pillow's decoders raise many types for a damaged file
        reason = getattr(error, "strerror", None) or str(error)
    return ScopeError(f"{name} cannot be read: {reason.strip().rstrip('.')}.")


@contextmanager
def opened_image(source: ImageLike, intensity: Intensity) -> Iterator[Image.Image | Raw]:
    """Open an ordinary picture as a Pillow image, and any other as its raw values."""
    if isinstance(source, np.ndarray):
        yield _from_array(source, intensity)
    elif isinstance(source, Image.Image):
        yield _from_pillow(source, intensity)
    elif isinstance(source, str | Path | bytes):
        with io.BytesIO(source) if isinstance(source, bytes) else Path(source).open("rb") as file:
            yield _from_file(file, "" if isinstance(source, bytes) else str(source), intensity)
    else:
        raise TypeError(
            f"give a path, bytes, a Pillow image or an array, not {type(source).__name__}"
        )


def _from_file(file: IO[bytes], name: str, intensity: Intensity) -> Image.Image | Raw:
    if not (start := file.read(132)):
        raise ValueError("the file is empty")
    file.seek(0)
    if name.lower().endswith((*SCAN_SUFFIXES, *SLIDE_SUFFIXES)) and not intensity.is_earlier:
        raise Unreadable(WHOLE_SLIDE if name.lower().endswith(SLIDE_SUFFIXES) else SEVERAL_FRAMES)
    if has_mark(start, name):
        if intensity.is_earlier:
            return read_dicom(file, earlier_pixels.raw_of_dicom, any_class=True)
        return read_dicom(file, functools.partial(raw_of_dicom, channels=intensity.channels))
    if start[:4] in tiff.SIGNATURES and not intensity.is_earlier:
        if raw := tiff.read_tiff(file, intensity.channels):
            return raw
        file.seek(0)
    image = Image.open(file, formats=_heif() if start[4:8] == b"ftyp" else FORMATS)
    if intensity.is_earlier:
        return _from_pillow(image, intensity)
    # A camera's JPEG may hold a preview as a second frame, and a TIFF a thumbnail.
    if image.format in ("GIF", "PNG", "WEBP") and getattr(image, "is_animated", False):
        raise Unreadable(SEVERAL_FRAMES)
    if (values := _deep_colour(image, file, start)) is not None:
        return raw_of(values, intensity.channels, has_alpha=values.shape[2] in (2, 4))
    return _from_pillow(image, intensity)


@functools.cache
def _heif() -> tuple[str]:
    from pi_heif import register_heif_opener

    register_heif_opener()
    return ("HEIF",)


def _deep_colour(image: Any, file: IO[bytes], start: bytes) -> np.ndarray | None:
    """Return the values of a 16-bit colour PNG or PPM, of which Pillow keeps only 8 bits."""
    is_png = image.format == "PNG" and start[24] == 16 and start[25] != 0  # depth, and not grey
    if not is_png and not (start[:2] == b"P6" and re.search(rb"\s65535\s", start[:64])):
        return None
    check_pixel_count(image.width * image.height)
    if not is_png:
        file.seek(image.tile[0][2])
        count = 3 * image.width * image.height
        return np.frombuffer(file.read(2 * count), ">u2", count).reshape(*image.size[::-1], 3)
    orientation = image.getexif().get(_ORIENTATION, 1) if "exif" in image.info else 1
    file.seek(0)
    return tiff.turned(imagecodecs.png_decode(file.read()), orientation)


def _from_pillow(image: Image.Image, intensity: Intensity) -> Image.Image | Raw:
    if image.mode == "F" or image.mode.startswith("I"):
        # Pillow turns only 8-bit TIFFs the right way round.
        inverted = getattr(image, "tag_v2", {}).get(_PHOTOMETRIC) == _WHITE_IS_ZERO
        return raw_of(np.asarray(upright(image)), intensity.channels, inverted=inverted)
    if intensity.channels == AUTO:
        return image
    image = upright(image)
    if image.mode not in ("L", "LA", "RGB", "RGBA"):
        image = image.convert("RGBA" if image.has_transparency_data else "RGB")
    return raw_of(np.asarray(image), intensity.channels)


def _from_array(array: np.ndarray, intensity: Intensity) -> Image.Image | Raw:
    count = array.shape[2] if array.ndim == 3 else 1
    is_last = count in (1, 3, 4) or count < min(*array.shape[:2], MOST_CHANNELS)
    if not array.size or array.ndim not in (2, 3) or not is_last:
        raise ValueError(f"its shape is {array.shape}, not [height, width] with the channels last")
    if intensity.is_earlier:
        return earlier_pixels.from_array(array)
    return raw_of(array, intensity.channels, has_alpha=count == 4 and looks_like_alpha(array))


def pixel_digest(pixels: np.ndarray) -> str:
    """Return a short hash by which identical images are recognised."""
    return hashlib.sha256(pixels.tobytes()).hexdigest()[:32]
