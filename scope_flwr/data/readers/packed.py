"""Files that hold their images: Parquet, Arrow from `save_to_disk`, and MedMNIST's .npz."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from scope_flwr.config.groups.run import SEGMENTATION
from scope_flwr.data.catalog import Entry, Problem
from scope_flwr.data.names import domain_from, some, split_of, split_of_table
from scope_flwr.data.options import Form
from scope_flwr.data.readers import npz as npz_files
from scope_flwr.data.tables import arrow as arrow_files
from scope_flwr.data.tables.columns import Columns
from scope_flwr.data.tables.labels import check_joined
from scope_flwr.data.tables.table import Table
from scope_flwr.errors import ScopeError


def holds_images(path: Path) -> bool:
    """A damaged one counts, so that reading it names the damage."""
    try:
        return npz_files.holds_images(path) if _is_npz(path) else arrow_files.holds_images(path)
    except ScopeError:
        return True


def read_shards(
    shards: Sequence[Path],
    root: Path,
    name: str,
    form: Form,
    problems: list[Problem],
    labelled: bool = True,
) -> list[Entry]:
    """List the rows, reading no image. `name` is the domain where nothing else gives one."""
    if form.task == SEGMENTATION:
        raise ScopeError(
            f"task=segmentation needs images and masks as files, and not in {shards[0]}."
        )
    entries: list[Entry] = []
    alike: dict[tuple[str, ...], tuple[Columns, list[str]]] = {}
    unlabelled = []
    for shard in shards:
        folders = shard.parent.relative_to(root).parts
        split = split_of_table(shard) or next(filter(None, map(split_of, reversed(folders))), "")
        try:
            if _is_npz(shard):
                table, names, own = npz_files.read_table(shard), None, [*folders, shard.stem]
            else:
                (table, names), own = arrow_files.read_table(shard, form), list(folders)
            columns = Columns(table, form)
            columns.choose_rest()
            alike.setdefault(tuple(table.header), (columns, []))[1].append(str(shard))
            unlabelled += [columns] * (not columns.has_targets)
            entries += _entries(table, columns, names, domain_from([name, *own]), split)
            if labelled and len(label := columns.used.get("label", [])) == 1:
                cells = set(table.column(label[0]))
                problems += check_joined(cells, table, table.header[label[0]], form)
        except ScopeError as error:
            problems.append(Problem("error", "bad-shard", str(error)))
    problems += [columns.described(some(files, 2)) for columns, files in alike.values()]
    if labelled and unlabelled and not any(entry.label or entry.findings for entry in entries):
        unlabelled[0].require_label()
    return entries


def missing_shards(shards: Sequence[Path]) -> list[str]:
    """Name the gaps in series such as `train-00000-of-00003.parquet`."""
    series: dict[tuple[Path, str, str, str], set[int]] = {}
    for shard in shards:
        if match := re.match(r"(.*)-(\d{5})-of-(\d{5})", shard.name):
            key = (shard.parent, match[1], match[3], shard.suffix)
            series.setdefault(key, set()).add(int(match[2]))
    return [
        str(folder / f"{stem}-{number:05}-of-{total}{suffix}")
        for (folder, stem, total, suffix), found in series.items()
        for number in range(int(total))
        if len(found) < int(total) and number not in found
    ]


class ShardReader:
    """Fetches images by row. It keeps one batch, so rows in rising order are read once."""

    def __init__(self) -> None:
        self._place = ("", "")
        self._rows: Iterator[bytes | np.ndarray | None] = iter(())
        self._next_row = 0

    def read(self, path: str, row: int, column: str) -> bytes | np.ndarray:
        if (path, column) != self._place or row < self._next_row:
            rows = (
                npz_files.images(path, row)
                if _is_npz(path)
                else arrow_files.images(path, column, row)
            )
            self._place, self._rows, self._next_row = (path, column), rows, row
        try:
            for _ in range(row - self._next_row + 1):
                content = next(self._rows, None)
        except ScopeError:
            self._place = ("", "")  # later row groups may be whole
            raise
        self._next_row = row + 1
        if content is None:
            raise ScopeError(f"{path}, row {row} holds no image bytes.")
        return content


def _is_npz(path: str | Path) -> bool:
    return str(path).lower().endswith(".npz")


def _entries(
    table: Table, columns: Columns, images: arrow_files.Images | None, domain: str, split: str
) -> Iterator[Entry]:
    for row in range(len(table.rows)):
        said = columns.said(row)
        yield Entry(
            name=table.where(row),
            path=str(table.path),
            domain=said.domain or domain,
            label=said.label or "",
            split=said.split or split,
            group=said.group or "",
            findings=said.findings,
            table=str(table),
            row=row,
            column=images.column if images else "",
            file_name=images.file_names[row] if images else "",
        )
