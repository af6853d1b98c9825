"""Fetch images that are packed into a larger file, such as a Parquet file, by their rows."""

from collections.abc import Iterator

import numpy as np

from scope_flwr.data.catalog import Sample
from scope_flwr.errors import ScopeError


class RowCursor:
    """Keeps its place in the last file, so that rows in rising order are each read only once."""

    def __init__(self) -> None:
        self._place = ("", "")
        self._rows: Iterator[bytes | np.ndarray | None] = iter(())
        self._next_row = 0

    def fetch(self, sample: Sample) -> str | bytes | np.ndarray:
        """Return a packed sample's encoded image or array, and any other sample's path."""
        path, column, row = sample.path, sample.column, sample.row
        if sample.unpack is None:
            return path
        if (path, column) != self._place or row < self._next_row:
            self._place, self._next_row = (path, column), row
            self._rows = sample.unpack(path, column, row)
        try:
            for _ in range(row - self._next_row + 1):
                content = next(self._rows, None)
        except ScopeError:
            self._place = ("", "")  # Later row groups may be whole, so the file is opened again.
            raise
        self._next_row = row + 1
        if content is None:
            raise ScopeError(f"{path}, row {row} holds no image bytes.")
        return content
