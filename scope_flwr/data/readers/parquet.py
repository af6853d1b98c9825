"""Parquet and Arrow files that hold images, as the Hugging Face `datasets` library writes them."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from scope_flwr.data.options import ReadingOptions
from scope_flwr.data.readers.packed import PackedReader, Shard
from scope_flwr.data.tables import arrow
from scope_flwr.data.walk import ARROW_SUFFIXES

_BATCH_ROWS = 32


class ParquetFiles(PackedReader):
    """Reads a column of encoded images, and the other columns as a manifest's."""

    name = "Parquet or Arrow files"
    suffixes = ARROW_SUFFIXES

    def holds_images(self, path: Path) -> bool:
        return arrow.holds_images(path)

    def open(self, path: Path, options: ReadingOptions) -> Shard:
        table, images = arrow.read_table(path, options)
        return Shard(table, images.column, images.file_names) if images else Shard(table)

    @staticmethod
    def images(path: str, column: str, start: int) -> Iterator[bytes | None]:
        for batch in _batches(path, column, start):
            for cell in batch.to_pylist():
                content = cell.get("bytes") if isinstance(cell, dict) else cell
                yield content if isinstance(content, bytes) else None


def _batches(path: str, column: str, start: int) -> Iterator[Any]:
    import pyarrow as pa

    with arrow.open_file(path) as file:
        if isinstance(file, pa.Table):
            yield from (
                file[column][n : n + _BATCH_ROWS] for n in range(start, len(file), _BATCH_ROWS)
            )
            return
        for group in range(file.num_row_groups):
            rows = file.metadata.row_group(group).num_rows
            if start >= rows:
                start -= rows
                continue
            for batch in file.iter_batches(_BATCH_ROWS, [group], [column], use_threads=False):
                yield batch.column(0)[start:]
                start = max(0, start - len(batch))
