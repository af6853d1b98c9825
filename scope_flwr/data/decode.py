"""The one image reader, shared by training and prediction."""

import hashlib
import io
import os
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from scope_flwr.data.catalog import Sample
from scope_flwr.data.parquet import ShardReader
from scope_flwr.errors import ScopeError

MAX_PIXELS = 250_000_000  # phone cameras reach 200 million
DECODE_RULES: dict[str, str | int] = {
    "version": 1,
    "orientation": "exif",
    "background": "white",
    "high_bit": "top 8 of the fewest of 8, 10, 12, 14 or 16 bits that hold the image",
    "resize": "bicubic, to a square",
    "max_pixels": MAX_PIXELS,
}
_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "TIFF", "GIF", "PPM")

# Pillow's own limit is below real camera sizes.
if Image.MAX_IMAGE_PIXELS is not None:
    Image.MAX_IMAGE_PIXELS = max(Image.MAX_IMAGE_PIXELS, MAX_PIXELS)

ImageLike = str | Path | bytes | Image.Image | np.ndarray


def decode_image(image: ImageLike, size: int) -> np.ndarray:
    """Return the image upright, in RGB, as uint8 [size, size, 3]."""
    result = _decode(image, size, str(image) if isinstance(image, str | Path) else "The image")
    if isinstance(result, ScopeError):
        raise result
    return result


def read_images(samples: Sequence[Sample], size: int) -> Iterator[np.ndarray | ScopeError]:
    """Decode in order, on the CPUs given to this process. A bad image yields its error."""
    workers = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    ahead = 4 * (workers or 1)
    shards = ShardReader()
    pending: deque[Future[np.ndarray | ScopeError]] = deque()
    with ThreadPoolExecutor(workers) as pool:
        for sample in samples:
            try:
                source = shards.read(sample.path, sample.row) if sample.row >= 0 else sample.path
            except ScopeError as error:
                pending.append(Future())
                pending[-1].set_result(error)
            else:
                pending.append(pool.submit(_decode, source, size, sample.name))
            if len(pending) > ahead:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


def _decode(source: ImageLike, size: int, name: str) -> np.ndarray | ScopeError:
    try:
        if isinstance(source, np.ndarray):
            return _pixels(_from_array(source), size)
        if isinstance(source, Image.Image):
            return _pixels(source, size)
        if not isinstance(source, str | Path | bytes):
            raise TypeError(
                f"give a path, bytes, a Pillow image or an array, not {type(source).__name__}"
            )
        if not (len(source) if isinstance(source, bytes) else Path(source).stat().st_size):
            raise ValueError("the file is empty")
        file = io.BytesIO(source) if isinstance(source, bytes) else source
        with Image.open(file, formats=_FORMATS) as image:
            return _pixels(image, size)
    except MemoryError:
        raise
    except Image.DecompressionBombError:
        reason = f"it has more pixels than the limit of {MAX_PIXELS:,}"
    except UnidentifiedImageError:
        reason = "it is damaged, or not JPEG, PNG, WebP, BMP, TIFF, GIF or PPM"
    except Exception as error:  # Pillow's decoders raise many types for a damaged file
        reason = getattr(error, "strerror", None) or str(error)
    return ScopeError(f"{name} cannot be read: {reason.rstrip('.')}.")


def _pixels(image: Image.Image, size: int) -> np.ndarray:
    if image.width * image.height > MAX_PIXELS:
        raise Image.DecompressionBombError
    image.load()
    with suppress(Exception):  # damaged metadata is no reason to refuse whole pixels
        if image.getexif():
            image = ImageOps.exif_transpose(image)
    if image.mode == "F" or image.mode.startswith("I"):
        image = Image.fromarray(_to_8_bits(np.asarray(image)))
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    if image.mode != "RGB":
        image = image.convert("RGB")
    return np.array(image.resize((size, size), Image.Resampling.BICUBIC))


def _from_array(array: np.ndarray) -> Image.Image:
    if array.ndim == 3 and array.shape[2] == 1:
        array = array[:, :, 0]
    if not array.size or not (array.ndim == 2 or (array.ndim == 3 and array.shape[2] in (3, 4))):
        raise ValueError(f"its shape is {array.shape}, not [height, width] with 1, 3 or 4 channels")
    return Image.fromarray(array if array.dtype == np.uint8 else _to_8_bits(array))


def _to_8_bits(values: np.ndarray) -> np.ndarray:
    """Scale by the bit depth in use: sensors put 10 or 12 bits into 16-bit files."""
    is_integer = values.dtype.kind in "iu"
    if not is_integer:
        values = np.nan_to_num(values.astype(np.float32), posinf=0, neginf=0)
    low, high = float(values.min()), float(values.max())
    if low < 0 or high >= 2**16:
        return np.rint((values - low) * (255 / ((high - low) or 1))).astype(np.uint8)
    if not is_integer and high <= 1:
        return np.rint(values * 255).astype(np.uint8)
    bits = next(bits for bits in (8, 10, 12, 14, 16) if high < 2**bits)
    return (values.astype(np.uint16) >> (bits - 8)).astype(np.uint8)


def pixel_digest(pixels: np.ndarray) -> str:
    return hashlib.sha256(pixels.tobytes()).hexdigest()[:32]
