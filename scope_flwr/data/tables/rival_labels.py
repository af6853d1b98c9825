"""Check whether files that name the images, but were not read, say more than the folders do.

If so, the folders may be sites or scanners, and must not become the classes by default.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from pathlib import Path

from scope_flwr.data.catalog import Entry
from scope_flwr.data.layouts.plausible import why_unlikely
from scope_flwr.data.names import domain_of_table, fold, split_in, split_of
from scope_flwr.data.options import DEFAULT_OPTIONS, as_setting
from scope_flwr.data.tables.bookkeeping import CHECKSUM, is_no_label
from scope_flwr.data.tables.columns import Columns
from scope_flwr.data.tables.finding_cells import NO_VALUE
from scope_flwr.data.tables.locator import ImagesByName
from scope_flwr.data.tables.mentions import Mentions
from scope_flwr.data.tables.roles import named_roles
from scope_flwr.data.tables.table import TextTable

_MOST_OF_A_KIND = 20  # files that are looked into; more of one ending are data, and not tables
_ROW_AN_IMAGE = (0.8, 1.25)  # rows for each image, in a table that is about the images


def naming_column(table: TextTable, mentions: Mentions) -> int | None:
    """Return the first column that names the images, or None."""
    return next((n for n in range(len(table.header)) if mentions.are_in(table.column(n))), None)


def rival_columns(table: TextTable, paths: int, mentions: Mentions) -> list[int]:
    """Return the columns that could be labels, and that the images' folders do not explain.

    `paths` is the column that names the images.
    """
    images_named = [mentions.images_named(cell) for cell in table.column(paths)]
    images = [fitting[0] if len(fitting) == 1 else None for fitting in images_named]
    roles = named_roles(table.header, DEFAULT_OPTIONS)
    known = {paths, *(index for role, index in roles.items() if role != "label")}
    if _are_boxes(table, images):
        return []
    return [
        index
        for index in range(len(table.header))
        if index not in known
        and not (table.has_header and is_no_label(table.header[index]))
        and _could_be_labels(cells := table.column(index), mentions)
        and not _follows_folders(cells, images)
    ]


def rival_files(paths: Sequence[Path], mentions: Mentions) -> list[Path]:
    """Return those of the files that name the images, and say more of them than their names."""
    by_ending = defaultdict(list)
    for path in paths:
        by_ending[path.suffix.lower()].append(path)
    rivals, lists = [], {}
    folders = {fold(part) for entry in mentions.entries for part in (entry.domain, entry.label)}
    for path in (path for of_a_kind in by_ending.values() for path in of_a_kind[:_MOST_OF_A_KIND]):
        named, words = mentions.in_file(path)
        if words:
            rivals.append(path)
        elif named and not split_in(path.stem) and fold(domain_of_table(path)) not in folders:
            lists[path] = set(named)
    # Bare lists such as benign.txt and malignant.txt have the label in their own names.
    are_apart = sum(map(len, lists.values())) == len(set().union(*lists.values()))
    return rivals + (list(lists) if len(lists) > 1 and are_apart else [])


def _could_be_labels(cells: Sequence[str], mentions: Mentions) -> bool:
    values = set(cells) - NO_VALUE
    if all(map(split_of, values)) or all(map(CHECKSUM.fullmatch, values)):
        return False
    # A column that is blank for one class has one value. A column of images may be a class too.
    return 1 < len(set(cells)) < len(cells) or (len(values) > 1 and _are_images(values, mentions))


def _are_images(values: Collection[str], mentions: Mentions) -> bool:
    return not any(map(str.isdigit, values)) and mentions.are_in(list(values))


def _follows_folders(cells: Sequence[str], images: Sequence[Entry | None]) -> bool:
    """Say whether a column only renames the images' class folders, domains or splits."""
    for role in ("label", "domain", "split"):
        pairs = {
            (fold(getattr(image, role)), cell)
            for image, cell in zip(images, cells, strict=True)
            if image and getattr(image, role)
        }
        if (
            1
            < len(pairs)
            == len({folder for folder, _ in pairs})
            == len({cell for _, cell in pairs})
        ):
            return True
    return False


def _are_boxes(table: TextTable, images: Sequence[Entry | None]) -> bool:
    """Say whether a table has a box for each image of one class, as Tiny ImageNet's have."""
    if len(table.header) != 5 or len({image.label for image in images if image}) != 1:
        return False
    columns = [table.column(index) for index in range(1, 5)]
    are_numbers = all(cell.isdigit() for cells in columns for cell in cells)
    return are_numbers and all(max(map(int, cells)) > 1 for cells in columns[2:])


def may_hold_labels(table: TextTable, by_folder: Sequence[Entry], stems: ImagesByName) -> bool:
    """Say whether a table is about these images, and could label them unlike their folders."""
    columns, roles = Columns(table, DEFAULT_OPTIONS), named_roles(table.header, DEFAULT_OPTIONS)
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
    roles = named_roles(table.header, DEFAULT_OPTIONS)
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
        as_scans = as_setting("scan_column", table.header[index])
        return f" Its rows seem to name folders: give {given}, or {as_scans} if each is one scan."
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
