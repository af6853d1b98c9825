"""Notice that a cell or a file speaks of a folder's images, however loosely it names them."""

import re
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from scope_flwr.data.catalog import Entry
from scope_flwr.data.names import fold, split_of
from scope_flwr.data.tables.bookkeeping import CHECKSUM
from scope_flwr.data.text import decoded
from scope_flwr.data.walk import IMAGE_SUFFIXES

_PEEKED_BYTES = 1_000_000
_ENOUGH_IMAGES = 20  # a file that names so many is about the images, however many there are
_PATH = re.compile(r"""[^\x00-\x20"'<>,;:=|()\[\]{}]+""")
_QUOTED = re.compile(r'"([^"\n]* [^"\n]*\.\w{3,4})"')


class Mentions:
    """Finds images by names with another ending, lost zeros, or another machine's folders.

    That is too loose to read labels by, and right for asking whether a file is about the images.
    """

    def __init__(self, entries: Sequence[Entry]) -> None:
        self.entries = entries
        self._by_stem: dict[str, list[tuple[list[str], Entry]]] = defaultdict(list)
        for entry in entries:
            *folders, stem = _parts(entry.path)
            self._by_stem[stem].append((folders[::-1], entry))

    def images_named(self, text: str) -> list[Entry]:
        """Return the images of this name that share the most of its last folders."""
        *folders, stem = _parts(text)
        fitting = self._by_stem.get(stem, [])
        for place, folder in enumerate(reversed(folders)):
            if not (
                closer := [image for image in fitting if image[0][place : place + 1] == [folder]]
            ):
                break
            fitting = closer
        return [entry for _, entry in fitting]

    def are_in(self, cells: Sequence[str]) -> bool:
        """Say whether a column names the images. One of bare numbers must name many of them."""
        distinct = sorted(set(cells) - {""})
        probes = distinct[:: len(distinct) // 200 + 1]
        named = [cell for cell in probes if self.images_named(cell)]
        if all(cell.isdigit() for cell in named):
            is_key = 2 * len(distinct) > len(cells) and 4 * len(distinct) >= len(self.entries)
            named = [cell for cell in named if is_key and len(self.images_named(cell)) == 1]
        return len(named) > 1 and (2 * len(named) > len(probes) or len(named) >= _ENOUGH_IMAGES)

    def in_file(self, path: Path) -> tuple[list[str], set[str]]:
        """Return the images that a file of any format names, and its other words.

        Both are empty unless it names many. Checksums and the names of splits do not count as
        words.
        """
        text = _start_of(path)
        words = {*_QUOTED.findall(text), *_PATH.findall(_QUOTED.sub("", text))}
        named = sorted(word for word in words if not word.isdigit() and self.images_named(word))
        if len(named) < max(3, min(len(self._by_stem) / 4, _ENOUGH_IMAGES)):
            return [], set()
        others = {word for word in words.difference(named) if any(map(str.isalnum, word))}
        return named, {
            word
            for word in others
            if not (split_of(word) or CHECKSUM.fullmatch(word) or _is_image(word))
        }


def _start_of(path: Path) -> str:
    """Return a file's start as text. Binary files, such as pickles, hold names as plain bytes."""
    with suppress(OSError):
        if path.is_file():  # opening a pipe would wait
            with path.open("rb") as file:
                content = file.read(_PEEKED_BYTES)
            is_binary = b"\0" in content and not content.startswith((b"\xff\xfe", b"\xfe\xff"))
            return content.decode("latin-1") if is_binary else decoded(content)
    return ""


def _is_image(name: str) -> bool:
    return name.lower().endswith(IMAGE_SUFFIXES)


def _parts(text: str) -> list[str]:
    *folders, name = re.split(r"[/\\]+", text.strip("*"))
    stem = name.rpartition(".")[0] if _is_image(name) else name
    return [*map(fold, folders), (stem.lstrip("0") or "0") if stem.isdigit() else stem.casefold()]
