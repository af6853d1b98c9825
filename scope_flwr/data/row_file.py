"""Rows of numbers in a temporary file, so that memory does not grow with the images."""

import math
import os
import tempfile
import weakref

import numpy as np


class RowFile:
    """An array that grows by rows, and is indexed with an array of row numbers.

    It is read without a memory map, whose pages would count towards this process's memory.
    """

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115 - closed with this object
        weakref.finalize(self, self._file.close)
        self._like = np.zeros(0)
        self._count = 0

    def __len__(self) -> int:
        return self._count

    def extend(self, rows: np.ndarray) -> None:
        """Append rows, which must have the shape and type of the earlier ones."""
        self._like, self._count = rows[:0].copy(), self._count + len(rows)
        content = memoryview(rows.tobytes())
        while content:
            content = content[self._file.write(content) :]

    def __getitem__(self, numbers: np.ndarray) -> np.ndarray:
        shape = self._like.shape[1:]
        size = math.prod(shape) * self._like.itemsize
        parts = (os.pread(self._file.fileno(), size, number * size) for number in numbers.tolist())
        return np.frombuffer(bytearray().join(parts), self._like.dtype).reshape(-1, *shape)
