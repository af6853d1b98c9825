"""What manifests and split lists share: their encodings, and finding the files they name."""

import codecs
import os
import re
import unicodedata
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from scope_flwr.data.names import some
from scope_flwr.data.walk import is_junk
from scope_flwr.errors import ScopeError

_PROBES = 24  # paths tried against each folder that might hold the images


def read_text(path: Path, limit: int = -1) -> str:
    """Read UTF-8, UTF-16 or Windows-1252 text, or its first `limit` bytes."""
    try:
        with path.open("rb") as file:
            content = file.read(limit)
    except OSError as error:
        raise ScopeError(f"Cannot read {path}: {error.strerror}.") from error
    if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        text = content.decode("utf-16", "replace")
    else:
        try:
            text = codecs.getincrementaldecoder("utf-8-sig")().decode(content, final=limit < 0)
        except UnicodeDecodeError:
            text = content.decode("cp1252", "replace")
    # Files that were joined end to end have a byte order mark in the middle.
    return re.sub(r"\r\n?", "\n", text).replace("\ufeff", "").rstrip("\x1a\0")


def peek(path: Path) -> str:
    """Return the start of a file that may be a mere note, or "" if it cannot be read."""
    try:
        return read_text(path, 65536)
    except ScopeError:
        return ""


class Locator:
    """Finds the files that one manifest or list names, written on whatever system."""

    def __init__(self, table: Path, written: Sequence[str], data_dir: Path | None) -> None:
        self._names: dict[Path, dict[str, list[str]]] = {}
        self.base = data_dir or table.parent
        probes = written[:: max(1, len(written) // _PROBES)]
        for folders in _candidates(table.parent, data_dir):
            hits = {f: sum(self._find(f, text) is not None for text in probes) for f in folders}
            most = max(hits.values(), default=0)
            if not most:
                continue
            best = {folder.resolve(): folder for folder in folders if hits[folder] == most}
            if len(best) > 1:
                raise ScopeError(
                    f"The images of {table} could be in any of {some(map(str, best.values()))}. "
                    "Choose one with data_dir."
                )
            (self.base,) = best.values()
            return
        raise ScopeError(
            f"The images that {table} lists, such as {written[0]}, are not in or near "
            f"{self.base}. Set data_dir to the folder that these paths start from."
        )

    def find(self, written: str) -> Path | None:
        return self._find(self.base, written)

    def _find(self, base: Path, written: str) -> Path | None:
        text = written.replace("\\", "/")
        if _is_file(base / text):
            return Path(os.path.normpath(base / text))
        parts = [part for part in text.split("/") if part not in ("", ".")]
        # An absolute path from another machine: keep at least <domain>/<class>/<image>.
        is_absolute = re.match(r"/|[A-Za-z]:/", text)
        for start in range(max(1, len(parts) - 2) if is_absolute else 1):
            if found := self._respelled(base, parts[start:]):
                return Path(os.path.normpath(found))
        return None

    def _respelled(self, path: Path, parts: list[str]) -> Path | None:
        """Follow `parts` as Windows and macOS do, ignoring letter case and accent encoding."""
        for part in parts:
            if path not in self._names:
                self._names[path] = {}
                with suppress(OSError, ValueError):
                    for child in path.iterdir():
                        self._names[path].setdefault(_loose(child.name), []).append(child.name)
            matches = self._names[path].get(_loose(part), [])
            if part in matches or part == "..":
                path /= part
            elif len(matches) == 1:
                path /= matches[0]
            else:
                return None
        return path if _is_file(path) else None


def _candidates(beside: Path, data_dir: Path | None) -> Iterator[list[Path]]:
    """Yield the folders that paths may start from, the likeliest first."""
    yield [beside]
    if data_dir:
        yield [data_dir]
        yield (children := _subfolders([data_dir]))
        yield _subfolders(children)
        return
    parent = Path(os.path.normpath(beside / ".."))
    yield [parent]
    yield _subfolders([beside])
    yield _subfolders([parent])


def _subfolders(folders: list[Path]) -> list[Path]:
    found = []
    for folder in folders:
        _, names, _ = next(os.walk(folder), ("", [], []))
        found += [folder / name for name in sorted(names) if not is_junk(name)]
    return found


def _is_file(path: Path) -> bool:
    return os.path.isfile(path)  # noqa: PTH113 - never raises, unlike Path.is_file


def _loose(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()
