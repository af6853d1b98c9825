"""DICOM files, through pydicom. No value from a header gets into a message, a log or a name."""

import functools
import logging
import re
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np

from scope_flwr.config.groups.data import PIXEL_RULE
from scope_flwr.config.groups.reading import AUTO
from scope_flwr.data.catalog import Entry, Problem, note
from scope_flwr.data.images.raw import Raw, Unreadable, check_pixel_count
from scope_flwr.data.names import some
from scope_flwr.data.options import Form
from scope_flwr.data.walk import is_dicom

_LOSSLESS_JPEG = ("1.2.840.10008.1.2.4.57", "1.2.840.10008.1.2.4.70")
_BASELINE_JPEG, _EXTENDED_JPEG = "1.2.840.10008.1.2.4.50", "1.2.840.10008.1.2.4.51"
# The standard's classes of image, by their names.
_IMAGES = re.compile("Image Storage|(Parametric|Thickness|Topography) Map|US Volume|B-scan Volume")
# Siemens' CSA files, and Philips' spectra, series data and exam cards. Some of them have rows.
_MAKERS_DATA = ("1.3.12.2.1107.5.9.1", "1.3.46.670589.11.0.0.12.")
_PLACEHOLDER = re.compile(
    r"(anon|anonym(ous|i[sz]ed)?|deid(entified)?|unknown|no|default|dummy|test|removed|redacted)?"
    r"(patient|pat|subject)?(id)?|none|null|na|n?oname|empty|blank|x+|00+|123456(78?9?)?"
)
_MANY_STUDIES = 8


class _Header(NamedTuple):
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
    try:
        data = _open(file, defer_size="1 MB")
        if not any_class and not _is_image(data):
            raise Unreadable("it is a DICOM object that is no image, such as a dose or a report")
        return meaning(_stored_values(data), data)
    except (Unreadable, MemoryError, FileNotFoundError, PermissionError):
        raise
    except Exception as error:  # pydicom's messages quote the header
        raise Unreadable(f"it is a damaged DICOM file ({type(error).__name__})") from None


def with_patients(entries: Sequence[Entry], form: Form, problems: list[Problem]) -> list[Entry]:
    """Leave out DICOM files that are no images, and make each patient's images a group.

    A group is a number in the order of the files, so the id itself goes no further.
    """
    is_earlier = form.pixel_rule < PIXEL_RULE  # a stored run keeps its images and its split
    headers = {
        index: header
        for index, entry in enumerate(entries)
        if entry.row < 0 and is_dicom(entry.path) and (header := _header(entry.path, is_earlier))
    }
    if others := {index for index, header in headers.items() if not header.is_image}:
        names = [entries[index].name for index in sorted(others)]
        message = f"{len(names)} DICOM files hold no image, and are left out: {some(names, 3)}."
        problems.append(Problem("warning", "no-image", message))
    headers = {n: own for n, own in headers.items() if own.is_image and not entries[n].group}
    if form.group_column != AUTO or form.group_pattern:
        headers = {}
    groups = _groups(entries, headers, is_earlier, problems)
    return [
        replace(entry, group=groups[index]) if index in groups else entry
        for index, entry in enumerate(entries)
        if index not in others
    ]


def _groups(
    entries: Sequence[Entry],
    headers: Mapping[int, _Header],
    is_earlier: bool,
    problems: list[Problem],
) -> dict[int, str]:
    """Name the group of each image that has one. Where an id is no patient's, the study counts."""
    by_domain = defaultdict(list)
    for index, header in headers.items():
        by_domain[entries[index].domain].append(header)
    false = {domain: _false_ids(own, is_earlier) for domain, own in by_domain.items()}
    studies = {domain: {header.study for header in own} for domain, own in by_domain.items()}
    numbers: dict[str, dict[str, int]] = {"patient": {}, "study": {}}
    groups = {}
    for index, (_, patient, study) in headers.items():
        domain = entries[index].domain
        number = patient and numbers["patient"].setdefault(patient, len(numbers["patient"]) + 1)
        if patient and patient not in false[domain]:
            groups[index] = f"patient no. {number}"
        elif study and len(studies[domain]) > 1 and not is_earlier:
            number = numbers["study"].setdefault(study, len(numbers["study"]) + 1)
            groups[index] = f"study no. {number}"
    if domains := [domain for domain, own in false.items() if own]:
        message = (
            f"DICOM files of {some(domains)} have one patient id for many people, as after some "
            "anonymisers, so it is not used. A study's images still stay together. Give the "
            "patients with layout=, group_pattern= or a table."
        )
        problems.append(Problem("warning", "ungrouped", message))
    for word, count in Counter(group.split()[0] for group in groups.values()).items():
        problems.append(note(f"Grouped {count} DICOM images by their {word} ids."))
    return groups


def _false_ids(headers: Sequence[_Header], is_earlier: bool) -> set[str]:
    """The patient ids of one domain that stand for no one patient.

    Such an id is the only one there, or is a word such as "Anonymous", or has most of the studies.
    """
    counts = Counter(header.patient for header in headers if header.patient)
    if len(counts) == 1 and counts.total() > 1:
        return set(counts)
    if is_earlier:
        return set()
    studies = Counter(patient for patient, _ in {(own.patient, own.study) for own in headers})
    return {
        patient
        for patient in counts
        if _PLACEHOLDER.fullmatch(re.sub(r"[\W_]", "", patient.lower()))
        or studies[patient] >= max(_MANY_STUDIES, 0.75 * studies.total())
    }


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


def _header(path: str, is_earlier: bool) -> _Header | None:
    """None for a damaged file, which decoding names later."""
    try:
        tags = ["PatientID", "StudyInstanceUID", "Rows", "SOPClassUID"]
        header = _open(path, stop_before_pixels=True, specific_tags=tags)
        if is_earlier:
            name = header.SOPClassUID.name
            is_image = "Rows" in header or "Storage" not in name or "Image" in name
        else:
            is_image = _is_image(header)
        patient, study = (str(header.get(tag) or "").strip() for tag in tags[:2])
        return _Header(is_image, patient, study)
    except Exception:
        return None


def _is_image(header: Any) -> bool:
    """By its SOP class, for doses and segmentations have pixels too.

    A file that names no class counts as an image, so that it is read, or named as damaged.
    """
    kind = header.get("SOPClassUID") or header.file_meta.get("MediaStorageSOPClassUID")
    if not kind:
        return True
    if kind.is_private:
        return "Rows" in header and not kind.startswith(_MAKERS_DATA)
    return "Storage" not in kind.name or bool(_IMAGES.search(kind.name))


def _stored_values(data: Any) -> np.ndarray:
    pydicom = _pydicom()
    if "Rows" not in data or not any(f"{k}PixelData" in data for k in ("", "Float", "DoubleFloat")):
        raise Unreadable("it is no DICOM image, or is cut short before its pixels")
    check_pixel_count(data.Rows * data.Columns)
    if int(data.get("NumberOfFrames") or 1) > 1:
        raise Unreadable("it has several frames. Save the one to classify as a file of its own")
    if "TransferSyntaxUID" not in data.file_meta:  # as old scanners wrote it
        implicit, little = data.original_encoding
        uids = pydicom.uid
        explicit = uids.ExplicitVRLittleEndian if little else uids.ExplicitVRBigEndian
        data.file_meta.TransferSyntaxUID = uids.ImplicitVRLittleEndian if implicit else explicit
    return _pixels(data)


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
