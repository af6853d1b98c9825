"""Tell which images are one patient's, from folders such as `patient042` or from DICOM headers."""

import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

from scope_flwr.config.groups.reading import AUTO
from scope_flwr.data.catalog import Entry, Problem, note
from scope_flwr.data.images.dicom import Header, read_header
from scope_flwr.data.names import some
from scope_flwr.data.options import ReadingOptions
from scope_flwr.data.walk import is_dicom

_PATIENT = re.compile(r"(?<![^/])(?:patient|subject)[ _-]?\d+(?=/)", re.IGNORECASE)
_PLACEHOLDER = re.compile(
    r"(anon|anonym(ous|i[sz]ed)?|deid(entified)?|unknown|no|default|dummy|test|removed|redacted)?"
    r"(patient|pat|subject)?(id)?|none|null|na|n?oname|empty|blank|x+|00+|123456(78?9?)?"
)
_MANY_STUDIES = 8


def grouped_by_folder(
    entries: list[Entry], options: ReadingOptions, problems: list[Problem]
) -> list[Entry]:
    """Group images by folders such as `patient042`, if all are in one and have no other group."""
    is_said = options.group_column != AUTO or options.group_pattern or any(e.group for e in entries)
    if is_said or not options.rules.groups_by_folder:
        return entries
    folders = [_PATIENT.findall(entry.path)[-1:] for entry in entries]
    names = {name for folder in folders for name in folder} - {entry.domain for entry in entries}
    if not all(folders) or len(names) < 2:
        return entries
    problems.append(note(f"Folders such as {folders[0][0]} are taken as patients."))
    # Each site may count its patients from 1.
    return [
        replace(entry, group=f"{entry.domain}/{name}")
        for entry, (name,) in zip(entries, folders, strict=True)
    ]


def grouped_by_dicom_header(
    entries: Sequence[Entry], options: ReadingOptions, problems: list[Problem]
) -> list[Entry]:
    """Leave out DICOM files that are no images, and make each patient's images a group.

    A group is a number in the order of the files, so the id itself goes no further.
    """
    is_earlier = not options.rules.doubts_dicom_headers
    headers = {
        index: header
        for index, entry in enumerate(entries)
        if entry.row < 0
        and is_dicom(entry.path)
        and (header := read_header(entry.path, is_earlier))
    }
    if others := {index for index, header in headers.items() if not header.is_image}:
        names = [entries[index].name for index in sorted(others)]
        message = f"{len(names)} DICOM files hold no image, and are left out: {some(names, 3)}."
        problems.append(Problem("warning", "no-image", message))
    headers = {n: kept for n, kept in headers.items() if kept.is_image and not entries[n].group}
    if options.group_column != AUTO or options.group_pattern:
        headers = {}
    groups = _groups(entries, headers, is_earlier, problems)
    return [
        replace(entry, group=groups[index]) if index in groups else entry
        for index, entry in enumerate(entries)
        if index not in others
    ]


def _groups(
    entries: Sequence[Entry],
    headers: Mapping[int, Header],
    is_earlier: bool,
    problems: list[Problem],
) -> dict[int, str]:
    """Name the group of each image that has one. Where an id is no patient's, the study counts."""
    by_domain = defaultdict(list)
    for index, header in headers.items():
        by_domain[entries[index].domain].append(header)
    false = {domain: _false_ids(held, is_earlier) for domain, held in by_domain.items()}
    studies = {domain: {header.study for header in held} for domain, held in by_domain.items()}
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
    if domains := [domain for domain, ids in false.items() if ids]:
        message = (
            f"DICOM files of {some(domains)} have one patient id for many people, as after some "
            "anonymisers, so it is not used. A study's images still stay together. Give the "
            "patients with layout=, group_pattern= or a table."
        )
        problems.append(Problem("warning", "ungrouped", message))
    for word, count in Counter(group.split()[0] for group in groups.values()).items():
        problems.append(note(f"Grouped {count} DICOM images by their {word} ids."))
    return groups


def _false_ids(headers: Sequence[Header], is_earlier: bool) -> set[str]:
    """Return the patient ids of one domain that stand for no one patient.

    Such an id is the only one there, or is a word such as "Anonymous", or has most of the studies.
    """
    counts = Counter(header.patient for header in headers if header.patient)
    if len(counts) == 1 and counts.total() > 1:
        return set(counts)
    if is_earlier:
        return set()
    studies = Counter(patient for patient, _ in {(one.patient, one.study) for one in headers})
    return {
        patient
        for patient in counts
        if _PLACEHOLDER.fullmatch(re.sub(r"[\W_]", "", patient.lower()))
        or studies[patient] >= max(_MANY_STUDIES, 0.75 * studies.total())
    }
