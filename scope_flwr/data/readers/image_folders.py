"""Image files in folders, labelled by a table among them or else by the folders' names."""

from collections.abc import Sequence
from dataclasses import replace

from scope_flwr.config.groups.reading import AUTO, NONE
from scope_flwr.data.catalog import Entry, Problem
from scope_flwr.data.layouts.inferred import read_folders
from scope_flwr.data.layouts.plausible import check_folders
from scope_flwr.data.layouts.stated import apply_layout
from scope_flwr.data.names import absolute, fold
from scope_flwr.data.readers.base import DataSource, Reader, bare_entries
from scope_flwr.data.tables.folder_tables import FolderTables
from scope_flwr.errors import ScopeError


class ImageFolders(Reader):
    """Reads a folder by its manifests, else by its split lists, else by its subfolders.

    If `layout=` names the level of the classes and no setting names a column, the folders win.
    """

    name = "folders of images"
    is_fallback = True

    def recognises(self, source: DataSource) -> bool:
        return source.path.is_dir() and not source.has_images_to_segment

    def read(self, source: DataSource) -> list[Entry]:
        folder, options, problems = source.path, source.options, source.problems
        listing = source.listing
        tables = FolderTables(folder, listing, options, source.labelled)
        columns = {options.column(role) for role in ("path", "label", "group", "scan")}
        if "class" in options.levels and columns <= {AUTO, NONE}:
            problems += tables.unused("the folders")
            return _by_stated_layout(source)

        # What the folders would give is needed first, to judge whether a table contradicts it.
        of_folders: list[Problem] = []
        by_folder = read_folders(folder, listing, options, of_folders) if listing.images else []
        by_table = tables.read(problems, by_folder)
        if not by_table and not source.labelled:
            return _by_stated_layout(source)
        if by_table and not (source.labelled and _only_adds(by_table, by_folder)):
            return source.complete(by_table)
        if not by_table and tables.has_failed:
            return []
        if options.levels:
            raise ScopeError(f"layout={options.layout} names no class, and no table gives one.")
        problems += of_folders
        if labels := {absolute(entry.path): entry.label for entry in by_table}:
            by_folder = [replace(e, label=labels.get(absolute(e.path), e.label)) for e in by_folder]
        entries = source.by_dicom_patient(by_folder)
        problems += check_folders(folder, entries)
        return entries


def _by_stated_layout(source: DataSource) -> list[Entry]:
    """List every image, with only what `layout=` says of its folders, if that is given."""
    entries = bare_entries(source.listing.images)
    if levels := source.options.levels:
        entries = apply_layout(source.path, entries, levels, source.problems)
    return source.by_dicom_patient(entries)


def _only_adds(by_table: Sequence[Entry], by_folder: Sequence[Entry]) -> bool:
    """Say whether a table labels only images in no class folder, and with the folders' classes."""
    loose = {absolute(entry.path) for entry in by_folder if not entry.label}
    classes = {fold(entry.label) for entry in by_folder} if loose else set()
    return all(absolute(e.path) in loose and fold(e.label) in classes for e in by_table)
