"""DICOM, through pydicom. No value from a header gets into a message, a log or a name."""

import functools
import logging
import warnings
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import IO, Any

import numpy as np

from scope_flwr.config.groups.reading import AUTO
from scope_flwr.data.catalog import Entry, Problem, note
from scope_flwr.data.form import Form
from scope_flwr.data.intensity import HOUNSFIELD, Raw, kind_of
from scope_flwr.data.names import some
from scope_flwr.data.walk import is_dicom

_GREYS = ("MONOCHROME1", "MONOCHROME2")
_LOSSLESS_JPEG = ("1.2.840.10008.1.2.4.57", "1.2.840.10008.1.2.4.70")
_BASELINE_JPEG, _EXTENDED_JPEG = "1.2.840.10008.1.2.4.50", "1.2.840.10008.1.2.4.51"


class Unreadable(Exception):
    """Its text is ours, and holds nothing of the file."""


def read_dicom(file: str | Path | IO[bytes], most_pixels: int) -> Raw:
    try:
        return _read(file, most_pixels)
    except (Unreadable, MemoryError, FileNotFoundError, PermissionError):
        raise
    except Exception as error:  # pydicom's messages quote the header
        raise Unreadable(f"it is a damaged DICOM file ({type(error).__name__})") from None


def with_patients(entries: Sequence[Entry], form: Form, problems: list[Problem]) -> list[Entry]:
    """Leave out DICOM files that are no images, and make each patient's images a group.

    A group is a number in the order of the files, so the id itself goes no further.
    """
    patients: dict[str, int] = {}
    found: dict[int, int] = {}
    others = set()
    for index, entry in enumerate(entries):
        if entry.row < 0 and is_dicom(entry.path) and (header := _header(entry.path)):
            is_image, patient = header
            if not is_image:
                others.add(index)
            elif patient and not entry.group:
                found[index] = patients.setdefault(patient, len(patients) + 1)
    if others:
        names = [entries[index].name for index in sorted(others)]
        message = f"{len(names)} DICOM files hold no image, and are left out: {some(names, 3)}."
        problems.append(Problem("warning", "no-image", message))
    if form.group_column != AUTO or form.group_pattern:
        found = {}
    by_domain = defaultdict(list)
    for index, number in found.items():
        by_domain[entries[index].domain].append(number)
    if same := [d for d, own in by_domain.items() if len(own) > 1 and len(set(own)) == 1]:
        found = {index: n for index, n in found.items() if entries[index].domain not in same}
        message = (
            f"All DICOM files of {some(same)} have one patient id, as after some anonymisers, so "
            "it is not used. Give the groups with layout=, group_pattern= or a table."
        )
        problems.append(Problem("warning", "ungrouped", message))
    if found:
        problems.append(note(f"Grouped {len(found)} DICOM images by their patient ids."))
    return [
        replace(entry, group=f"patient no. {found[index]}") if index in found else entry
        for index, entry in enumerate(entries)
        if index not in others
    ]


@functools.cache
def _pydicom() -> Any:
    import pydicom
    import pydicom.pixels

    # It would quote a header's faulty values.
    logging.getLogger("pydicom").disabled = True
    return pydicom


def _open(file: str | Path | IO[bytes], **options: Any) -> Any:
    warnings.filterwarnings("ignore", module="pydicom")
    return _pydicom().dcmread(file, force=True, **options)


def _header(path: str) -> tuple[bool, str] | None:
    """Whether it is an image, and whose. None for a damaged file, which decoding names later."""
    try:
        header = _open(
            path, stop_before_pixels=True, specific_tags=["PatientID", "Rows", "SOPClassUID"]
        )
        kind = header.SOPClassUID
        is_other = "Rows" not in header and "Storage" in kind.name and "Image" not in kind.name
        return not is_other, str(header.get("PatientID") or "").strip()
    except Exception:
        return None


def _read(file: str | Path | IO[bytes], most_pixels: int) -> Raw:
    pydicom, data = _pydicom(), _open(file, defer_size="1 MB")
    if "Rows" not in data or not any(f"{k}PixelData" in data for k in ("", "Float", "DoubleFloat")):
        raise Unreadable("it is no DICOM image, or is cut short before its pixels")
    if data.Rows * data.Columns > most_pixels:
        raise Unreadable(f"it has more pixels than the limit of {most_pixels:,}")
    if int(data.get("NumberOfFrames") or 1) > 1:
        raise Unreadable("it has several frames. Save the one to classify as a file of its own")
    if "TransferSyntaxUID" not in data.file_meta:  # as old scanners wrote it
        implicit, little = data.original_encoding
        uids = pydicom.uid
        explicit = uids.ExplicitVRLittleEndian if little else uids.ExplicitVRBigEndian
        data.file_meta.TransferSyntaxUID = uids.ImplicitVRLittleEndian if implicit else explicit
    values = _pixels(data)
    if data.PhotometricInterpretation == "PALETTE COLOR":
        values = pydicom.pixels.apply_color_lut(values, data)[..., :3]
        return Raw(values, own=(0, 255 if values.max() < 256 else 65535), is_plain=True)
    if data.PhotometricInterpretation not in _GREYS:
        return Raw(values, own=(0, 2**data.BitsStored - 1), is_plain=True)
    return _grey(values, data)


def _pixels(data: Any) -> np.ndarray:
    """Each compression gets one decoder. GDCM can end the process on a damaged file, so it gets
    only what no other library here reads.
    """
    pydicom, syntax = _pydicom(), data.file_meta.TransferSyntaxUID
    plugin = "gdcm" if syntax in _LOSSLESS_JPEG else "pillow" if syntax == _BASELINE_JPEG else ""
    if syntax in pydicom.uid.JPEGLSTransferSyntaxes:
        plugin = "pyjpegls"
    elif syntax in pydicom.uid.JPEG2000TransferSyntaxes:
        plugin = "pylibjpeg"
    elif syntax == _EXTENDED_JPEG:
        plugin = "pillow" if data.BitsStored == 8 else "pylibjpeg"
    try:
        decoder = pydicom.pixels.get_decoder(syntax)
    except NotImplementedError:
        raise Unreadable("its compression, such as a video's, is not read") from None
    if plugin == "gdcm" and "pylibjpeg" in decoder.available_plugins:
        plugin = "pylibjpeg"
    if syntax == _EXTENDED_JPEG and plugin not in decoder.available_plugins:
        raise Unreadable(
            "its compression, 12-bit lossy JPEG, needs `pip install pylibjpeg-libjpeg`"
        )
    return pydicom.pixels.pixel_array(data, index=0, decoding_plugin=plugin)


def _grey(stored: np.ndarray, data: Any) -> Raw:
    pixels, inverted = _pydicom().pixels, data.PhotometricInterpretation == "MONOCHROME1"
    # An enhanced object has these in its functional groups.
    for groups in ("SharedFunctionalGroupsSequence", "PerFrameFunctionalGroupsSequence"):
        for group in (data.get(groups) or [])[:1]:
            for name in ("PixelValueTransformationSequence", "FrameVOILUTSequence"):
                for item in (group.get(name) or [])[:1]:
                    data.update(item)
    slope, intercept = (data.get(name) for name in ("RescaleSlope", "RescaleIntercept"))
    slope, intercept = float(1 if slope in (None, "") else slope), float(intercept or 0)
    if data.get("ModalityLUTSequence"):
        values, bits = (
            pixels.apply_modality_lut(stored, data),
            data.ModalityLUTSequence[0].LUTDescriptor[2],
        )
        slope, intercept = 1, 0
    else:
        values, bits = stored.astype(np.float32) * slope + intercept, data.get("BitsStored", 32)
    is_ct = data.get("Modality") == "CT" and bits > 8
    raw = Raw(values, HOUNSFIELD if is_ct else kind_of(stored), inverted)
    centre, width = (np.ravel(data.get(key) or 0)[0] for key in ("WindowCenter", "WindowWidth"))
    centre, width, function = float(centre), float(width), data.get("VOILUTFunction") or "LINEAR"
    if width > 1 or (width > 0 and function != "LINEAR"):
        low = centre - width / 2
        own = (low, low + width - (function == "LINEAR"))  # PS3.3, C.11.2.1.2
        shown = (1 + np.tanh(2 * (values - centre) / width)) / 2 if function == "SIGMOID" else None
        return replace(raw, own=own, shown=shown)
    if data.get("VOILUTSequence"):
        entries, first, depth = data.VOILUTSequence[0].LUTDescriptor
        own = (first, first + (entries or 2**16) - 1)
        shown = pixels.apply_voi(np.rint(values).clip(*own).astype(np.int32), data)
        return replace(raw, own=own, shown=shown / (2**depth - 1))
    if bits < 16 and not is_ct and not data.PixelRepresentation:  # 16 says nothing of what is used
        return replace(raw, own=(intercept, intercept + slope * (2**bits - 1)))
    return raw
