"""The tables and lists among a folder's files. Each is read, refused, or named as unused."""

import functools
from collections.abc import Sequence
from pathlib import Path

from scope_flwr.config.groups.reading import AUTO
from scope_flwr.config.groups.run import CLASSIFICATION
from scope_flwr.data import arrow_files
from scope_flwr.data.catalog import Entry, Problem
from scope_flwr.data.columns import Unclear
from scope_flwr.data.form import Form
from scope_flwr.data.layout import as_advice, levels_of
from scope_flwr.data.lists import is_list, read_lists
from scope_flwr.data.locator import Stems
from scope_flwr.data.manifest import Manifest
from scope_flwr.data.mask_files import pair_masks
from scope_flwr.data.names import fold, some
from scope_flwr.data.other_tables import may_hold_labels, path_advice
from scope_flwr.data.plausible import why_unlikely
from scope_flwr.data.roles import PLAIN_NAMES, named_roles
from scope_flwr.data.tables import Table, read_tables
from scope_flwr.data.text import peek
from scope_flwr.data.walk import (
    IMAGE_SUFFIXES,
    LIST_SUFFIXES,
    SHARD_SUFFIXES,
    Listing,
    walk,
)
from scope_flwr.errors import ScopeError


class FolderTables:
    def __init__(self, folder: Path, listing: Listing, form: Form, labelled: bool) -> None:
        self._folder, self._form, self._labelled = folder, form, labelled
        self._is_given = False  # the user has named this very table
        self._stems = Stems(self._images_near if form.data_dir else lambda: listing.images)
        beside_images = {path.with_suffix("") for path in listing.images} if listing.tables else ()
        self._paths = [path for path in listing.tables if path.with_suffix("") not in beside_images]
        self.has_failed = False

    @classmethod
    def of_one(cls, path: Path, form: Form, labelled: bool) -> "FolderTables":
        tables = cls(path.parent, Listing(tables=[path]), form, labelled)
        tables._is_given, tables._stems = True, Stems(tables._images_near)
        return tables

    def read(self, problems: list[Problem], by_folder: Sequence[Entry] = ()) -> list[Entry]:
        """Its manifests' images, or else its lists'. `by_folder` is what the folders would give."""
        classes = {fold(entry.label) for entry in by_folder}
        tables, lists, damaged = self._opened
        entries, unclear, found = [], [], list[Problem]()
        for table in tables:
            try:
                manifest = Manifest(table, self._form, self._stems)
                entries += manifest.read(
                    found,
                    classes,
                    self._labelled and "class" not in self._form.levels,
                    self._is_given,
                )
            except Unclear as cause:
                unclear.append((table, str(cause)))
        if lists and not found:
            data_dir = Path(self._form.data_dir).expanduser() if self._form.data_dir else None
            entries, lists = read_lists(lists, data_dir, self._stems, found), []
            if not entries and by_folder:  # downloads carry lists that are for another copy
                damaged, found = [*damaged, found[0].message], []
        is_read = bool(entries or found)
        refusals = [] if is_read else self._refusals(unclear, damaged, by_folder)
        if refusals and self._is_given:
            raise ScopeError("\n".join(refusals))
        problems += [*found, *(Problem("error", "bad-manifest", cause) for cause in refusals)]
        self.has_failed = bool(found or refusals) and not entries
        if not refusals:
            used = "the other tables" if is_read else "the folders"
            problems += _unused([table for table, _ in unclear], lists, damaged, used)
        return entries

    def unused(self, instead: str) -> list[Problem]:
        return _unused(*self._opened, instead)

    def _refusals(
        self, unclear: list[tuple[Table, str]], damaged: list[str], by_folder: Sequence[Entry]
    ) -> list[str]:
        form = self._form
        stated = [role for role in PLAIN_NAMES if form.column(role) not in (AUTO, "none")]
        if self._is_given or stated or (self._labelled and not by_folder):
            causes = [cause for _, cause in unclear] + damaged
            if causes or not (stated or self._is_given):
                return causes
            return [f"There is no table of images in {self._folder} to take columns from."]
        if not self._labelled or form.is_first_release:
            return []
        labelled = [entry for entry in by_folder if entry.label] or by_folder
        several = len({entry.domain for entry in labelled}) > 1
        levels = levels_of(self._folder, labelled[0], several)
        is_possible = "class" in levels and not why_unlikely(labelled)
        instead = f" To read the folders instead, give {as_advice(levels)}." * is_possible
        return [
            cause + path_advice(table, by_folder) + instead
            for table, cause in unclear
            if may_hold_labels(table, by_folder, self._stems)
        ] + [cause + instead for cause in damaged if not cause.startswith("The images")]

    @functools.cached_property
    def _opened(self) -> tuple[list[Table], list[Path], list[str]]:
        """The tables, the split lists, and why any file cannot be opened."""
        tables, lists, damaged = [], [], []
        for path in self._paths:
            suffix = path.suffix.lower()
            may_be_note = suffix in (".json", *LIST_SUFFIXES) and not self._is_given
            if may_be_note and not self._names_images(path):
                continue
            try:
                is_shard = suffix in SHARD_SUFFIXES
                own = (
                    [arrow_files.read_table(path, self._form)[0]]
                    if is_shard
                    else read_tables(path, self._form)
                )
            except ScopeError as error:
                damaged.append(str(error))
                continue
            is_plain = suffix in (".csv", ".tsv", *LIST_SUFFIXES)
            if is_plain and len(named_roles(own[0].header, self._form)) < 2 and self._is_list(path):
                lists.append(path)
            else:
                tables += [table for table in own if self._is_given or not _is_output(table)]
        return tables, lists, damaged

    def _is_list(self, path: Path) -> bool:
        return (
            is_list(path) and self._form.label_column == AUTO and self._form.task == CLASSIFICATION
        )

    def _names_images(self, path: Path) -> bool:
        lines = [line for line in peek(path).lower().split("\n") if line.strip()][:50]
        with_file = sum(any(suffix in line for suffix in IMAGE_SUFFIXES) for line in lines)
        if path.suffix.lower() == ".json":
            return bool(with_file) and "dataset_info" not in path.name
        first = [line.replace(",", " ").replace(";", " ").split()[:1] or [""] for line in lines]
        return 2 * with_file >= len(lines) > 0 or self._stems.are_named_by(
            [own for (own,) in first]
        )

    def _images_near(self) -> list[Path]:
        root = Path(self._form.data_dir).expanduser() if self._form.data_dir else self._folder
        return pair_masks(walk(root).images).images


def _is_output(table: Table) -> bool:
    """Saved predictions, and a competition's example of them, have labels that are not true."""
    is_ours = list(map(fold, table.header[:3])) == ["path", "label", "confidence"]
    is_ours |= table.header[:1] + table.header[-1:] == ["path", "unfamiliar"]
    return is_ours or not table.rows or "submission" in fold(table.name)


def _unused(
    tables: list[Table], lists: list[Path], damaged: list[str], instead: str
) -> list[Problem]:
    names = [
        f"{table} ({some(filter(None, table.header), 12)})" if table.has_header else str(table)
        for table in tables
    ]
    found = [f"A table is not used, for {instead} give the labels. {one}" for one in damaged[:5]]
    if names := [*names, *map(str, lists)]:
        found.append(f"These tables are not used, for {instead} give the labels: {some(names)}.")
    return [Problem("warning", "unused-table", message) for message in found]
