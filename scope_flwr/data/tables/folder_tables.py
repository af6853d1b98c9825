"""The tables and lists among a folder's files. Each is read, refused, or named as unused."""

import functools
from collections.abc import Sequence
from pathlib import Path

from scope_flwr.config.groups.reading import AUTO
from scope_flwr.config.groups.run import CLASSIFICATION
from scope_flwr.data.catalog import Entry, Problem
from scope_flwr.data.layouts.mask_pairs import pair_masks
from scope_flwr.data.layouts.plausible import why_unlikely
from scope_flwr.data.layouts.stated import as_advice, levels_of
from scope_flwr.data.names import absolute, fold, some
from scope_flwr.data.options import ReadingOptions, as_setting
from scope_flwr.data.tables import arrow
from scope_flwr.data.tables.columns import NoLabelColumn, UnclearTable
from scope_flwr.data.tables.lists import is_list, read_lists
from scope_flwr.data.tables.locator import ImagesByName
from scope_flwr.data.tables.manifest import Manifest
from scope_flwr.data.tables.mentions import Mentions
from scope_flwr.data.tables.rival_labels import (
    may_hold_labels,
    naming_column,
    path_advice,
    rival_columns,
    rival_files,
)
from scope_flwr.data.tables.roles import PLAIN_NAMES, named_roles
from scope_flwr.data.tables.table import TextTable, read_tables
from scope_flwr.data.text import peek
from scope_flwr.data.walk import (
    ARROW_SUFFIXES,
    IMAGE_SUFFIXES,
    LIST_SUFFIXES,
    Listing,
    walk,
)
from scope_flwr.errors import ScopeError


def table_files(listing: Listing) -> list[Path]:
    """Return a listing's tables, with the Parquet and Arrow files that hold no images."""
    files = [path for path in listing.claimed if path.suffix.lower() in ARROW_SUFFIXES]
    return listing.tables + [path for path in files if not arrow.holds_images(path)]


class FolderTables:
    """The tables and split lists in one folder's `listing`.

    Unless `labelled`, they are read for images to classify, and need no column of labels. After
    `read`, `has_failed` says whether there were tables for the images, but none could be used.
    """

    def __init__(
        self, folder: Path, listing: Listing, options: ReadingOptions, labelled: bool
    ) -> None:
        self._folder, self._options, self._labelled = folder, options, labelled
        self._is_given = False  # the user has named this very table
        self._stems = ImagesByName(
            self._images_near if options.data_dir else lambda: listing.images
        )
        tables = table_files(listing)
        beside_images = {path.with_suffix("") for path in listing.images} if tables else ()
        self._paths = [path for path in tables if path.with_suffix("") not in beside_images]
        self._others = listing.others
        self._outputs: set[Path] = set()  # saved predictions, which are no labels
        self.has_failed = False

    @classmethod
    def of_one(cls, path: Path, options: ReadingOptions, labelled: bool) -> "FolderTables":
        """Take just the table at `path`. The user has named it, so it must be usable."""
        tables = cls(path.parent, Listing(tables=[path]), options, labelled)
        tables._is_given, tables._stems = True, ImagesByName(tables._images_near)
        return tables

    def read(self, problems: list[Problem], by_folder: Sequence[Entry] = ()) -> list[Entry]:
        """List the images of the manifests, or else of the split lists.

        `by_folder` is what the folders' names would give. A table that cannot be understood is an
        error if it may contradict them, and otherwise a warning.
        """
        classes = {fold(entry.label) for entry in by_folder}
        tables, lists, damaged = self._opened
        entries, unclear, of_tables = [], list[tuple[TextTable, UnclearTable]](), list[Problem]()
        is_wary = self._options.rules.looks_for_rival_labels and self._labelled
        mentions = Mentions(by_folder if is_wary and (self._paths or self._others) else ())
        for table in tables:
            try:
                manifest = Manifest(table, self._options, self._stems)
                entries += manifest.read(
                    of_tables,
                    () if _may_name_sites(table, mentions) else classes,
                    self._labelled and "class" not in self._options.levels,
                    self._is_given,
                )
            except UnclearTable as cause:
                unclear.append((table, cause))
        if lists and not of_tables:
            entries, lists = (
                read_lists(lists, self._options.data_folder, self._stems, of_tables),
                [],
            )
            if not entries and by_folder:  # downloads carry lists that are for another copy
                damaged, of_tables = [*damaged, of_tables[0].message], []
        is_read = bool(entries or of_tables)
        if is_read:
            as_tables = [read_tables(path, self._options)[0] for path in lists if mentions.entries]
            beside = [
                (table, UnclearTable(f"{table} is a list beside tables. Give it their header."))
                for table in as_tables
            ]
            refusals = _left_out([*unclear, *beside], tables, entries, mentions)
        else:
            refusals = self._refusals(unclear, damaged, by_folder, mentions)
        if refusals and self._is_given:
            raise ScopeError("\n".join(refusals))
        problems += [*of_tables, *(Problem("error", "bad-manifest", cause) for cause in refusals)]
        self.has_failed = bool(of_tables or refusals) and not entries
        if not refusals:
            used = "the other tables" if is_read else "the folders"
            problems += _unused([table for table, _ in unclear], lists, damaged, used)
        return entries

    def unused(self, instead: str) -> list[Problem]:
        """Warn that the tables are not read, because `instead` give the labels."""
        return _unused(*self._opened, instead)

    def _refusals(
        self,
        unclear: list[tuple[TextTable, UnclearTable]],
        damaged: list[str],
        by_folder: Sequence[Entry],
        mentions: Mentions,
    ) -> list[str]:
        options = self._options
        stated = [role for role in PLAIN_NAMES if options.column(role) not in (AUTO, "none")]
        if self._is_given or stated or (self._labelled and not by_folder):
            causes = [str(cause) for _, cause in unclear] + damaged
            if causes or not (stated or self._is_given):
                return causes
            return [f"There is no table of images in {self._folder} to take columns from."]
        if not (self._labelled and options.rules.guesses_columns):
            return []
        labelled = [entry for entry in by_folder if entry.label] or by_folder
        several = len({entry.domain for entry in labelled}) > 1
        levels = levels_of(self._folder, labelled[0], several)
        is_possible = "class" in levels and not why_unlikely(labelled)
        instead = f" To read the folders instead, give {as_advice(levels)}." * is_possible
        as_domains = (
            ""
            if several or "class" not in levels
            else as_advice(["domain" if level == "class" else level for level in levels])
        )
        refusals = []
        for table, cause in unclear:
            rivals = _rivals(table, mentions)
            if rivals and isinstance(cause, NoLabelColumn) and as_domains and is_possible:
                refusals.append(_rivalry_message(table, rivals, as_domains))
            elif rivals or may_hold_labels(table, by_folder, self._stems):
                refusals.append(str(cause) + path_advice(table, by_folder))
        refusals += [cause for cause in damaged if not cause.startswith("The images")]
        return [cause + instead for cause in refusals or self._unread_labels(mentions, as_domains)]

    def _unread_labels(self, mentions: Mentions, as_domains: str) -> list[str]:
        """Refuse the files that gave no table of these images, but that may hold their labels."""
        if not mentions.entries:
            return []
        tables, lists, _ = self._opened
        cleared = self._outputs | {
            table.path
            for table in tables
            if len(table.header) > 1
            and not table.overlong
            and naming_column(table, mentions) is not None
        }
        refusals = []
        for path in lists:  # their paths led to no file, so they may be of another copy
            (table,) = read_tables(path, self._options)
            if naming_column(table, mentions) is not None:
                cleared.add(path)
            if (columns := _rivals(table, mentions)) and len(table.header) > 2 and as_domains:
                refusals.append(_rivalry_message(table, columns, as_domains))
            elif columns:
                refusals.append(
                    f"{path} seems to label these images otherwise than their folders do, but its "
                    "paths lead to no file, or to several. Correct them, or give data_dir=FOLDER."
                )
        unread = [path for path in (*self._paths, *self._others) if path not in cleared]
        if rivals := rival_files(unread, mentions):
            refusals.append(
                f"These files name the images and may hold their labels, but are in no form that "
                f"is read: {some(map(str, rivals))}. Save the labels as a CSV file with the "
                "columns path and label."
            )
        return refusals

    @functools.cached_property
    def _opened(self) -> tuple[list[TextTable], list[Path], list[str]]:
        """The tables, the split lists, and a message for each file that cannot be opened."""
        tables, lists, damaged = [], [], []
        for path in self._paths:
            suffix = path.suffix.lower()
            may_be_note = suffix in (".json", *LIST_SUFFIXES) and not self._is_given
            if may_be_note and not self._names_images(path):
                continue
            try:
                sheets = (
                    [arrow.read_table(path, self._options)[0]]
                    if suffix in ARROW_SUFFIXES
                    else read_tables(path, self._options)
                )
            except ScopeError as error:
                damaged.append(str(error))
                continue
            is_plain = suffix in (".csv", ".tsv", *LIST_SUFFIXES)
            if (
                is_plain
                and len(named_roles(sheets[0].header, self._options)) < 2
                and self._is_list(path)
            ):
                lists.append(path)
            else:
                tables += [table for table in sheets if self._is_given or not _is_output(table)]
                self._outputs |= {
                    table.path for table in sheets if table.rows and _is_output(table)
                }
        return tables, lists, damaged

    def _is_list(self, path: Path) -> bool:
        return (
            is_list(path)
            and self._options.label_column == AUTO
            and self._options.task == CLASSIFICATION
        )

    def _names_images(self, path: Path) -> bool:
        lines = [line for line in peek(path).lower().split("\n") if line.strip()][:50]
        with_file = sum(any(suffix in line for suffix in IMAGE_SUFFIXES) for line in lines)
        if path.suffix.lower() == ".json":
            return bool(with_file) and "dataset_info" not in path.name
        first = [line.replace(",", " ").replace(";", " ").split()[:1] or [""] for line in lines]
        return 2 * with_file >= len(lines) > 0 or self._stems.are_named_by(
            [word for (word,) in first]
        )

    def _images_near(self) -> list[Path]:
        root = self._options.data_folder or self._folder
        return pair_masks(walk(root).images).images


def _rivals(table: TextTable, mentions: Mentions) -> list[int]:
    paths = naming_column(table, mentions) if mentions.entries else None
    return [] if paths is None else rival_columns(table, paths, mentions)


def _may_name_sites(table: TextTable, mentions: Mentions) -> bool:
    """Say whether a column that repeats the only level of folders may be the site."""
    if table.has_header or len({entry.domain for entry in mentions.entries}) != 1:
        return False
    in_classes = Mentions([entry for entry in mentions.entries if entry.label])
    return bool(_rivals(table, in_classes))


def _rivalry_message(table: TextTable, rivals: list[int], as_domains: str) -> str:
    choices = " or ".join(as_setting("label_column", table.header[index]) for index in rivals[:4])
    return (
        f"{table} names the images, and says other things of them than their folders do. "
        f"{table.listed_columns()} If it holds the labels, give {choices}, with {as_domains} if "
        "the folders are the domains."
    )


def _left_out(
    unclear: list[tuple[TextTable, UnclearTable]],
    tables: list[TextTable],
    entries: list[Entry],
    mentions: Mentions,
) -> list[str]:
    """Refuse a table that may label images which the tables that were read do not list."""
    if not unclear:
        return []
    listed, unread = {absolute(entry.path) for entry in entries}, [table for table, _ in unclear]
    # A competition's table of test images has the other tables' columns, less the label.
    known = {name for t in tables if t.has_header and t not in unread for name in t.header}
    rest = Mentions([e for e in mentions.entries if absolute(e.path) not in listed])
    return [
        f"{cause} The other tables do not list its images."
        for table, cause in unclear
        if (paths := naming_column(table, rest)) is not None
        and not any(
            absolute(e.path) in listed
            for c in table.column(paths)
            for e in mentions.images_named(c)
        )
        and any(table.header[index] not in known for index in rival_columns(table, paths, rest))
    ]


def _is_output(table: TextTable) -> bool:
    """Say whether a table is empty, or holds predictions or a competition's example of them."""
    is_ours = list(map(fold, table.header[:3])) == ["path", "label", "confidence"]
    is_ours |= table.header[:1] + table.header[-1:] == ["path", "unfamiliar"]
    return is_ours or not table.rows or "submission" in fold(table.name)


def _unused(
    tables: list[TextTable], lists: list[Path], damaged: list[str], instead: str
) -> list[Problem]:
    names = [
        f"{table} ({some(filter(None, table.header), 12)})" if table.has_header else str(table)
        for table in tables
    ]
    messages = [f"A table is not used, for {instead} give the labels. {one}" for one in damaged[:5]]
    if names := [*names, *map(str, lists)]:
        messages.append(f"These tables are not used, for {instead} give the labels: {some(names)}.")
    return [Problem("warning", "unused-table", message) for message in messages]
