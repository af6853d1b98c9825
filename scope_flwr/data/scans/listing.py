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
from scope_flwr.data.options import Form
from scope_flwr.data.scans.geometry import count_places, stacked
from scope_flwr.data.scans.series import Slice, planes_of, sort_into_series
from scope_flwr.data.scans.views import holds_scan
from scope_flwr.data.walk import NO_VOLUME_MASKS, SCAN_SUFFIXES, is_dicom
from scope_flwr.errors import ScopeError

KIND = "unclear-scans"
_PROBED = 32  # files, whose headers decide what a data set holds
_CLEAR_SERIES = 8  # slices


def as_scans(
    entries: list[Entry], options: Form, problems: list[Problem]
) -> tuple[list[Entry], bool]:
    """Return an entry for each sample, and whether the samples are scans.

    They are if the settings say so, or if at least half of the files each hold a scan.

    Raises:
        ScopeError: for scans with `task=segmentation`.
    """
    if not (entries and options.reads_scans):
        return entries, False
    is_stated = bool(options.views) or any(entry.scan for entry in entries)
    if not is_stated and _share_of_scans(entries, options, is_stated) < 0.5:
        problems += _unread_series(entries) if options.task != SEGMENTATION else []
        return entries, False
    if options.task == SEGMENTATION:
        raise ScopeError(NO_VOLUME_MASKS)
    scans = _gathered(entries, problems)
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
    joined = [len(scan.parts) for scan in scans if scan.parts]
    how = f", {len(joined):,} of them from {sum(joined):,} files" if joined else ""
    views = options.views or USUAL_VIEWS
    problems.append(note(f"Read {len(scans):,} scans{how}. The model sees {views} views of each."))
    return scans, True


def _share_of_scans(entries: Sequence[Entry], options: Form, is_stated: bool) -> float:
    def is_scan(entry: Entry) -> bool:
        if entry.row < 0 and entry.path.lower().endswith(SCAN_SUFFIXES):
            return True
        source = cursor.fetch(entry.as_sample("", -1))
        return holds_scan(source, options.channels, is_stated)

    # Rows deep in a shard are slow to reach.
    step = 1 if entries[0].row >= 0 else -(-len(entries) // _PROBED)
    probed, cursor = entries[::step][:_PROBED], RowCursor()
    return sum(attempt("", partial(is_scan, entry)) is True for entry in probed) / len(probed)


def _unread_series(entries: Sequence[Entry]) -> list[Problem]:
    """Warn if the single images are the slices of DICOM series."""
    middle = entries[len(entries) // 2]
    if middle.row >= 0 or not is_dicom(middle.path):
        return []
    folder = os.path.dirname(middle.path)  # noqa: PTH120 - much faster, for many files
    beside = [entry for entry in entries if os.path.dirname(entry.path) == folder]  # noqa: PTH120
    series = sort_into_series(beside[: 4 * _PROBED]).series
    if not any(len(planes_of(one)) >= _CLEAR_SERIES for one in series):
        return []
    message = (
        f"The DICOM files, such as those in {folder}, are slices of series, and each is read as "
        f"an image of its own. If a label is a whole scan's, give views={USUAL_VIEWS}."
    )
    return [Problem("warning", "series", message)]


def _gathered(entries: list[Entry], problems: list[Problem]) -> list[Entry]:
    scans, dicoms, stated = [], [], defaultdict(list)
    for entry in entries:
        if entry.scan and not entry.group:  # The id may yet turn out to hold several series.
            entry = replace(entry, group=f"{entry.domain}/{entry.label}/{Path(entry.scan).name}")
        if entry.row < 0 and is_dicom(entry.path):
            dicoms.append(entry)
        elif entry.scan and entry.row < 0 and not entry.path.lower().endswith(SCAN_SUFFIXES):
            stated[fold(entry.domain), entry.scan].append(entry)
        else:
            scans.append(entry)
    for members in stated.values():
        scans.append(_joined(sorted(members, key=lambda e: sort_key(e.path)), problems))
    files = sort_into_series(dicoms)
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
            "splits. Give them all the scan's, or read them as single images."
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
    if len(planes := planes_of(series)) < 2 or count_places(planes) == 1:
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
