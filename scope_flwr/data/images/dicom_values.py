"""What a DICOM image's stored numbers mean, by the steps of PS3.3, C.11."""

from dataclasses import replace
from typing import Any

import numpy as np

from scope_flwr.config.groups.reading import AUTO
from scope_flwr.data.images.channels import chosen
from scope_flwr.data.images.raw import BYTE, FLOAT, HOUNSFIELD, Range, Raw, kind_of, span

GREYS = ("MONOCHROME1", "MONOCHROME2")
_CT_IMAGES = tuple(f"1.2.840.10008.5.1.4.1.1.{end}" for end in ("2", "2.1", "2.2"))


def raw_of_dicom(stored: np.ndarray, data: Any, channels: str = AUTO) -> Raw:
    """Give the values their units, their polarity and the range that the header `data` states."""
    if data.PhotometricInterpretation in GREYS:
        chosen(channels, 1)
        return _grey(stored, data)
    if data.PhotometricInterpretation == "PALETTE COLOR":
        raw = in_palette(stored, data)
    else:
        bits = data.BitsStored
        file_range = (0, 2**bits - 1) if bits < 16 else None  # 16 says nothing of what is used
        raw = Raw(stored, file_range=file_range, is_plain=bits <= 8, range_is_depth=True)
    values = raw.values[..., chosen(channels, 3)]
    return replace(raw, values=values[..., 0] if values.shape[2] == 1 else values)


def in_palette(stored: np.ndarray, data: Any) -> Raw:
    """Look the stored values of a PALETTE COLOR image up in its palette."""
    from pydicom.pixels import apply_color_lut

    values = apply_color_lut(stored, data)[..., :3]
    return Raw(values, file_range=(0, 255 if values.max() < 256 else 65535), is_plain=True)


def rescaling(data: Any) -> tuple[float, float]:
    """Return the slope and the intercept that turn stored values into real ones.

    An enhanced object's functional groups are first merged into `data`.
    """
    for groups in ("SharedFunctionalGroupsSequence", "PerFrameFunctionalGroupsSequence"):
        for group in (data.get(groups) or [])[:1]:
            for name in ("PixelValueTransformationSequence", "FrameVOILUTSequence"):
                for item in (group.get(name) or [])[:1]:
                    data.update(item)
    slope, intercept = (data.get(name) for name in ("RescaleSlope", "RescaleIntercept"))
    return float(1 if slope in (None, "") else slope), float(intercept or 0)


def with_window(raw: Raw, data: Any) -> Raw | None:
    """Give `raw` the header's first window as its range, or else return None (C.11.2.1.2)."""
    centre, width = (np.ravel(data.get(key) or 0)[0] for key in ("WindowCenter", "WindowWidth"))
    centre, width, function = float(centre), float(width), data.get("VOILUTFunction") or "LINEAR"
    if not (width > 1 or (width > 0 and function != "LINEAR")):
        return None
    low = centre - width / 2
    shown = (1 + np.tanh(2 * (raw.values - centre) / width)) / 2 if function == "SIGMOID" else None
    return replace(raw, file_range=(low, low + width - (function == "LINEAR")), shown=shown)


def _grey(stored: np.ndarray, data: Any) -> Raw:
    (slope, intercept), bits = rescaling(data), data.get("BitsStored", 32)
    is_signed = bool(data.get("PixelRepresentation"))
    if data.get("ModalityLUTSequence"):
        values, _, bits = _looked_up(stored, data.ModalityLUTSequence[0], data, is_signed)
        slope, intercept, is_signed = 1, 0, False
    else:
        values = stored.astype(np.float32) * slope + intercept
    values[_is_padding(stored, data)] = np.nan
    is_ct = data.get("Modality") == "CT" or data.get("SOPClassUID") in _CT_IMAGES
    is_ct, is_pet = is_ct or data.get("RescaleType") == "HU", data.get("Modality") == "PT"
    kind = HOUNSFIELD if is_ct and bits > 8 else FLOAT if is_pet or slope % 1 else kind_of(stored)
    # With MONOCHROME1, INVERSE only repeats that the lowest value is white (C.7.6.1).
    inverted = data.PhotometricInterpretation == "MONOCHROME1"
    raw = Raw(values, kind, inverted or data.get("PresentationLUTShape") == "INVERSE")
    if is_pet and bits > 8:  # its values have a unit, and its window changes from slice to slice
        return raw

    windowed = with_window(raw, data)
    if not windowed and data.get("VOILUTSequence"):
        may_be_negative = is_signed or intercept < 0
        shown, file_range, depth = _looked_up(values, data.VOILUTSequence[0], data, may_be_negative)
        windowed = replace(raw, file_range=file_range, shown=shown / (2**depth - 1))
    low, high = sorted((intercept, intercept + slope * (2**bits - 1)))
    if bits <= 8 and not is_signed and (low, high) == BYTE:  # it was made to be shown as it is
        if (
            windowed
            and windowed.file_range
            and span(windowed.file_range) < 1000
            and not raw.misses(windowed.file_range)
        ):
            return replace(windowed, is_bytes=True)
        return replace(raw, file_range=BYTE, is_bytes=True)
    if not windowed and bits < 16 and kind != HOUNSFIELD and not is_signed:
        return replace(raw, file_range=(low, high), range_is_depth=True)
    return windowed or raw


def _is_padding(stored: np.ndarray, data: Any) -> np.ndarray:
    """Mark the pixels that only fill the rectangle, outside the field of view (C.7.5.1.1.2)."""
    prefix = "" if stored.dtype.kind != "f" else "Float" if stored.itemsize == 4 else "DoubleFloat"
    stated = [data.get(f"{prefix}PixelPadding{name}") for name in ("Value", "RangeLimit")]
    if stated[0] is None:
        return np.zeros(stored.shape, bool)
    # Files write −2000 as 63536 and the like. The cast gives it the sign of the pixels.
    ends = np.array([_number(end) for end in stated if end is not None]).astype(stored.dtype)
    return (ends.min() <= stored) & (stored <= ends.max())


def _number(value: Any) -> Any:
    return int.from_bytes(value, "little") if isinstance(value, bytes) else value


def _looked_up(
    values: np.ndarray, table: Any, data: Any, may_be_negative: bool
) -> tuple[np.ndarray, Range, int]:
    """Apply a lookup table, and give the range that it maps and the bits of its entries.

    pydicom 3.0 keeps the index in the entries' type, where 4,096 places do not fit into 8 bits.
    """
    count, first, bits = table.LUTDescriptor
    count, first = count % 2**16 or 2**16, first % 2**16
    first -= 2**16 * (may_be_negative and first >= 2**15)
    if isinstance(entries := table.LUTData, bytes):
        word = "<u2" if data.file_meta.TransferSyntaxUID.is_little_endian else ">u2"
        entries = np.frombuffer(entries, word)
    entries = np.ravel(entries).astype("<u2")
    if len(entries) < count:  # entries of 8 bits may be packed two to a word
        entries = entries.view(np.uint8)
    entries, used = entries[:count], int(entries[:count].max()).bit_length()
    places = np.nan_to_num(np.rint(values.astype(np.float32)) - first).clip(0, count - 1)
    # Many tables say 16 bits and use 12.
    bits = bits if bits - 2 < used <= bits else max(used, 1)
    return entries[places.astype(np.int32)].astype(np.float32), (first, first + count - 1), bits
