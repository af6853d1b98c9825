"""Check whether files that name the images, but were not read, say more than the folders do.

If so, the folders may be sites or scanners, and must not become the classes by default.
"""

from collections import defaultdict
from collections.abc import Collection, Sequence
from pathlib import Path

from scope_flwr.data.catalog import Entry
from scope_flwr.data.names import domain_of_table, fold, split_in, split_of
from scope_flwr.data.options import UNSTATED
from scope_flwr.data.tables.bookkeeping import CHECKSUM, is_no_label
from scope_flwr.data.tables.finding_cells import NO_VALUE
from scope_flwr.data.tables.mentions import Mentions
from scope_flwr.data.tables.roles import named_roles
from scope_flwr.data.tables.table import TextTable

_MOST_OF_A_KIND = 20  # files that are looked into; more of one ending are data, and not tables


def naming_column(table: TextTable, mentions: Mentions) -> int | None:
    """Return the first column that names the images, or None."""
    return next((n for n in range(len(table.header)) if mentions.are_in(table.column(n))), None)


def rival_columns(table: TextTable, paths: int, mentions: Mentions) -> list[int]:
    """Return the columns that could be labels, and that the images' folders do not explain.

    `paths` is the column that names the images.
    """
    images_named = [mentions.images_named(cell) for cell in table.column(paths)]
    images = [fitting[0] if len(fitting) == 1 else None for fitting in images_named]
    roles = named_roles(table.header, UNSTATED)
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
