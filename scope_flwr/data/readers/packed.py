"""What is common to formats that pack many images into one file, which is called a shard."""

import re
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from scope_flwr.config.groups.reading import AUTO, NONE
from scope_flwr.config.groups.run import SEGMENTATION
from scope_flwr.data.catalog import Entry, Problem
from scope_flwr.data.names import absolute, domain_from, some, split_of, split_of_table
from scope_flwr.data.options import ReadingOptions
from scope_flwr.data.readers.base import DataSource, Reader
from scope_flwr.data.tables.columns import Columns
from scope_flwr.data.tables.folder_tables import FolderTables
from scope_flwr.data.tables.labels import check_joined
from scope_flwr.data.tables.table import TextTable
from scope_flwr.errors import ScopeError


@dataclass(frozen=True)
class Shard:
    """All that one file says of its images, without the images.

    Attributes:
        table: a row for each image. Its columns are understood as a manifest's are.
        column: the column or array that holds the images, if the format has several.
        file_names: what each image was called before it was packed, for `group_pattern`.
        name: the domain of rows that state none. Without it, the folders name the domain.
    """

    table: TextTable
    column: str = ""
    file_names: Sequence[str] = ()
    name: str = ""


class PackedReader(Reader):
    """A reader of shards. A subclass gives `name`, `suffixes`, `open` and `images`."""

    @abstractmethod
    def open(self, path: Path, options: ReadingOptions) -> Shard:
        """Read all of a shard but its images. Raise a ScopeError if it is damaged."""

    @staticmethod
    @abstractmethod
    def images(path: str, column: str, start: int) -> Iterator[bytes | np.ndarray | None]:
        """Yield a shard's images from the row `start` on, as encoded files or as arrays.

        An array is [height, width] or [height, width, channels]. An empty row gives None.
        """

    def holds_images(self, path: Path) -> bool:
        """Say whether a file is a shard. A damaged one counts, so that `open` names the damage."""
        return True

    def shards(self, source: DataSource) -> list[Path]:
        """Return the source's files that are shards of this format."""
        return [path for path in source.files(self.suffixes) if self.holds_images(path)]

    def recognises(self, source: DataSource) -> bool:
        return not source.has_images_to_segment and bool(self.shards(source))

    def read(self, source: DataSource) -> list[Entry]:
        paths, options, problems = self.shards(source), source.options, source.problems
        if options.task == SEGMENTATION:
            raise ScopeError(
                f"task=segmentation needs images and masks as files, and not in {paths[0]}."
            )
        if options.scan_column not in (AUTO, NONE) or "scan" in options.levels:
            raise ScopeError(f"The rows of {paths[0]} cannot be joined into scans. Give files.")
        for gap in missing_shards(paths) if source.path.is_dir() else []:
            problems.append(Problem("error", "missing-file", f"{gap} is missing."))
        entries: list[Entry] = []
        by_header: dict[tuple[str, ...], tuple[Columns, list[str]]] = {}
        for path in paths:
            try:
                shard = self.open(path, options)
                table, columns = shard.table, Columns(shard.table, options)
                columns.choose_rest()
                by_header.setdefault(tuple(table.header), (columns, []))[1].append(str(path))
                entries += self._entries(shard, columns, source)
                if source.labelled and len(label := columns.used.get("label", [])) == 1:
                    cells = set(table.column(label[0]))
                    problems += check_joined(cells, table, table.header[label[0]], options)
            except ScopeError as error:
                problems.append(Problem("error", "bad-shard", str(error)))
        problems += [columns.described(some(files, 2)) for columns, files in by_header.values()]
        if source.labelled and not any(entry.label or entry.findings for entry in entries):
            for columns, _ in by_header.values():
                columns.require_label()
        entries = source.complete(entries)
        tables = FolderTables(source.folder, source.listing, options, source.labelled)
        problems += tables.unused("the images' own files")
        return entries

    def _entries(self, shard: Shard, columns: Columns, source: DataSource) -> Iterator[Entry]:
        table, folders = shard.table, shard.table.path.parent.relative_to(source.folder).parts
        name = source.name or domain_from(absolute(source.folder).parts[-2:])
        domain = domain_from([name, *folders, shard.name])
        splits = (split_of_table(table.path), *map(split_of, reversed(folders)))
        split = next(filter(None, splits), "")
        for row in range(len(table.rows)):
            cells = columns.row_cells(row)
            yield Entry(
                name=table.where(row),
                path=str(table.path),
                domain=cells.domain or domain,
                label=cells.label or "",
                split=cells.split or split,
                group=cells.group or "",
                findings=cells.findings,
                table=str(table),
                row=row,
                column=shard.column,
                file_name=shard.file_names[row] if shard.file_names else "",
                unpack=self.images,
            )


def missing_shards(shards: Sequence[Path]) -> list[str]:
    """Name the gaps in series such as `train-00000-of-00003.parquet`."""
    series: dict[tuple[Path, str, str, str], set[int]] = {}
    for shard in shards:
        if match := re.match(r"(.*)-(\d{5})-of-(\d{5})", shard.name):
            key = (shard.parent, match[1], match[3], shard.suffix)
            series.setdefault(key, set()).add(int(match[2]))
    return [
        str(folder / f"{stem}-{number:05}-of-{total}{suffix}")
        for (folder, stem, total, suffix), present in series.items()
        for number in range(int(total))
        if len(present) < int(total) and number not in present
    ]
