"""A scan of several files that arrives as the bytes of one .zip file, as an upload does."""

import io
import zipfile
from typing import IO

from scope_flwr.data.catalog import Entry
from scope_flwr.data.images import dicom
from scope_flwr.data.images.raw import Unreadable
from scope_flwr.data.names import sort_key
from scope_flwr.data.scans.series import sort_into_series
from scope_flwr.data.walk import IMAGE_SUFFIXES, is_junk

SIGNATURE = b"PK\3\4"
MOST_FILES, MOST_FILE_BYTES, MOST_BYTES = 10_000, 100_000_000, 4_000_000_000


class ZippedScan:
    """Unpacks one file at a time, and only into memory."""

    def __init__(self, file: IO[bytes]) -> None:
        self._archive = zipfile.ZipFile(file)
        sizes = [member.file_size for member in self._archive.infolist()]
        is_large = max(sizes, default=0) > MOST_FILE_BYTES or sum(sizes) > MOST_BYTES
        if is_large or len(sizes) > MOST_FILES:
            raise Unreadable(
                f"it unpacks to more than the limit of {MOST_FILES:,} files, {MOST_BYTES:,} bytes "
                f"in all or {MOST_FILE_BYTES:,} in one"
            )

    def read(self, name: str) -> bytes:
        """Return one file's content."""
        with self._archive.open(name) as member:
            return member.read(MOST_FILE_BYTES)

    def open(self, name: str) -> IO[bytes]:
        """Return one file, opened."""
        return io.BytesIO(self.read(name))

    def parts(self) -> tuple[list[str], bool]:
        """Return the names of the scan's files in order, and whether they are DICOM.

        Raises:
            Unreadable: unless it holds one DICOM series, or else pictures in one folder.
        """
        names = [
            name
            for name in sorted(self._archive.namelist(), key=sort_key)
            if not name.endswith(("/", "DICOMDIR")) and not any(map(is_junk, name.split("/")))
        ]
        if dicoms := [name for name in names if self._is_dicom(name)]:
            entries = [Entry(name, name, "", "", scan="upload") for name in dicoms]
            if len(series := sort_into_series(entries, self.open).series) != 1:
                raise Unreadable(f"it holds {len(series)} DICOM series, and must hold one")
            return [one.entry.path for one in series[0]], True
        pictures = [name for name in names if name.lower().endswith(IMAGE_SUFFIXES)]
        if len({name.rpartition("/")[0] for name in pictures}) != 1:
            raise Unreadable("it must hold one scan's slices or tiles, in one folder")
        return pictures, False

    def _is_dicom(self, name: str) -> bool:
        with self._archive.open(name) as member:
            return dicom.has_mark(member.read(132), name)
