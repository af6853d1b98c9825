"""Images and masks as files, paired by a table's mask column or else by their names."""

from dataclasses import replace
from pathlib import Path

from scope_flwr.data.catalog import Entry, Problem, note
from scope_flwr.data.layouts.mask_pairs import MaskPairs
from scope_flwr.data.layouts.mask_places import domains_of
from scope_flwr.data.layouts.plausible import check_domains
from scope_flwr.data.layouts.stated import levels_of
from scope_flwr.data.masks.sets import chosen_masks
from scope_flwr.data.names import absolute, fold, some, split_of
from scope_flwr.data.readers.base import DataSource, Reader
from scope_flwr.data.tables.folder_tables import FolderTables

_CLASS_TABLES = ("classes", "classdict", "labelcolors", "labelcolours", "maskclasses")


class MaskFolders(Reader):
    """Reads a folder for `task=segmentation`. What the masks' values mean is decided later."""

    name = "images with masks"
    is_fallback = True

    def recognises(self, source: DataSource) -> bool:
        return source.path.is_dir() and source.has_images_to_segment

    def read(self, source: DataSource) -> list[Entry]:
        folder, listing, options = source.path, source.listing, source.options
        table = source.class_table = next(
            (path for path in listing.tables if fold(path.stem) in _CLASS_TABLES), None
        )
        stated = options.mask_classes and absolute(options.mask_classes)
        listing.tables = [p for p in listing.tables if p != table and absolute(p) != stated]

        of_names: list[Problem] = []  # These count only if no table pairs the files.
        paired = chosen_masks(listing.images, options, of_names)
        needs_table = not (paired.masks_of or of_names)
        by_name = _entries(folder, paired, of_names)
        listing.images, listing.claimed = paired.images, []
        tables = FolderTables(folder, listing, options, labelled=needs_table)
        if (by_table := tables.read(source.problems, by_name)) or tables.has_failed:
            masks = {absolute(mask) for entry in by_table for mask in entry.masks}
            listing.images = [path for path in paired.images if absolute(path) not in masks]
            return source.complete(by_table)

        source.problems += of_names
        listing.images = []  # Every image has an entry, so none is to be reported as unlisted.
        if options.levels:  # The layout alone then says what the domains are.
            return source.complete([replace(entry, domain="") for entry in by_name])
        if by_name:
            levels = levels_of(folder, by_name[0], several_domains=True)
            source.problems += check_domains(folder, by_name, levels)
        return source.complete(by_name)


def _entries(root: Path, paired: MaskPairs, problems: list[Problem]) -> list[Entry]:
    """List paired files. The first level of folders that differs, splits aside, is the domain."""
    domains = domains_of(root, (path.parent for path in paired.images))
    entries = []
    for path in paired.images:
        split = next(filter(None, map(split_of, path.parent.relative_to(root).parts)), "")
        masks = tuple(map(str, paired.masks_of.get(path, ())))
        entries.append(Entry(str(path), str(path), domains[path.parent], "", split, masks=masks))
    problems.append(
        note(f"Paired {len(paired.masks_of)} images in {root} with masks by their names.")
    )
    if spare := sorted(
        set(paired.masks) - {mask for masks in paired.masks_of.values() for mask in masks}
    ):
        message = f"{len(spare)} masks have no image: {some(map(str, spare), 3)}."
        problems.append(Problem("warning", "spare-mask", message))
    return entries
