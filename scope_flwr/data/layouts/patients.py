"""Patients that only the images' paths name, as in `train/patient00042/study1/view1.jpg`."""

import re
from dataclasses import replace

from scope_flwr.config.groups.reading import AUTO
from scope_flwr.data.catalog import Entry, Problem, note
from scope_flwr.data.options import Form

_PATIENT = re.compile(r"(?<![^/])(?:patient|subject)[ _-]?\d+(?=/)", re.IGNORECASE)


def with_patient_folders(entries: list[Entry], form: Form, problems: list[Problem]) -> list[Entry]:
    """Group the images by such folders, if every image is in one and nothing else groups them."""
    is_said = form.group_column != AUTO or form.group_pattern or any(e.group for e in entries)
    if is_said or not form.is_checked:
        return entries
    found = [_PATIENT.findall(entry.path)[-1:] for entry in entries]
    names = {name for own in found for name in own} - {entry.domain for entry in entries}
    if not all(found) or len(names) < 2:
        return entries
    problems.append(note(f"Folders such as {found[0][0]} are taken as patients."))
    # Each site may count its patients from 1.
    return [
        replace(entry, group=f"{entry.domain}/{name}")
        for entry, (name,) in zip(entries, found, strict=True)
    ]
