"""DICOM files, through pydicom. No value from a header gets into a message, a log or a name."""

import functools
import logging
import re
import warnings
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np

from scope_flwr.data.images.raw import SEVERAL_FRAMES, Raw, Unreadable, check_pixel_count
from scope_flwr.data.walk import DICOM_SUFFIXES

_LOSSLESS_JPEG = ("1.2.840.10008.1.2.4.57", "1.2.840.10008.1.2.4.70")
_BASELINE_JPEG, _EXTENDED_JPEG = "1.2.840.10008.1.2.4.50", "1.2.840.10008.1.2.4.51"
# The standard's classes of image, by their names.
_IMAGES = re.compile("Image Storage|(Parametric|Thickness|Topography) Map|US Volume|B-scan Volume")
# Siemens' CSA files, and Philips' spectra, series data and exam cards. Some of them have rows.
_MAKERS_DATA = ("1.3.12.2.1107.5.9.1", "1.3.46.670589.11.0.0.12.")


class Header(NamedTuple):
    """What a DICOM header says about grouping. The ids must never reach a message or a name."""

    is_image: bool
    patient: str
    study: str


def read_dicom(
    file: str | Path | IO[bytes], meaning: Callable[[np.ndarray, Any], Raw], any_class: bool = False
) -> Raw:
    """Decode a file of one frame, and pass its stored values and its header to `meaning`.

    Raises:
        Unreadable: if it is damaged, has several frames, or, without `any_class`, is no image.
    """
    with quietly():
        data = _open(file, defer_size="1 MB")
        if not any_class:
            check_is_image(data)
        return meaning(_stored_values(data), data)


def has_mark(start: bytes, name: str) -> bool:
    """Say by a file's first 132 bytes whether it is DICOM."""
    # Old files lack the mark, and begin with an element of group 2 or 8.
    is_old = name.lower().endswith(DICOM_SUFFIXES) and start[:2] in (b"\2\0", b"\10\0", b"\0\10")
    return start[128:132] == b"DICM" or is_old


@contextmanager
def quietly() -> Iterator[None]:
    """Turn pydicom's errors, which quote the header, into one that names only their type."""
    try:
        yield
    except (Unreadable, MemoryError, FileNotFoundError, PermissionError):
        raise
    except Exception as error:
        raise Unreadable(f"it is a damaged DICOM file ({type(error).__name__})") from None


def whole_header(file: str | IO[bytes]) -> Any:
    """Read all of a file but its pixels. Call it inside `quietly`."""
    return _open(file, stop_before_pixels=True)


def check_is_image(header: Any) -> None:
    """Refuse a DICOM object that is no image."""
    if not _is_image(header):
        raise Unreadable("it is a DICOM object that is no image, such as a dose or a report")


def frames(
    file: IO[bytes], header: Any, places: Sequence[int]
) -> Generator[np.ndarray, None, None]:
    """Yield the stored values of some frames, without loading the others where that can be."""
    file.seek(0)
    source, syntax = file, header.file_meta.get("TransferSyntaxUID")
    if syntax is None or (syntax.is_transfer_syntax and syntax.is_deflated):
        source = header = _with_syntax(_open(file))
    plugin = _plugin(header)
    yield from _pydicom().pixels.iter_pixels(source, indices=places, decoding_plugin=plugin)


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


def read_header(path: str, is_earlier: bool) -> Header | None:
    """Read a file's header, or return None if it is damaged, which decoding reports later.

    With `is_earlier`, images are told from other objects as release 0.2.0 did it.
    """
    try:
        tags = ["PatientID", "StudyInstanceUID", "Rows", "SOPClassUID"]
        header = _open(path, stop_before_pixels=True, specific_tags=tags)
        if is_earlier:
            name = header.SOPClassUID.name
            is_image = "Rows" in header or "Storage" not in name or "Image" in name
        else:
            is_image = _is_image(header)
        patient, study = (str(header.get(tag) or "").strip() for tag in tags[:2])
        return Header(is_image, patient, study)
    except Exception:
        return None


def _is_image(header: Any) -> bool:
    """Tell an image by its SOP class, because doses and segmentations have pixels too.

    A file that names no class counts as an image, so that it is read, or named as damaged.
    """
    kind = header.get("SOPClassUID") or header.file_meta.get("MediaStorageSOPClassUID")
    if not kind:
        return True
    if kind.is_private:
        return "Rows" in header and not kind.startswith(_MAKERS_DATA)
    return "Storage" not in kind.name or bool(_IMAGES.search(kind.name))


def _stored_values(data: Any) -> np.ndarray:
    if "Rows" not in data or not any(f"{k}PixelData" in data for k in ("", "Float", "DoubleFloat")):
        raise Unreadable("it is no DICOM image, or is cut short before its pixels")
    check_pixel_count(data.Rows * data.Columns)
    if int(data.get("NumberOfFrames") or 1) > 1:
        raise Unreadable(SEVERAL_FRAMES)
    plugin = _plugin(_with_syntax(data))
    return _pydicom().pixels.pixel_array(data, index=0, decoding_plugin=plugin)


def _with_syntax(data: Any) -> Any:
    if "TransferSyntaxUID" not in data.file_meta:  # as old scanners wrote it
        implicit, little = data.original_encoding
        uids = _pydicom().uid
        explicit = uids.ExplicitVRLittleEndian if little else uids.ExplicitVRBigEndian
        data.file_meta.TransferSyntaxUID = uids.ImplicitVRLittleEndian if implicit else explicit
    return data


def _plugin(data: Any) -> str:
    """Name the one fixed decoder for the file's compression.

    GDCM can end the process on a damaged file, so it gets only what no other library here reads.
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
    return plugin
