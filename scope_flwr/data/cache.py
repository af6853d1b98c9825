"""A bounded, private store for decoded images, unpacked archives and the demo.

An entry is a folder. It is built as `<key>.partial` and published by a rename, so a folder with
its final name is whole. Whoever uses an entry keeps a lock file in `holds/`. The system drops the
locks of a process that dies, so a killed run holds nothing and its partial entry is swept away.
"""

import errno
import hashlib
import json
import os
import shutil
import uuid
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
from filelock import FileLock, Timeout

from scope_flwr.errors import ScopeError

FORMAT_VERSION = 1
GB = 10**9
_SIZE_FILE = "bytes"


def entry_key(kind: str, parts: Iterable[object]) -> str:
    """Name an entry after everything that its content depends on."""
    digest = hashlib.sha256()
    for part in parts:
        digest.update(json.dumps(part).encode())
    return f"{kind}-v{FORMAT_VERSION}-{digest.hexdigest()[:24]}"


def file_stamp(path: str | Path) -> list[int]:
    """Return numbers that change with a file, even if a copy keeps its size and date."""
    try:
        status = Path(path).stat()
    except OSError:
        return []
    return [status.st_size, status.st_mtime_ns, status.st_ctime_ns]


def write_rows(path: Path, shape: tuple[int, ...], rows: Iterable[np.ndarray]) -> None:
    """Write a uint8 array of `shape` as a .npy file, with only one row in memory at a time."""
    # These are plain writes, because a full disk kills a process that writes through a memory map.
    with path.open("wb") as file:
        header = {"descr": "|u1", "fortran_order": False, "shape": shape}
        np.lib.format.write_array_header_1_0(file, header)
        file.writelines(row.tobytes() for row in rows)
        file.flush()
        os.fsync(file.fileno())


class Hold:
    """Protects the entry at `path` from eviction until it is closed or collected."""

    def __init__(self, path: Path, lock_file: Path) -> None:
        self.path = path
        lock = _lock(lock_file)
        lock.acquire()
        self._release = weakref.finalize(self, _release, lock, os.getpid())

    def close(self) -> None:
        """Let the cache evict the entry. Closing it twice does no harm."""
        self._release()


class Cache:
    """The cache in `folder`, which evicts its least recently used entries to stay in `max_gb`.

    Several processes may use one cache at the same time.
    """

    def __init__(self, folder: Path, max_gb: float) -> None:
        self.folder = Path(folder).expanduser().absolute()
        self.max_gb = max_gb
        # The folder may hold other things, or serve other users, so only this part is touched.
        self.root = self.folder / f"scope-flwr-{os.getuid()}"
        self._entries = self.root / "entries"
        self._holds = self.root / "holds"

    @property
    def size(self) -> int:
        """The number of bytes in use."""
        return _folder_size(self._entries)

    def clear(self) -> int:
        """Remove every entry that no live run holds, and return the bytes freed."""
        if not self.root.exists():
            return 0
        with self._explained(), self._guard():
            before = self.size
            for entry in self._unheld():
                self._remove(entry)
            return max(0, before - self.size)

    def get(self, key: str, build: Callable[[Path], None], size: Callable[[], int]) -> Hold:
        """Return a hold on the entry `key`, and build the entry first if it is absent.

        Args:
            key: the entry's name, from `entry_key`.
            build: writes the entry's files into the empty folder that it is given.
            size: gives the bytes to make room for. It is called only if the entry must be built.
        """
        entry = self._entries / key
        with self._explained():
            with self._guard():
                hold = Hold(entry, self._holds / f"{key}.{uuid.uuid4().hex}")
            try:
                with _lock(self.root / "builds" / key):
                    if not entry.exists():
                        self._build(entry, build, size())
                    os.utime(entry)
            except BaseException:
                hold.close()
                raise
        return hold

    def _build(self, entry: Path, build: Callable[[Path], None], size: int) -> None:
        partial = entry.with_suffix(".partial")
        try:
            with self._guard():
                shutil.rmtree(partial, ignore_errors=True)
                self._make_room(size)
                partial.mkdir(mode=0o700)
                # Written first, so that another build counts the room as taken.
                (partial / _SIZE_FILE).write_text(str(size))
            build(partial)
            for path in partial.rglob("*"):
                if not path.is_symlink():
                    path.chmod(0o700 if path.is_dir() else 0o600)
            with self._guard():
                partial.rename(entry)
        finally:
            shutil.rmtree(partial, ignore_errors=True)

    def _make_room(self, size: int) -> None:
        sizes = {entry: _claimed_size(entry) for entry in self._entries.iterdir()}
        unheld = self._unheld()
        held = sum(sizes.values()) - sum(sizes.get(entry, 0) for entry in unheld)
        limit = self.max_gb * GB
        if held + size > limit:
            others = f", and {held / GB:.3g} GB of it is in use" if held else ""
            raise ScopeError(
                f"This data needs {size / GB:.3g} GB in the cache, but cache_gb is "
                f"{self.max_gb:g}{others}. Raise cache_gb, or lower image_size or views."
            )
        used = sum(sizes.values())
        for entry in unheld:
            if entry.suffix or used + size > limit:
                self._remove(entry)
                used -= sizes.get(entry, 0)
        if size > shutil.disk_usage(self.root).free:
            raise OSError(errno.ENOSPC, f"the disk has no room for {size / GB:.3g} GB")

    def _unheld(self) -> list[Path]:
        """List the entries that nobody holds, least recently used first. Needs the guard."""
        held = set()
        for path in list(self._holds.iterdir()):
            try:
                with _lock(path).acquire(timeout=0):
                    path.unlink(missing_ok=True)
            except Timeout:
                held.add(path.stem)
        free = [entry for entry in self._entries.iterdir() if entry.stem not in held]
        return sorted(free, key=lambda entry: entry.stat().st_mtime_ns)

    def _remove(self, entry: Path) -> None:
        # Renamed first, so that a removal cut short leaves nothing that looks whole.
        shutil.rmtree(entry.rename(entry.with_suffix(f".{uuid.uuid4().hex}")))
        (self.root / "builds" / entry.stem).unlink(missing_ok=True)

    def _guard(self) -> FileLock:
        """Return the lock under which entries appear, vanish and become held."""
        self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        self.root.mkdir(mode=0o700, exist_ok=True)
        status = self.root.stat()
        # Network disks may map owners, so a foreign owner alone proves nothing.
        if status.st_uid != os.getuid() and status.st_mode & 0o077:
            raise PermissionError(errno.EACCES, f"{self.root} belongs to another user")
        for folder in (self._entries, self._holds, self.root / "builds"):
            folder.mkdir(mode=0o700, exist_ok=True)
        return _lock(self.root / "lock")

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise ScopeError(
                f"Cannot write the cache in {self.folder}: {error.strerror or error}. Set "
                "cache_dir to another folder, or free space with `scope-flwr cache --clear` "
                "and a lower cache_gb."
            ) from error


def _lock(path: Path) -> FileLock:
    return FileLock(path, mode=0o600, thread_local=False)


def _release(lock: FileLock, owner: int) -> None:
    if os.getpid() == owner:  # a forked worker that exits must not end its parent's hold
        with suppress(OSError):
            Path(lock.lock_file).unlink()
        lock.release()


def _claimed_size(entry: Path) -> int:
    try:
        return int((entry / _SIZE_FILE).read_text())
    except (OSError, ValueError):
        return _folder_size(entry)


def _folder_size(folder: Path) -> int:
    stamps = (file_stamp(Path(top, name)) for top, _, names in os.walk(folder) for name in names)
    return sum(stamp[0] for stamp in stamps if stamp)
