"""Bytes as text, in UTF-8, UTF-16 or Windows-1252."""

import os
import re
from pathlib import Path

from scope_flwr.errors import ScopeError

MOST_TABLE_BYTES = 256_000_000
_PEEKED_BYTES = 65536


def decoded(content: bytes) -> str:
    """Return bytes as text, in whichever of the three encodings fits."""
    from bs4.dammit import UnicodeDammit

    if not content:  # of which the library would warn
        return ""
    # It goes by the byte order mark, and then takes the first of these that fits.
    return UnicodeDammit(content, user_encodings=["utf-8", "windows-1252"]).unicode_markup or ""


def legible(name: str) -> str:
    """Return a file's or folder's name as proper text, even from a disk with another encoding."""
    return decoded(os.fsencode(name)) if re.search("[\udc80-\udcff]", name) else name


def read_text(path: Path, limit: int | None = None) -> str:
    """Return a file's text, or that of its first `limit` bytes, with Unix line ends."""
    try:
        if limit is None:
            check_size(path, path.stat().st_size)
        with path.open("rb") as file:
            text = decoded(file.read(limit))
    except OSError as error:
        raise ScopeError(f"Cannot read {path}: {error.strerror}.") from error
    # Files that were joined end to end have a byte order mark in the middle.
    return re.sub(r"\r\n?", "\n", text).replace("\ufeff", "").rstrip("\x1a\0")


def check_size(path: Path, size: int) -> None:
    """Refuse the table at `path` if `size`, in bytes, is over the limit."""
    if size > MOST_TABLE_BYTES:
        raise ScopeError(
            f"{path} holds {size / 1e6:,.0f} MB, and the limit for a table is "
            f"{MOST_TABLE_BYTES / 1e6:.0f} MB. Split it, or save it as Parquet."
        )


def peek(path: Path) -> str:
    """Return the start of a file that may be a mere note, or "" if it cannot be read."""
    try:
        return read_text(path, _PEEKED_BYTES)
    except ScopeError:
        return ""
