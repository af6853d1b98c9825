"""How releases 0.1.0 and 0.2.0 turned files into pixels: `pixel_rule=2`.

A model has learnt the pixels that it was given, faults and all, and a run's split follows them. So
stored runs and models come here, and no result of this file may change. Which files those releases
read, and with which labels, is in data/earlier_reading.py.
"""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import islice
from typing import Any

import numpy as np
from PIL import Image

from scope_flwr.data.catalog import Sample
from scope_flwr.data.images.dicom_values import GREYS, in_palette, rescaling, with_window
from scope_flwr.data.images.intensity import Intensity, by_own_depth, joined, rounded
from scope_flwr.data.images.raw import AIR, HOUNSFIELD, Range, Raw, kind_of

_LOOKED_AT, _MEASURED = 200, 32  # files, and high-bit images, of each domain


def to_bytes(raw: Raw, rule: Intensity) -> np.ndarray:
    """Turn raw values into uint8 brightness, in the place of `Intensity.to_bytes`."""
    shared = rule.ranges.get(raw.kind)
    overruled = shared if raw.kind == HOUNSFIELD else None
    limits = (
        raw.file_range if raw.is_plain else rule.stated or overruled or raw.file_range or shared
    )
    if limits is None:
        bright = by_own_depth(raw.values)
        # Release 0.1.0 ignored a 16-bit TIFF's polarity.
        is_inverted = raw.inverted and not (rule.per_image and raw.values.dtype.kind == "u")
        return 255 - bright if is_inverted else bright
    if limits == raw.file_range and raw.shown is not None:
        shares = raw.shown
    else:
        values = np.nan_to_num(raw.values.astype(np.float32), posinf=limits[1], neginf=limits[0])
        shares = (values - limits[0]) / (limits[1] - limits[0])
    bright = np.rint(255 * shares.clip(0, 1)).astype(np.uint8)
    return 255 - bright if raw.inverted else bright


def from_array(array: np.ndarray) -> Image.Image | Raw:
    """Open an array of [height, width] or [height, width, channels]."""
    if array.ndim == 3 and array.shape[2] not in (3, 4):
        array = array.squeeze(2)
    if array.dtype == np.uint8:
        return Image.fromarray(array)
    return Raw(array, kind_of(array), is_plain=array.ndim == 3)


def raw_of_dicom(stored: np.ndarray, data: Any) -> Raw:
    """Give a DICOM image's stored values their meaning, by the header `data`."""
    from pydicom import pixels

    if data.PhotometricInterpretation == "PALETTE COLOR":
        return in_palette(stored, data)
    if data.PhotometricInterpretation not in GREYS:
        return Raw(stored, file_range=(0, 2**data.BitsStored - 1), is_plain=True)
    slope, intercept = rescaling(data)
    if data.get("ModalityLUTSequence"):
        values, slope, intercept = pixels.apply_modality_lut(stored, data), 1, 0
        bits = data.ModalityLUTSequence[0].LUTDescriptor[2]
    else:
        values, bits = stored.astype(np.float32) * slope + intercept, data.get("BitsStored", 32)
    is_ct = data.get("Modality") == "CT" and bits > 8
    inverted = data.PhotometricInterpretation == "MONOCHROME1"
    raw = Raw(values, HOUNSFIELD if is_ct else kind_of(stored), inverted)
    if windowed := with_window(raw, data):
        return windowed
    if data.get("VOILUTSequence"):
        entries, first, depth = data.VOILUTSequence[0].LUTDescriptor
        file_range = (first, first + (entries or 2**16) - 1)
        shown = pixels.apply_voi(np.rint(values).clip(*file_range).astype(np.int32), data)
        return replace(raw, file_range=file_range, shown=shown / (2**depth - 1))
    if bits < 16 and not is_ct and not data.PixelRepresentation:
        return replace(raw, file_range=(intercept, intercept + slope * (2**bits - 1)))
    return raw


def fit(
    domains: Mapping[str, Sequence[Sample]],
    given: Intensity,
    unseen: Collection[str],
    read: Callable[[Sequence[Sample]], Iterator[Raw]],
) -> tuple[Intensity, Intensity]:
    """Return the rule that a run saves, and the one that it applies, which also covers `unseen`."""
    if given.per_image or given.stated:
        return given, given
    seen = {
        domain: [(r.kind, r.file_range, _extent(r)) for r in islice(read(_sample(part)), _MEASURED)]
        for domain, part in domains.items()
    }
    saved = _completed(given, [one for d, part in seen.items() if d not in unseen for one in part])
    return saved, _completed(saved, [one for d in unseen for one in seen.get(d, [])])


def _sample(samples: Sequence[Sample]) -> list[Sample]:
    files = [sample for sample in samples if sample.row < 0]
    files = files[:: -(-len(files) // _LOOKED_AT) or 1]
    rows = sorted((s for s in samples if s.row >= 0), key=lambda s: (s.path, s.row))[:_MEASURED]
    return [*rows, *(files[n] for n in sorted(range(len(files)), key=lambda n: n * 0.618 % 1))]


def _extent(raw: Raw) -> Range:
    finite = raw.values[np.isfinite(raw.values)].ravel()
    some = finite[:: max(1, len(finite) // 100_000)] if len(finite) else np.zeros(1)
    low, high = np.quantile(some, [0.002, 0.998], method="nearest").tolist()
    return max(low, AIR) if raw.kind == HOUNSFIELD else low, high


def _completed(rule: Intensity, seen: Sequence[tuple[str, Range | None, Range]]) -> Intensity:
    windows = {file_range for kind, file_range, _ in seen if kind == HOUNSFIELD}
    agree = len(windows) == 1 and None not in windows
    extents = joined(
        {kind: extent}
        for kind, file_range, extent in seen
        if (not agree if kind == HOUNSFIELD else file_range is None)
    )
    fitted = {kind: rounded(kind, *extent) for kind, extent in extents.items()}
    return replace(rule, ranges=fitted | dict(rule.ranges))
