"""A table that names image files, usually one in each row."""

import re
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path
from typing import Any

from scope_flwr.config.groups.reading import AUTO
from scope_flwr.config.groups.run import CLASSIFICATION, MULTILABEL
from scope_flwr.data.catalog import Entry, Problem
from scope_flwr.data.layouts.inferred import place_images
from scope_flwr.data.names import domain_of_table, fold, split_of_table
from scope_flwr.data.options import ReadingOptions
from scope_flwr.data.tables.columns import Columns, UnclearTable
from scope_flwr.data.tables.finding_rows import FindingRows
from scope_flwr.data.tables.labels import check_joined
from scope_flwr.data.tables.locator import ImagesByName, Locator
from scope_flwr.data.tables.table import TextTable
from scope_flwr.errors import ScopeError

_FIELD = re.compile(r"\{([^{}]+)\}")


class Manifest:
    """Reads a table whose rows name image files. `stems` are the images that ids may stand for."""

    def __init__(self, table: TextTable, options: ReadingOptions, stems: ImagesByName) -> None:
        self.table, self._options, self._stems = table, options, stems
        self.columns = Columns(table, options)

    def read(
        self, problems: list[Problem], classes: Collection[str], labelled: bool, is_given: bool
    ) -> list[Entry]:
        """List the table's images. Faults in single rows are added to `problems`.

        Args:
            classes: the folded names of the class folders, which may reveal the column of labels.
            labelled: whether the table must have labels.
            is_given: whether the user has named this table. One that only lay among the images must
                have labels to be of use.

        Raises:
            UnclearTable: if its columns are not understood. `problems` is then unchanged.
        """
        table, columns, written = self.table, self.columns, self.written_paths()
        columns.choose_rest(classes)
        if labelled or not (is_given or self._options.levels or self._options.path_column != AUTO):
            columns.require_label()
        locator = self.locator(written)
        may_join = self._options.task == MULTILABEL and self._options.rules.joins_rows
        distinct = set(map(tuple, table.rows)) if may_join else ()
        repeats = columns.has_targets and len(set(written)) < len(distinct)
        finding_rows = FindingRows(columns) if repeats else None
        pattern = "" if "path" in columns.used else f", with paths as {self._options.path_column}"
        problems.append(columns.described(f"{table}{pattern}"))
        for number in table.overlong:
            message = f"{table}, row {number} has more cells than the header."
            advice = f" Quote names with '{table.delimiter}'." if table.delimiter else ""
            problems.append(Problem("error", "bad-row", message + advice))
        masks = self._mask_locator()
        domain, split = (
            domain_of_table(table.path, table.name),
            split_of_table(table.path, table.name),
        )
        rows = []
        for index, text in enumerate(written):
            try:
                self._check_quotes(index, locator)
                cells = columns.row_cells(index)
                if not text:
                    raise ScopeError(f"{table.where(index)} has no path.")
            except ScopeError as error:
                problems.append(Problem("error", "bad-row", str(error)))
                continue
            if not (images := locator.find_all(text)):
                message = f"{table.where(index)}: {locator.why_missing(text)}"
                problems.append(Problem("error", "missing-file", message))
            fields = (
                cells.domain or domain,
                cells.label or "",
                cells.split or split,
                cells.group or "",
            )
            mask = masks and cells.mask and (masks.find(cells.mask) or masks.base / cells.mask)
            more: dict[str, Any] = {
                "findings": cells.findings,
                "table": str(table),
                "scan": cells.scan,
                "masks": (str(mask),) if mask else (),
            }
            rows += [(index, Entry(str(image), str(image), *fields, **more)) for image in images]
        entries = finding_rows.joined(rows, problems) if finding_rows else [one for _, one in rows]
        if "label" in columns.used and labelled:
            labels = {entry.label for entry in entries}
            problems += check_joined(
                labels, table, table.header[columns.used["label"][0]], self._options
            )
        return self._with_folders(entries) if entries else []

    def written_paths(self) -> list[str]:
        """Choose the column of paths, and return each row's path or id as it is written."""
        table, columns, stated = self.table, self.columns, self._options.path_column
        if not table.rows:
            raise UnclearTable(f"{table} lists no images.")
        if (names := _FIELD.findall(stated)) and stated not in table.header:
            for name in set(names) - set(table.header):
                raise columns.unclear(f"has no column '{name}' for path_column")
            places = {name: table.header.index(name) for name in names}
            return [_filled(stated, row, places) for row in table.rows]
        index = columns.choose("path")
        if index is None and stated == AUTO and self._options.rules.guesses_columns:
            fitting = [i for i in columns.free() if self._stems.are_named_by(table.column(i))]
            if len(fitting) == 1:
                (index,) = columns.used["path"] = fitting
        if index is None:
            raise columns.unclear(
                "has no column that is clearly the images' paths",
                "Name it with path_column=NAME. It may hold paths, file names with or without "
                "their ending, or folders, and path_column='{a}_{b}' joins several columns.",
            )
        return table.column(index)

    def locator(self, written: list[str]) -> Locator:
        """Work out which folder the `written` paths start from, or raise UnclearTable."""
        options = self._options
        named = list(filter(None, written))
        try:
            return Locator(
                self.table.path,
                named,
                options.data_folder,
                self._stems,
                options.path_column != AUTO or options.states_scans,
                options.rules.restores_zeros,
            )
        except ScopeError as error:
            raise UnclearTable(f"{error} {self.table.listed_columns()}") from None

    def _mask_locator(self) -> Locator | None:
        """Return a locator for the masks. It never goes by a bare name, which the image has too."""
        written = [
            cell
            for index in self.columns.used.get("mask", [])
            for cell in self.table.column(index)
            if cell
        ]
        return Locator(self.table.path, written, self._options.data_folder) if written else None

    def _check_quotes(self, index: int, locator: Locator) -> None:
        """Refuse a row whose quote is left open, and so swallows the rows after it."""
        delimiter = self.table.delimiter
        for cell in self.table.rows[index] if delimiter else ():
            for line in cell.split("\n")[1:]:
                parts = [part.strip(' "') for part in line.split(delimiter)]
                whole = len(parts) == len(self.table.header) and "path" not in self.columns.used
                if len(parts) > 1 and (whole or any(map(locator.find, filter(None, parts)))):
                    raise ScopeError(
                        f"{self.table.where(index)} opens a quote that takes in the rows after it, "
                        f"from '{line[:60]}'. Close the quote, or remove it."
                    )

    def _with_folders(self, entries: list[Entry]) -> list[Entry]:
        """Take the domains and splits that the table does not give from the images' folders."""
        by_path = place_images(Path(entry.path) for entry in entries)
        places = [(entry, by_path[Path(entry.path)]) for entry in entries]
        has_domains = "domain" not in self.columns.used and self._options.domain_column == AUTO
        has_domains &= all(fold(e.label) == fold(place.label) for e, place in places if e.label)
        has_domains &= self._options.task == CLASSIFICATION
        has_splits = "split" not in self.columns.used and self._options.split_column == AUTO
        return [
            replace(
                entry,
                domain=(has_domains and place.domain) or entry.domain,
                split=entry.split or (has_splits and place.split) or "",
            )
            for entry, place in places
        ]


def _filled(pattern: str, row: list[str], places: dict[str, int]) -> str:
    return _FIELD.sub(lambda match: row[places[match[1]]], pattern)
