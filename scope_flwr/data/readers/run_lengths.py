"""A table whose cells hold masks as run lengths, as Kaggle's competitions have them."""

import csv
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from scope_flwr.config.groups.reading import AUTO
from scope_flwr.config.groups.run import CLASSIFICATION
from scope_flwr.data.catalog import Problem, note
from scope_flwr.data.layouts.mask_places import domains_of, is_plain_in_export
from scope_flwr.data.masks.drawings import Drawing, Shape
from scope_flwr.data.masks.shapes import are_relative, run_pairs, table_runs
from scope_flwr.data.names import fold, split_of_table
from scope_flwr.data.options import ReadingOptions, as_setting
from scope_flwr.data.readers.annotations import (
    Annotated,
    AnnotationReader,
    Export,
    files_ending,
    numbered,
)
from scope_flwr.data.readers.base import DataSource
from scope_flwr.data.tables.columns import Columns
from scope_flwr.data.tables.finding_cells import NO_VALUE
from scope_flwr.data.tables.manifest import Manifest
from scope_flwr.data.tables.roles import candidates
from scope_flwr.data.tables.table import TextTable, read_tables
from scope_flwr.data.text import MOST_TABLE_BYTES
from scope_flwr.data.walk import IMAGE_SUFFIXES, WORKBOOK_SUFFIXES
from scope_flwr.errors import ScopeError

_MASKS = re.compile(r"rle|encod|runlength|mask|segment|annotation|pixels")
_CLASSES = re.compile(r"(class|label|category)(id|name)?|celltype|organ")
_RUNS = re.compile(r"\[?\s*\d+[\s,]+\d+[\d\s,]*\]?")
_EMPTY = NO_VALUE | {"-1", "-", "[]"}
# An id such as `0a1b.jpg_3` names an image and a class.
_WITH_CLASS = re.compile(rf"(.+(?:{'|'.join(map(re.escape, IMAGE_SUFFIXES))}))_(.+)", re.IGNORECASE)
_EXCEL_CELL = 32767  # characters, after which Excel cuts a cell off


class RunLengthTables(AnnotationReader):
    """Reads a row for each image, or for each object or class in it. `-1` or a blank is none."""

    name = "run-length masks"
    key = "run_lengths"
    lists_images = True

    def find(self, source: DataSource) -> list[Path]:
        files = []
        for path in files_ending(source, (".csv", ".tsv", *WORKBOOK_SUFFIXES)):
            with suppress(ScopeError):  # The reader of manifests reports a damaged table.
                files += [path] * bool(_tables(path, source.options))
        return [path for path in files if "submission" not in fold(path.stem)]

    def annotated(self, files: list[Path], export: Export) -> Iterator[Annotated]:
        tables = [table for file in files for table in _tables(file, export.options)]
        manifests = [_manifest(_with_classes(table), export) for table in tables]
        convention = _convention([manifest.columns for manifest in manifests], export)
        domains = domains_of(export.source.folder, (f.parent for f in files), is_plain_in_export)
        for manifest in manifests:
            yield from _read(manifest, convention, domains[manifest.table.path.parent], export)


def _tables(path: Path, options: ReadingOptions) -> list[TextTable]:
    """Return the file's tables that have run lengths."""
    limit = csv.field_size_limit(MOST_TABLE_BYTES)  # One mask may take megabytes.
    try:
        return [table for table in read_tables(path, options) if _mask_columns(table, options)]
    finally:
        csv.field_size_limit(limit)


def _mask_columns(table: TextTable, options: ReadingOptions) -> list[int]:
    fitting, stated = [], options.mask_column
    for index, name in enumerate(map(fold, table.header)):
        if _MASKS.search(name) and "box" not in name if stated == AUTO else name == fold(stated):
            cells = [cell for cell in table.column(index) if cell not in _EMPTY][:50]
            are_runs = 2 * sum(bool(_RUNS.fullmatch(cell)) for cell in cells) > len(cells)
            fitting += [index] * (are_runs or (name == "encodedpixels" and bool(table.rows)))
    return fitting


def _with_classes(table: TextTable) -> TextTable:
    """Split a first column such as `ImageId_ClassId` in two."""
    matches = [_WITH_CLASS.fullmatch(row[0]) for row in table.rows]
    if not all(matches) or table.rows[0][0].lower().endswith(IMAGE_SUFFIXES):
        return table
    rows = [[*m.groups(), *row[1:]] for m, row in zip(matches, table.rows, strict=True) if m]
    return replace(table, header=["image", "class", *table.header[1:]], rows=rows)


def _manifest(table: TextTable, export: Export) -> Manifest:
    """Choose the columns of the masks. A column `id` names the images, if no other clearly does."""
    options = export.options
    if options.path_column == AUTO and not candidates("path", table.header, options):
        options = replace(options, path_column="id" if "id" in map(fold, table.header) else AUTO)
    manifest = Manifest(table, options, export.by_name)
    _choose_masks(manifest.columns)
    return manifest


def _choose_masks(columns: Columns) -> None:
    """Choose the column of run lengths, and that of their classes if there is one."""
    table, options = columns.table, columns.options
    masks = columns.used["mask"] = _mask_columns(table, options)
    if len(masks) > 1:
        choices = " or ".join(as_setting("mask_column", table.header[index]) for index in masks)
        raise columns.unclear("has several columns of run lengths", f"Give {choices}.")
    if options.label_column != AUTO:
        as_classes = Columns(table, replace(options, task=CLASSIFICATION))
        as_classes.choose("label")
        columns.used |= as_classes.used
        return
    named = [index for index in columns.free() if _CLASSES.fullmatch(fold(table.header[index]))]
    combinations = {tuple(row[index] for index in named) for row in table.rows}
    if any(len(set(table.column(index))) < len(combinations) for index in named):
        choices = " or ".join(as_setting("label_column", table.header[index]) for index in named)
        raise columns.unclear("has several columns that could be the classes", f"Give {choices}.")
    if named:  # They all say the same, and names say it better than numbers.
        columns.used["label"] = [min(named, key=lambda index: table.rows[0][index].isdecimal())]


def _convention(tables: list[Columns], export: Export) -> str:
    """Return the setting `run_lengths`, which only SIIM-ACR's own form can do without.

    Nothing in the numbers says whether they run down the columns or along the rows.
    """
    if export.options.run_lengths != AUTO:
        return export.options.run_lengths
    cells = []
    for columns in tables:
        for cell in [c for c in columns.table.column(columns.used["mask"][0]) if c not in _EMPTY][
            :200
        ]:
            with suppress(ValueError):  # It is reported with its image.
                cells += [(are_relative(cell), *run_pairs(cell))]
    table, (index,) = tables[0].table, tables[0].used["mask"]
    is_relative = 2 * sum(one[0] for one in cells) > sum(len(one[1]) > 1 for one in cells)
    if not cells or (is_relative and fold(table.header[index]) == "encodedpixels"):
        message = "Runs go down the columns, each counted from the end of the last, as SIIM-ACR's."
        export.problems += [note(message)] * bool(cells)
        return "columns_relative"
    from_zero = any(starts.min() == 0 for _, starts, _ in cells)
    start = "relative" if is_relative else "from_0" if from_zero else "from_1"
    advice = " If the first pixel is 0, write from_0 for from_1." * (start == "from_1")
    raise ScopeError(
        f"{table} has masks as run lengths in '{table.header[index]}', and does not say how they "
        f"run. Give run_lengths=columns_{start} if they go down the columns, as in most Kaggle "
        f"competitions, or run_lengths=rows_{start} if along the rows.{advice} Then look at "
        "them with `scope-flwr data --preview FOLDER`."
    )


def _read(manifest: Manifest, convention: str, domain: str, export: Export) -> Iterator[Annotated]:
    table, columns, written = manifest.table, manifest.columns, manifest.written_paths()
    for role in ("domain", "split", "group"):
        columns.choose(role)
    export.problems.append(columns.described(str(table)))
    for number in table.overlong:
        message = f"{table}, row {number} has more cells than the header."
        export.problems.append(Problem("error", "bad-row", message))
    split, header = split_of_table(table.path, table.name), list(map(fold, table.header))
    sides = [header.index(side) for side in ("width", "height") if side in header]
    names = _class_names(columns)
    classes = dict(names.values())
    by_image: dict[tuple[str, str], tuple[Annotated, list[Shape]]] = {}
    for index, (text, row) in enumerate(zip(written, table.rows, strict=True)):
        try:
            cells = columns.row_cells(index)
            runs, label = cells.mask or "", "1" if cells.label is None else cells.label
            if not text or (runs not in _EMPTY and not label):
                raise ScopeError(f"{table.where(index)} has no {'class' if text else 'image'}.")
            if len(runs) == _EXCEL_CELL:
                raise ScopeError(f"{table.where(index)} ends where Excel cuts a cell off.")
        except ScopeError as error:
            export.problems.append(Problem("error", "bad-row", str(error)))
            continue
        if (key := (text, cells.split or split)) not in by_image:
            size = [int(row[side]) for side in sides if row[side].isdecimal()]
            shapes: list[Shape] = []
            drawing = Drawing(str(table), classes, shapes, (size[0], size[1]) if size[1:] else None)
            site = cells.domain or ("" if export.options.levels else domain)
            by_image[key] = Annotated(Path(), drawing, key[1], site, cells.group or ""), shapes
        if runs not in _EMPTY:
            by_image[key][1].append(Shape(names[label][0], table_runs, (runs, convention)))
    is_withheld = split == "test" and not any(shapes for _, shapes in by_image.values())
    paths = export.locate(table.path, list(by_image))
    for (one, _), path in zip(by_image.values(), paths, strict=True):
        if path:
            yield replace(one, image=path, drawing=None if is_withheld else one.drawing)


def _class_names(columns: Columns) -> dict[str, tuple[str, int]]:
    """Return the name and the number of the class that each cell stands for."""
    if "label" not in columns.used:
        return {"1": ("1", 1)}
    cells = sorted(set(columns.table.column(columns.used["label"][0])) - NO_VALUE)
    if not all(map(str.isdecimal, cells)):
        return {cell: (cell, number) for number, cell in enumerate(cells, start=1)}
    numbers = numbered({cell: int(cell) for cell in cells})
    return {c: (c if n == int(c) else f"class {c}", n) for c, n in numbers.items()}
