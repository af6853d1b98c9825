"""MedMNIST's .npz: `train_images` and `train_labels`, and likewise `val` and `test`."""

import math
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

import numpy as np

from scope_flwr.data.catalog import Problem
from scope_flwr.data.names import some
from scope_flwr.data.options import ReadingOptions
from scope_flwr.data.readers.base import DataSource
from scope_flwr.data.readers.packed import PackedReader, Shard
from scope_flwr.data.tables.table import TextTable, cell_text
from scope_flwr.data.text import check_size
from scope_flwr.errors import ScopeError

_PREFIXES = ("train_", "val_", "test_", "")
_MOST_IMAGE_BYTES = 750_000_000


class NpzFiles(PackedReader):
    """Reads arrays of images or of volumes, with any channels last. A file is a domain."""

    name = ".npz files"
    suffixes = (".npz",)

    def shards(self, source: DataSource) -> list[Path]:
        # A file that the user has named is read whatever it holds, to say what it lacks.
        return super().shards(source) if source.path.is_dir() else source.files(self.suffixes)

    def passed_over(self, source: DataSource) -> list[Problem]:
        unread = [str(path) for path in source.files(self.suffixes) if not self.holds_images(path)]
        message = f"These hold no array named images or train_images: {some(unread, 3)}."
        return [Problem("warning", "unread-format", message)] if unread else []

    def holds_images(self, path: Path) -> bool:
        try:
            with _open(path) as archive:
                return bool(_prefixes(archive))
        except ScopeError:
            return True

    def open(self, path: Path, options: ReadingOptions) -> Shard:
        return Shard(_read_table(path), name=path.stem)

    @staticmethod
    def images(path: str, column: str, start: int) -> Iterator[np.ndarray]:
        # They are read one at a time, because a whole array may not fit into memory.
        with _open(path) as archive:
            for prefix in _prefixes(archive):
                with archive.open(f"{prefix}images.npy") as file:
                    (count, *shape), dtype = _shape(file, path)
                    size = math.prod(shape) * dtype.itemsize
                    if start < count:
                        file.seek(start * size, 1)
                    for _ in range(start, count):
                        yield np.frombuffer(file.read(size), dtype).reshape(shape)
                    start = max(0, start - count)


def _read_table(path: Path) -> TextTable:
    rows: list[list[str]] = []
    with _open(path) as archive:
        if not _prefixes(archive):
            names = ", ".join(name.removesuffix(".npy") for name in archive.namelist()[:20])
            raise ScopeError(
                f"{path} needs the arrays train_images and train_labels, and has: {names}."
            )
        width = 1
        for prefix in _prefixes(archive):
            with archive.open(f"{prefix}images.npy") as file:
                count = _shape(file, path)[0][0]
            check_size(path, 8 * count)
            labels = np.full((count, width), "")
            if (name := f"{prefix}labels.npy") in archive.namelist():
                check_size(path, archive.getinfo(name).file_size)
                with archive.open(name) as file:
                    labels = np.lib.format.read_array(file, allow_pickle=False)
            if len(labels) != count:
                raise ScopeError(f"{path} has {count} {prefix}images, and {len(labels)} labels.")
            width = math.prod(labels.shape[1:])
            cells = labels.reshape(count, width).tolist()
            rows += [[prefix.rstrip("_"), *map(cell_text, row)] for row in cells]
    header = ["split", *(["label"] if width == 1 else map(str, range(width)))]
    return TextTable(path, header, rows, range(len(rows)))


@contextmanager
def _open(path: str | Path) -> Iterator[zipfile.ZipFile]:
    try:
        with zipfile.ZipFile(path) as archive:
            yield archive
    except (OSError, ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise ScopeError(f"{path} is not a whole .npz file: {error}.") from error


def _prefixes(archive: zipfile.ZipFile) -> list[str]:
    return [prefix for prefix in _PREFIXES if f"{prefix}images.npy" in archive.namelist()]


def _shape(file: IO[bytes], path: str | Path) -> tuple[tuple[int, ...], np.dtype]:
    formats = np.lib.format
    is_first = formats.read_magic(file) == (1, 0)
    read = formats.read_array_header_1_0 if is_first else formats.read_array_header_2_0
    shape, by_column, dtype = read(file)
    has_known_axes = len(shape) in (3, 4) or (len(shape) == 5 and shape[4] in (1, 3, 4))
    too_large = math.prod(shape[1:]) * dtype.itemsize > _MOST_IMAGE_BYTES
    if not has_known_axes or by_column or dtype.kind not in "uif" or too_large:
        raise ScopeError(
            f"{path} holds images of shape {shape} and type {dtype}. They must be numbers in C "
            "order, as images × height × width or volumes × depth × height × width, with any "
            "channels last."
        )
    return shape, dtype
