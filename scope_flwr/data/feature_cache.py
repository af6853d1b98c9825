"""One vector for each decoded image, kept in the cache and filled in as images are asked for."""

import os
import zlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import numpy as np

from scope_flwr.data.cache import Cache, entry_key

_FILE = "features.bin"

Compute = Callable[[np.ndarray], Iterator[np.ndarray]]  # rows → their features, part by part


class FeatureFile:
    """The frozen backbone's features for one file of decoded images.

    Each record has a checksum, so one that is absent, torn or damaged is computed again. Processes
    need no lock, because two that write one record write the same features.
    """

    def __init__(
        self, cache: Cache, images: Path, count: int, width: int, maker: Iterable[object]
    ) -> None:
        """Open the entry for `images`, which is a file of `count` decoded images.

        `width` is the length of a vector. `maker` lists all else that the features depend on, such
        as the weights' fingerprint.
        """
        self._record = np.dtype([("features", "<f4", (width,)), ("check", "<u4")])
        self._size = count * self._record.itemsize
        key = entry_key("features", [images.parent.name, count, width, *maker])
        self._hold = cache.get(key, lambda folder: (folder / _FILE).touch(), lambda: self._size)

    def get(self, rows: np.ndarray, compute: Compute) -> np.ndarray:
        """Return float32 [rows, width].

        `compute` is called for the rows that are not yet stored.
        """
        records = np.zeros(len(rows), self._record)
        length = self._record.itemsize
        descriptor = os.open(self._hold.path / _FILE, os.O_RDWR | os.O_CREAT, 0o600)
        try:
            for index, row in enumerate(rows.tolist()):
                stored = os.pread(descriptor, length, row * length).ljust(length, b"\0")
                records[index] = np.frombuffer(stored, self._record)[0]
            pairs = zip(rows, records, strict=True)
            lacking = np.flatnonzero([one["check"] != _check(row, one) for row, one in pairs])
            computed = (features for part in compute(rows[lacking]) for features in part)
            for index, features in zip(lacking.tolist(), computed, strict=True):
                records[index]["features"] = features
                records[index]["check"] = _check(rows[index], records[index])
                os.pwrite(descriptor, records[index].tobytes(), int(rows[index]) * length)
        finally:
            os.close(descriptor)
        return records["features"].copy()

    def close(self) -> None:
        """Let the cache evict the features."""
        self._hold.close()


def _check(row: int, record: np.void) -> int:
    """Never 0, which is what a gap in the file holds."""
    return zlib.crc32(record["features"].tobytes(), int(row)) | 1
