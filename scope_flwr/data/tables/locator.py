"""Find the files that a manifest or a list names."""

import functools
import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from scope_flwr.data.names import some
from scope_flwr.data.walk import IMAGE_SUFFIXES, is_junk, stem_of
from scope_flwr.errors import ScopeError

_PROBES = 24  # paths tried against each folder that might hold the images


class ImagesByName:
    """Finds images by their names alone, for ids that lack the folder or the ending.

    `images` lists the files, and is called only when they are first needed.
    """

    def __init__(self, images: Callable[[], Sequence[Path]]) -> None:
        self._images = functools.cache(images)

    def files(self, written: str) -> list[Path]:
        """Return the images with this name.

        Any folders that are written must be their last ones.
        """
        *folders, name = _loose(written).replace("\\", "/").removeprefix("./").split("/")
        return [
            path
            for path in self._by_name.get(name, [])
            if not folders or list(map(_loose, path.parent.parts[-len(folders) :])) == folders
        ]

    def with_zeros(self, written: str) -> list[Path]:
        """Return the images named by a number with leading zeros, which a spreadsheet has lost."""
        return self._by_number.get(written, [])

    def in_folder(self, written: str) -> list[Path]:
        """Return the images below the folder of this name, if there is exactly one such folder."""
        *above, name = _loose(written).replace("\\", "/").rstrip("/").split("/")
        fitting = [
            images
            for folder, images in self._by_folder.get(name, {}).items()
            if not above or list(map(_loose, folder.parent.parts[-len(above) :])) == above
        ]
        return fitting[0] if len(fitting) == 1 else []

    def are_named_by(self, cells: Sequence[str]) -> bool:
        """Say whether most of a column's cells name an image."""
        probes = _probes(cells)
        by_text = {text: self.files(re.split(r"[/\\]", text)[-1]) for text in probes}
        # Where each folder counts its images from 1, any column of numbers would name some.
        names = [
            text
            for text, files in by_text.items()
            if len(files) == 1 or (files and not text.isdigit())
        ]
        return 2 * len(names) > len(probes)

    @functools.cached_property
    def _by_name(self) -> dict[str, list[Path]]:
        by_name = defaultdict(list)
        for path in self._images():
            by_name[_loose(path.name)].append(path)
            if path.name.lower().endswith(IMAGE_SUFFIXES):
                by_name[_loose(stem_of(path))].append(path)
        return by_name

    @functools.cached_property
    def _by_number(self) -> dict[str, list[Path]]:
        by_number = defaultdict(list)
        for path in (path for path in self._images() if path.stem.isdecimal()):
            by_number[str(int(path.stem))].append(path)
        return by_number

    @functools.cached_property
    def _by_folder(self) -> dict[str, dict[Path, list[Path]]]:
        by_folder: dict[str, dict[Path, list[Path]]] = defaultdict(lambda: defaultdict(list))
        for path in self._images():
            for folder in path.parents:
                by_folder[_loose(folder.name)][folder].append(path)
        return by_folder


class Locator:
    """Finds the files that one manifest or list names, on whatever system it was written.

    Args:
        table: the manifest or list. Its paths may start from its folder, or from one near it.
        written: its paths, of which some are tried to find that folder.
        data_dir: the setting of that name.
        stems: the images for which bare ids may stand.
        takes_folders: whether a cell may name a folder, and so stand for all its images.
        restores_zeros: whether the id 7 may stand for `007.png`, if no image is called 7.

    Raises:
        ScopeError: if the paths fit no folder, or several equally well.
    """

    def __init__(
        self,
        table: Path,
        written: Sequence[str],
        data_dir: Path | None,
        stems: ImagesByName | None = None,
        takes_folders: bool = False,
        restores_zeros: bool = False,
    ) -> None:
        self._restores_zeros = restores_zeros
        self._names: dict[Path, dict[str, list[str]]] = {}
        self._stems, self._takes_folders = stems, takes_folders
        self.base = data_dir or table.parent
        probes = _probes(written)
        for folders in _candidates(table.parent, data_dir):
            hits = {f: sum(self._find(f, text) is not None for text in probes) for f in folders}
            most = max(hits.values(), default=0)
            if not most:
                continue
            best = {folder.resolve(): folder for folder in folders if hits[folder] == most}
            if len(best) == 1:
                (self.base,) = best.values()
            # Bare names may be spread over several folders, with each name in only one.
            if stems and most < len(probes) and all(len(stems.files(t)) < 2 for t in probes):
                return
            if len(best) > 1:
                raise ScopeError(
                    f"The images of {table} could be in any of {some(map(str, best.values()))}. "
                    "Choose one with data_dir."
                )
            self._stems = None  # a file that is missing here is not to be taken from elsewhere
            return
        if not any(self.find_all(text) or self._named(text) for text in probes):
            raise ScopeError(
                f"The images that {table} lists, such as {''.join(written[:1])}, are not in or "
                f"near {self.base}. Set data_dir to the folder that these paths start from."
            )

    def find(self, written: str) -> Path | None:
        """Return the one file that a cell names, or None."""
        if path := self._find(self.base, written):
            return path
        named = self._named(written)
        return Path(os.path.normpath(named[0])) if len(named) == 1 else None

    def find_all(self, written: str) -> list[Path]:
        """Return the file that a cell names, or the images of the folder that it names."""
        if path := self.find(written):
            return [path]
        return self._stems.in_folder(written) if self._stems and self._takes_folders else []

    def why_missing(self, written: str) -> str:
        """Explain in a sentence why a cell leads to no file."""
        if len(named := self._named(written)) > 1:
            return (
                f"{written} could be any of {some(map(str, named), 3)}. Write its folder and "
                "ending, or choose the folder with data_dir."
            )
        return f"{written} is not in {self.base}."

    def _named(self, written: str) -> list[Path]:
        if not self._stems:
            return []
        named = self._stems.files(written)
        return self._stems.with_zeros(written) if self._restores_zeros and not named else named

    def _find(self, base: Path, written: str) -> Path | None:
        text = written.replace("\\", "/")
        if _is_file(base / text):
            return Path(os.path.normpath(base / text))
        parts = [part for part in text.split("/") if part not in ("", ".")]
        # An absolute path from another machine: keep at least <domain>/<class>/<image>.
        is_absolute = re.match(r"/|[A-Za-z]:/", text)
        for start in range(max(1, len(parts) - 2) if is_absolute else 1):
            if path := self._respelled(base, parts[start:]):
                return Path(os.path.normpath(path))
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


def _probes(written: Sequence[str]) -> Sequence[str]:
    return written[:: max(1, len(written) // _PROBES)]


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
    children = []
    for folder in folders:
        _, names, _ = next(os.walk(folder), ("", [], []))
        children += [folder / name for name in sorted(names) if not is_junk(name)]
    return children


def _is_file(path: Path) -> bool:
    return os.path.isfile(path)  # noqa: PTH113 - never raises, unlike Path.is_file


def _loose(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()
