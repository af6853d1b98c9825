"""Parquet shards as the Hugging Face `datasets` library writes them."""

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from scope_flwr.data.catalog import Entry, Problem
from scope_flwr.data.columns import cell_text, find_columns, split_cell
from scope_flwr.data.names import domain_from, some, split_in, split_of
from scope_flwr.errors import ScopeError

_BATCH_ROWS = 32


def read_shards(
    shards: Sequence[Path], root: Path, name: str, problems: list[Problem]
) -> list[Entry]:
    """List the rows, reading no image. `name` is the domain where nothing else gives one."""
    entries = []
    for shard in shards:
        folders = shard.parent.relative_to(root).parts
        split = split_in(shard.stem) or next(filter(None, map(split_of, reversed(folders))), "")
        try:
            entries += _read_shard(shard, domain_from([name, *folders]), split)
        except ScopeError as error:
            problems.append(Problem("error", "bad-shard", str(error)))
    return entries


def missing_shards(shards: Sequence[Path]) -> list[str]:
    """Name the gaps in series such as `train-00000-of-00003.parquet`."""
    series: dict[tuple[Path, str, str], set[int]] = {}
    for shard in shards:
        if match := re.match(r"(.*)-(\d{5})-of-(\d{5})", shard.name):
            series.setdefault((shard.parent, match[1], match[3]), set()).add(int(match[2]))
    return [
        str(folder / f"{stem}-{number:05}-of-{total}.parquet")
        for (folder, stem, total), found in series.items()
        for number in range(int(total))
        if len(found) < int(total) and number not in found
    ]


class ShardReader:
    """Fetches images by row. It keeps one batch, so rows in rising order are read once."""

    def __init__(self) -> None:
        self._path = ""
        self._rows: Iterator[Any] = iter(())
        self._next_row = 0

    def read(self, path: str, row: int) -> bytes:
        if path != self._path or row < self._next_row:
            self._path, self._rows, self._next_row = path, _images(path, row), row
        try:
            for _ in range(row - self._next_row + 1):
                cell = next(self._rows, None)
        except ScopeError:
            self._path = ""  # later row groups may be whole
            raise
        self._next_row = row + 1
        content = cell.get("bytes") if isinstance(cell, dict) else cell
        if not isinstance(content, bytes):
            raise ScopeError(f"{path}, row {row} holds no image bytes.")
        return content


@contextmanager
def _open(path: str | Path) -> Iterator[Any]:
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        # Without a buffer size, a whole column chunk is read at once.
        with pq.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as file:
            yield file
    except (OSError, pa.ArrowException) as error:
        raise ScopeError(f"{path} is not a whole Parquet file: {error}") from error


def _image_column(file: Any, path: str | Path) -> Any:
    import pyarrow as pa

    found = [
        field
        for field in file.schema_arrow
        if field.type in (pa.binary(), pa.large_binary())
        or (pa.types.is_struct(field.type) and field.type.get_field_index("bytes") >= 0)
    ]
    if not found:
        raise ScopeError(
            f"{path} has no column of image bytes, only: {some(file.schema_arrow.names, 20)}."
        )
    return found[find_columns([field.name for field in found]).get("path", 0)]


def _images(path: str, start: int) -> Iterator[Any]:
    with _open(path) as file:
        column = _image_column(file, path).name
        for group in range(file.num_row_groups):
            rows = file.metadata.row_group(group).num_rows
            if start >= rows:
                start -= rows
                continue
            for batch in file.iter_batches(_BATCH_ROWS, [group], [column], use_threads=False):
                yield from batch.column(0)[start:].to_pylist()
                start = max(0, start - len(batch))


def _read_shard(shard: Path, domain: str, split: str) -> list[Entry]:
    import pyarrow as pa

    with _open(shard) as file:
        image = _image_column(file, shard)
        header = [name for name in file.schema_arrow.names if name != image.name]
        cells = {
            role: _column(file, header[position], shard)
            for role, position in find_columns(header).items()
        }
        if pa.types.is_struct(image.type) and image.type.get_field_index("path") >= 0:
            names = file.read([f"{image.name}.path"]).flatten().column(0).to_pylist()
            cells.setdefault("path", [cell_text(name) for name in names])
        count = file.metadata.num_rows
    entries = []
    for row in range(count):
        cell = {role: values[row] for role, values in cells.items()}
        name = f"{shard}, row {row}"
        if cell.get("domain") == "":
            raise ScopeError(f"{name} has no domain.")
        entries.append(
            Entry(
                name=name,
                path=str(shard),
                domain=cell.get("domain", domain),
                label=cell.get("label", ""),
                split=split_cell(cell.get("split", ""), name) or split,
                group=cell.get("group", ""),
                row=row,
                file_name=cell.get("path", ""),
            )
        )
    return entries


def _column(file: Any, column: str, shard: Path) -> list[str]:
    """Read a column as text, with class numbers replaced by the names in the schema."""
    values = file.read([column]).column(0).to_pylist()
    try:
        features = json.loads(file.schema_arrow.metadata[b"huggingface"])["info"]["features"]
        names = list(features[column]["names"])
    except (TypeError, KeyError, ValueError):
        names = []
    texts = []
    for row, value in enumerate(values):
        if isinstance(value, list | dict):
            raise ScopeError(f"{shard}, row {row}: '{column}' must hold one value, not several.")
        if names and isinstance(value, int):
            if value >= len(names):
                raise ScopeError(
                    f"{shard}, row {row}: {column} is {value}, but only {len(names)} are named."
                )
            value = names[value] if value >= 0 else None
        texts.append(cell_text(value))
    return texts
