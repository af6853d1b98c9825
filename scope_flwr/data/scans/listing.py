"""Decide whether a data set holds scans, and make one entry of the files of each."""

import os
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from scope_flwr.config.groups.run import SEGMENTATION
from scope_flwr.config.groups.scans import USUAL_VIEWS
from scope_flwr.data.catalog import Entry, Problem, note
from scope_flwr.data.images.decode import attempt
from scope_flwr.data.images.raw import Unreadable
from scope_flwr.data.images.rows import RowCursor
from scope_flwr.data.names import fold, some, sort_key
from scope_flwr.data.options import ReadingOptions
from scope_flwr.data.scans.choice import evenly
from scope_flwr.data.scans.geometry import are_parallel, count_places, stacked
from scope_flwr.data.scans.series import Slice, Sorted, planes_of, sort_into_series
from scope_flwr.data.scans.views import holds_scan
from scope_flwr.data.walk import NO_VOLUME_MASKS, SCAN_SUFFIXES, is_dicom
from scope_flwr.errors import ScopeError

KIND = "unclear-scans"
_PROBED = 32  # files, whose headers decide what a data set holds
_CLEAR_SERIES = 8  # slices


def as_scans(
    entries: list[Entry], options: ReadingOptions, problems: list[Problem]
) -> tuple[list[Entry], bool]:
    """Return an entry for each sample, and whether the samples are scans.

    They are if the settings say so, if at least half of the files each hold a scan, or if most
    are the slices of DICOM series that have one label each.

    Raises:
        ScopeError: for scans with `task=segmentation`.
    """
    if not (entries and options.reads_scans):
        return entries, False
    is_stated = bool(options.views) or any(entry.scan for entry in entries)
    is_known = is_stated or _share_of_scans(entries, options, is_stated) >= 0.5
    if is_known and options.task == SEGMENTATION:
        raise ScopeError(NO_VOLUME_MASKS)
    if not is_known and (options.task == SEGMENTATION or not _are_mostly_series(entries)):
        return entries, False
    if not options.group_pattern:
        entries = [_grouped(entry) for entry in entries]
    files = sort_into_series([entry for entry in entries if _is_dicom(entry)])
    if not is_known and _have_their_own_labels(files.series):
        message = "The slices of a DICOM series differ in their labels, so each is one image."
        problems.append(note(message))
        return entries, False
    scans = _gathered([entry for entry in entries if not _is_dicom(entry)], files, problems)
    if (options.views or 0) > 1 and len(scans) == len(entries) > 1:
        is_unsaid = not any(entry.scan or is_dicom(entry.path) for entry in entries)
        if is_unsaid and not _share_of_scans(entries, options, is_stated):
            message = (
                f"views={options.views} is for scans, and these {len(entries):,} files are single "
                "images. If a folder is one scan, name its level, as in layout=class/scan. If a "
                "column has each scan's id, give scan_column=NAME. If each image stands alone, "
                "give views=1."
            )
            problems.append(Problem("error", KIND, message))
    # What was said of the slices' folders no longer holds.
    problems[:] = [problem for problem in problems if problem.kind != "nested" or not files.series]
    joined = [len(scan.parts) for scan in scans if scan.parts]
    how = f", {len(joined):,} of them from {sum(joined):,} files" if joined else ""
    views = options.views or USUAL_VIEWS
    problems.append(note(f"Read {len(scans):,} scans{how}. The model sees {views} views of each."))
    return scans, True


def _share_of_scans(entries: Sequence[Entry], options: ReadingOptions, is_stated: bool) -> float:
    def is_scan(entry: Entry) -> bool:
        if entry.row < 0 and entry.path.lower().endswith(SCAN_SUFFIXES):
            return True
        source = cursor.fetch(entry.as_sample("", -1))
        return holds_scan(source, options.channels, is_stated)

    # Rows deep in a shard are slow to reach.
    step = 1 if entries[0].row >= 0 else -(-len(entries) // _PROBED)
    probed, cursor = entries[::step][:_PROBED], RowCursor()
    return sum(attempt("", partial(is_scan, entry)) is True for entry in probed) / len(probed)


def _is_dicom(entry: Entry) -> bool:
    return entry.row < 0 and is_dicom(entry.path)


def _are_mostly_series(entries: Sequence[Entry]) -> bool:
    """Say whether half of a few probed files lie among the slices of a series."""

    def is_in_series(place: int) -> bool:
        if not _is_dicom(entries[place]):
            return False
        near = entries[max(0, place - _PROBED) : place + _PROBED]
        stacks = map(planes_of, sort_into_series(list(filter(_is_dicom, near))).series)
        return any(planes and count_places(planes) >= _CLEAR_SERIES for planes in stacks)

    return sum(map(is_in_series, evenly(len(entries), 4))) >= 2


def _have_their_own_labels(series: Sequence[Sequence[Slice]]) -> bool:
    """Say whether the slices of any series differ in their labels, also across class folders."""
    labels = defaultdict(set)
    for one in (one for slices in series for one in slices):
        entry = one.entry
        labels[entry.domain, entry.group, one.series].add((fold(entry.label), entry.findings))
    return any(len(different) > 1 for different in labels.values())


def _grouped(entry: Entry) -> Entry:
    """Make a stated scan a group too, because it may turn out to hold several series."""
    if entry.group or not entry.scan:
        return entry
    return replace(entry, group=f"{entry.domain}/{entry.label}/{Path(entry.scan).name}")


def _gathered(others: list[Entry], files: Sorted, problems: list[Problem]) -> list[Entry]:
    scans, stated = [], defaultdict(list)
    for entry in others:
        if entry.scan and entry.row < 0 and not entry.path.lower().endswith(SCAN_SUFFIXES):
            stated[fold(entry.domain), entry.scan].append(entry)
        else:
            scans.append(entry)
    for members in stated.values():
        scans.append(_joined(sorted(members, key=lambda e: sort_key(e.path)), problems))
    for left_out, what in (
        (files.localisers, "localisers"),
        (files.extras, "single pictures beside their study's series"),
    ):
        if names := [entry.name for entry in left_out]:
            message = f"{len(names)} DICOM files are {what}, and are left out: {some(names, 3)}."
            problems.append(Problem("warning", "no-image", message))
    for series in files.series:
        scans.append(_joined([one.entry for one in series], problems))
    scans = _named_apart(scans)
    for series, scan in zip(files.series, scans[len(scans) - len(files.series) :], strict=True):
        problems += _check_places(series, scan.name)
    return sorted(scans + files.alone, key=lambda entry: (entry.path, entry.row))


def _joined(members: list[Entry], problems: list[Problem]) -> Entry:
    """Return the one entry of a scan's files, which is named after their folder."""
    first, parts = members[0], tuple(dict.fromkeys(entry.path for entry in members))
    if len(parts) == 1:
        return first
    name = os.path.commonpath([str(Path(entry.name).parent) for entry in members]) or "."
    if len({(fold(e.label), e.findings, e.split) for e in members}) > 1:
        message = (
            f"The files of one scan in {name}, such as {first.name}, differ in their labels or "
            "splits. Give them all the scan's, or read them as single images with views=0."
        )
        problems.append(Problem("error", KIND, message))
    return replace(first, name=name, parts=parts)


def _named_apart(scans: list[Entry]) -> list[Entry]:
    """Name scans that share a folder after a file of theirs as well."""
    counts = Counter(scan.name for scan in scans if scan.parts)
    return [
        replace(scan, name=f"{scan.name} (with {Path(scan.path).name})")
        if counts[scan.name] > 1
        else scan
        for scan in scans
    ]


def _check_places(series: list[Slice], name: str) -> list[Problem]:
    if (
        len(planes := planes_of(series)) < 2
        or count_places(planes) == 1
        or not are_parallel(planes)
    ):
        return []
    try:
        missing = stacked(planes).missing
    except Unreadable:  # Decoding names it, so that skip_bad_images can leave it out.
        return []
    message = (
        f"The series in {name} has gaps for {missing} more slices than its {len(series)}. The "
        "nearest slices stand in for them."
    )
    return [Problem("warning", "missing-slice", message)] if missing else []
