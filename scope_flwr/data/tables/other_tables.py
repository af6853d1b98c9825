"""Decide whether the folders may be read in the place of a table that was not understood."""

import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from scope_flwr.data.catalog import Entry
from scope_flwr.data.layouts.plausible import why_unlikely
from scope_flwr.data.names import fold
from scope_flwr.data.options import UNSTATED, as_setting
from scope_flwr.data.tables.columns import Columns
from scope_flwr.data.tables.locator import ImagesByName
from scope_flwr.data.tables.roles import named_roles
from scope_flwr.data.tables.table import TextTable

_ROW_AN_IMAGE = (0.8, 1.25)


def may_hold_labels(table: TextTable, by_folder: Sequence[Entry], stems: ImagesByName) -> bool:
    """Say whether a table is about these images, and could label them unlike their folders."""
    columns, roles = Columns(table, UNSTATED), named_roles(table.header, UNSTATED)
    labels = {Path(entry.path): entry.label for entry in by_folder}
    classes = {fold(label) for label in labels.values()} - {""}
    if "label" in roles and classes and {fold(c) for c in table.column(roles["label"])} <= classes:
        return False
    if not classes or why_unlikely([entry for entry in by_folder if entry.label]):
        return bool(columns.categorical())
    for index in columns.free():
        if stems.are_named_by(cells := table.column(index)):
            columns.used["path"] = [index]
            files = [stems.files(cell.replace("\\", "/")) for cell in cells]
            folder_labels = [labels.get(named[0], "") if len(named) == 1 else "" for named in files]
            likely = [roles["label"]] if "label" in roles else columns.categorical()
            others = list(map(table.column, likely))
            one_class = len(set(folder_labels) - {""}) == 1 < len(classes)
            return (
                bool(others) and not one_class and not any(_agree(folder_labels, o) for o in others)
            )
    if folder_column(table, by_folder) is not None:
        return True
    rows = len(table.rows) / len(labels)
    fits = _ROW_AN_IMAGE[0] <= rows <= _ROW_AN_IMAGE[1] or ("label" in roles and rows > 0.5)
    return fits and bool(columns.categorical())


def folder_column(table: TextTable, by_folder: Sequence[Entry]) -> int | None:
    """Return the column that names the would-be class folders, if each row is a patient."""
    names = {fold(entry.label) for entry in by_folder} | {fold(e.domain) for e in by_folder}
    roles = named_roles(table.header, UNSTATED)
    for index in range(len(table.header)):
        values = set(map(fold, table.column(index)))
        has_labels = roles.get("group") == index or roles.get("label", index) != index
        if has_labels and len(values) > 1 and 2 * len(values & names) > len(values):
            labels = table.column(roles["label"]) if "label" in roles else []
            if len(set(labels)) < len(values):  # else it only gives the classes' other names
                return index
    return None


def path_advice(table: TextTable, by_folder: Sequence[Entry]) -> str:
    """Return a sentence that suggests a `path_column` for the table, or ""."""
    if (index := folder_column(table, by_folder)) is not None:
        given = as_setting("path_column", table.header[index])
        return f" Its rows seem to name folders: give {given}."
    if pattern := _name_pattern(table, [Path(entry.path).stem for entry in by_folder]):
        return f" The files' names seem to follow {as_setting('path_column', pattern)}."
    return ""


def _name_pattern(table: TextTable, stems: Sequence[str]) -> str:
    """Build a pattern for `path_column`, if each varying word of the names is one column's."""
    words = [re.split(r"([_.-])", stem) for stem in stems]
    if len(set(map(len, words))) != 1:
        return ""
    columns = [(Counter(table.column(n)), name) for n, name in enumerate(table.header)]
    parts = []
    for values in map(Counter, zip(*words, strict=True)):
        fitting = [f"{{{name}}}" for cells, name in columns if cells == values]
        if len(values) > 1 and len(fitting) != 1:
            return ""
        parts.append(fitting[0] if len(values) > 1 else next(iter(values)))
    return "".join(parts)


def _agree(first: Sequence[str], second: Sequence[str]) -> bool:
    pairs = {(one, other) for one, other in zip(first, second, strict=True) if one}
    return 0 < len(pairs) == len({one for one, _ in pairs}) == len({other for _, other in pairs})
