"""The one image reader, shared by training and prediction."""

import functools
import hashlib
import io
import os
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TypeVar

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from scope_flwr.data.catalog import Sample
from scope_flwr.data.dicom import read_dicom
from scope_flwr.data.intensity import Intensity, Raw, kind_of
from scope_flwr.data.shards import ShardReader
from scope_flwr.data.walk import DICOM_SUFFIXES
from scope_flwr.errors import ScopeError

MAX_PIXELS = 250_000_000  # phone cameras reach 200 million
DECODE_RULES: dict[str, str | int] = {
    "version": 2,
    "orientation": "exif",
    "background": "white",
    "high_bit": "by the setting `window`",
    "resize": "bicubic, to a square",
    "max_pixels": MAX_PIXELS,
}
_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "TIFF", "GIF", "PPM")
_PHOTOMETRIC, _WHITE_IS_ZERO = 262, 0  # a TIFF tag, and its value
_ORIENTATION = 0x0112
_OWN_DEPTH = Intensity()

# Pillow's own limit is below real camera sizes.
if Image.MAX_IMAGE_PIXELS is not None:
    Image.MAX_IMAGE_PIXELS = max(Image.MAX_IMAGE_PIXELS, MAX_PIXELS)

Result = TypeVar("Result")
ImageLike = str | Path | bytes | Image.Image | np.ndarray


def decode_image(image: ImageLike, size: int, intensity: Intensity = _OWN_DEPTH) -> np.ndarray:
    """Return the image upright, in RGB, as uint8 [size, size, 3]."""
    name = str(image) if isinstance(image, str | Path) else "The image"
    result = attempt(name, lambda: resized(open_image(image, intensity), size))
    if isinstance(result, ScopeError):
        raise result
    return result


def read_images(
    samples: Sequence[Sample], size: int, intensity: Intensity = _OWN_DEPTH
) -> Iterator[np.ndarray | ScopeError]:
    """Decode in order, on the CPUs given to this process. A bad image yields its error."""
    return map_sources(samples, lambda _, source: resized(open_image(source, intensity), size))


def map_sources(
    samples: Sequence[Sample], work: Callable[[Sample, ImageLike], Result]
) -> Iterator[Result | ScopeError]:
    """Call `work` with each sample and its file or bytes, in threads, and yield in order."""
    workers = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    ahead = 4 * (workers or 1)
    shards = ShardReader()
    pending: deque[Future[Result | ScopeError]] = deque()
    with ThreadPoolExecutor(workers) as pool:
        for sample in samples:
            try:
                call = functools.partial(work, sample, _source(sample, shards))
            except ScopeError as error:
                pending.append(Future())
                pending[-1].set_result(error)
            else:
                pending.append(pool.submit(attempt, sample.name, call))
            if len(pending) > ahead:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


def read_raw(samples: Sequence[Sample]) -> Iterator[Raw]:
    """Of the readable images that have more than 8 bits. The others are not decoded."""

    def raw(sample: Sample) -> Raw | None:
        with _opened(_source(sample, shards)) as image:
            return image if isinstance(image, Raw) else _raw(image) if _is_deep(image) else None

    shards = ShardReader()
    found = (attempt(sample.name, functools.partial(raw, sample)) for sample in samples)
    return (one for one in found if isinstance(one, Raw))


def open_image(source: ImageLike, intensity: Intensity) -> Image.Image:
    """Upright, in RGB, at its own size."""
    with _opened(source) as image:
        if not isinstance(image, Raw) and _is_deep(image):
            image = _raw(image)
        image = (
            Image.fromarray(intensity.to_bytes(image)) if isinstance(image, Raw) else upright(image)
        )
        if image.has_transparency_data:
            white = Image.new("RGBA", image.size, "white")
            image = Image.alpha_composite(white, image.convert("RGBA"))
        return image if image.mode == "RGB" else image.convert("RGB")


def size_of(source: ImageLike) -> tuple[int, int]:
    """Its width and height when upright, where possible from the header alone."""
    with _opened(source) as image:
        if isinstance(image, Raw):
            return image.values.shape[1], image.values.shape[0]
        # A PNG would be decoded for this, and rarely has any.
        has_exif = image.format != "PNG" or "exif" in image.info
        is_turned = has_exif and image.getexif().get(_ORIENTATION, 1) > 4 and image.format != "TIFF"
        return (image.height, image.width) if is_turned else image.size


def resized(image: Image.Image, size: int) -> np.ndarray:
    return np.array(image.resize((size, size), Image.Resampling.BICUBIC))


def upright(image: Image.Image) -> Image.Image:
    if image.width * image.height > MAX_PIXELS:
        raise Image.DecompressionBombError
    image.load()
    with suppress(Exception):  # damaged metadata is no reason to refuse whole pixels
        if image.getexif():
            return ImageOps.exif_transpose(image)
    return image


def attempt(name: str, work: Callable[[], Result]) -> Result | ScopeError:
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


def _source(sample: Sample, shards: ShardReader) -> ImageLike:
    return shards.read(sample.path, sample.row, sample.column) if sample.row >= 0 else sample.path


@contextmanager
def _opened(source: ImageLike) -> Iterator[Image.Image | Raw]:
    if isinstance(source, np.ndarray | Image.Image):
        yield _from_array(source) if isinstance(source, np.ndarray) else source
        return
    if not isinstance(source, str | Path | bytes):
        raise TypeError(
            f"give a path, bytes, a Pillow image or an array, not {type(source).__name__}"
        )
    with io.BytesIO(source) if isinstance(source, bytes) else Path(source).open("rb") as file:
        if not (start := file.read(132)):
            raise ValueError("the file is empty")
        file.seek(0)
        named = not isinstance(source, bytes) and str(source).lower().endswith(DICOM_SUFFIXES)
        # Old DICOM files lack the mark, and begin with an element of group 2 or 8.
        if start[128:] == b"DICM" or (named and start[:2] in (b"\2\0", b"\10\0", b"\0\10")):
            yield read_dicom(file, MAX_PIXELS)
        else:
            yield Image.open(file, formats=_heif() if start[4:8] == b"ftyp" else _FORMATS)


@functools.cache
def _heif() -> tuple[str]:
    from pi_heif import register_heif_opener

    register_heif_opener()
    return ("HEIF",)


def _is_deep(image: Image.Image) -> bool:
    return image.mode == "F" or image.mode.startswith("I")


def _raw(image: Image.Image) -> Raw:
    # Pillow turns only 8-bit TIFFs the right way round.
    inverted = getattr(image, "tag_v2", {}).get(_PHOTOMETRIC) == _WHITE_IS_ZERO
    values = np.asarray(upright(image))
    return Raw(values, kind_of(values), inverted)


def _from_array(array: np.ndarray) -> Image.Image | Raw:
    if array.ndim == 3 and array.shape[2] == 1:
        array = array[:, :, 0]
    if not array.size or not (array.ndim == 2 or (array.ndim == 3 and array.shape[2] in (3, 4))):
        raise ValueError(f"its shape is {array.shape}, not [height, width] with 1, 3 or 4 channels")
    if array.dtype == np.uint8:
        return Image.fromarray(array)
    return Raw(array, kind_of(array), is_plain=array.ndim == 3)


def pixel_digest(pixels: np.ndarray) -> str:
    return hashlib.sha256(pixels.tobytes()).hexdigest()[:32]
