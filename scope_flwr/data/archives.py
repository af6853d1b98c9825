"""Unpack a zip or tar archive into the cache."""

import gzip
import lzma
import os
import re
import shutil
import stat
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO

from scope_flwr.data.cache import Cache, Hold, entry_key, file_stamp
from scope_flwr.data.walk import is_junk
from scope_flwr.errors import ScopeError

_DAMAGE = (
    *(zipfile.BadZipFile, tarfile.TarError, zlib.error, lzma.LZMAError),
    *(EOFError, NotImplementedError, RuntimeError, UnicodeError),
)


@dataclass(frozen=True)
class _Member:
    name: str
    size: int
    open: Callable[[], IO[bytes] | None]
    link: str | None = None  # its target, from the archive's top


def open_archive(archive: Path, cache: Cache) -> tuple[Hold, Path]:
    """Unpack an archive into the cache, unless it is there already.

    Returns:
        A hold that keeps the files in the cache, and their folder, which is named after the
            archive.
    """
    stem = re.sub(r"(\.tar)?\.\w+$", "", archive.name, flags=re.IGNORECASE).strip(".") or "data"
    inside = Path("files", stem)
    key = entry_key("archive", [str(archive.resolve()), stem, file_stamp(archive)])
    try:
        hold = cache.get(
            key,
            lambda entry: _unpack(archive, entry / inside),
            lambda: sum(member.size for member in _members(archive)),
        )
    except _DAMAGE as error:
        raise _unreadable(archive, error) from error
    return hold, hold.path / inside


def _unreadable(archive: Path, error: Exception) -> ScopeError:
    reason = str(error).split("\n")[0].rstrip(":.")
    return ScopeError(f"{archive} is damaged, cut short or encrypted ({reason}).")


def _members(archive: Path) -> Iterator[_Member]:
    try:
        with archive.open("rb") as file:
            start = file.read(512)
    except OSError as error:
        raise ScopeError(f"Cannot read {archive}: {error.strerror}.") from error
    if re.match(rb"(\xef\xbb\xbf)?\s*<(!doctype|html|head|\?xml|!--)", start, re.IGNORECASE):
        raise ScopeError(
            f"{archive} is an HTML page, not an archive. The download probably ended on a "
            "sign-in or confirmation page: fetch it again in a browser."
        )
    with closing(_zip_members(archive) if start[:2] == b"PK" else _tar_members(archive)) as members:
        for member in members:
            for path in (member.name, member.link or ""):
                if re.match(r"/|[A-Za-z]:/|\.\.(/|$)", os.path.normpath(path)):
                    raise ScopeError(
                        f"{archive} is refused: its member '{member.name}' points outside it."
                    )
            yield member


def _zip_members(archive: Path) -> Generator[_Member, None, None]:
    with zipfile.ZipFile(archive) as file:
        for info in file.infolist():
            name = info.filename.replace("\\", "/")
            if not info.flag_bits & 0x800:  # macOS writes UTF-8 names without saying so
                with suppress(UnicodeError):
                    name = name.encode("cp437").decode()
            link = None
            if stat.S_ISLNK(info.external_attr >> 16):
                with file.open(info) as content:
                    link = str(Path(name).parent / os.fsdecode(content.read(4096)))
            if not name.endswith("/"):
                yield _Member(name, info.file_size, partial(file.open, info), link)


def _tar_members(archive: Path) -> Generator[_Member, None, None]:
    with tarfile.open(archive) as file:
        for info in file:
            content = partial(file.extractfile, info)
            if info.isfile():
                yield _Member(info.name, info.size, content)
            elif info.issym():
                yield _Member(info.name, 0, content, str(Path(info.name).parent / info.linkname))
            elif info.islnk():
                yield _Member(info.name, 0, content, info.linkname)


def _unpack(archive: Path, folder: Path) -> None:
    folder.mkdir(parents=True)
    links = {}
    try:
        for member in _members(archive):
            name = Path(os.path.normpath(member.name))
            if any(map(is_junk, name.parts)):
                continue
            target = folder / name
            target.parent.mkdir(parents=True, exist_ok=True)
            if member.link is not None:
                links[target] = folder / os.path.normpath(member.link)
            elif content := member.open():
                with content, target.open("wb") as copy:
                    shutil.copyfileobj(content, copy)
        # Links come last, so that nothing is written through one.
        for target, source in links.items():
            target.symlink_to(os.path.relpath(source, target.parent))
    except (gzip.BadGzipFile, FileExistsError, IsADirectoryError, NotADirectoryError) as error:
        raise _unreadable(archive, error) from error
