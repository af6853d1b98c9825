"""When two spellings are one name, and which names mean a split."""

import functools
import os
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path

from scope_flwr.data.text import legible

# "full" is a folder or list that repeats the others; the catalog turns it into "no split".
SPLITS = {
    "train": "train",
    "training": "train",
    "val": "val",
    "valid": "val",
    "validation": "val",
    "crossval": "val",
    "dev": "val",
    "test": "test",
    "testing": "test",
    "full": "full",
}
_GENERIC = {"", "data", "default", "image", "images", "img", "imgs", "kfold", "lists", "splits"}
_FILLER = {"kfold", "list", "labels", "split", "manifest", "metadata", "annotations", "index"}


@functools.lru_cache(maxsize=65536)
def fold(name: str) -> str:
    """Return the key under which `Real World`, `real_world` and `Réal-World` are one name."""
    text = unicodedata.normalize("NFKD", legible(name)).casefold()
    # Exports leave invisible characters, and Windows drops a folder's last full stop.
    text = "".join(char for char in text if char.isprintable()).strip().rstrip(".")
    # Only Latin letters lose their accents: in other scripts a mark makes another letter.
    text = re.sub(r"(?<=[a-z])[\u0300-\u036f]+", "", text)
    # A hyphen at either end is a sign (`-1`, `HER2-`), and `1_2` is not `12`.
    text = re.sub(r"(?<=\w)-(?=\w)|[\s_]+", " ", text)
    return unicodedata.normalize("NFC", re.sub(r"(?<!\d) | (?!\d)", "", text))


def as_shown(name: str) -> str:
    """Return a name as it is shown: legible, stripped, and with its accents in one encoding."""
    return unicodedata.normalize("NFC", legible(name)).strip()


class Names:
    """The distinct names among some spellings, sorted, each in its commonest spelling.

    Spellings are one name if they `fold` alike, unless two of them are in one of the sets `beside`.
    """

    def __init__(self, spellings: Iterable[str], beside: Iterable[Collection[str]] = ()) -> None:
        self._apart = {fold(alike[0]) for names in beside for alike in look_alikes(names)}
        uses = Counter(map(as_shown, spellings))
        chosen: dict[str, str] = {}
        for name in sorted(uses, key=lambda name: (sort_key(name), -uses[name], name)):
            chosen.setdefault(self._key(name), name)
        self.names = sorted(chosen.values(), key=lambda name: (sort_key(name), name))
        self._places = {self._key(name): place for place, name in enumerate(self.names)}

    def index(self, spelling: str) -> int:
        """Return the place in `names` of the name that has this spelling."""
        return self._places[self._key(spelling)]

    def of(self, spelling: str) -> str:
        """Return the spelling under which this name is shown."""
        return self.names[self.index(spelling)]

    def _key(self, name: str) -> str:
        return f"/{as_shown(name)}" if fold(name) in self._apart else fold(name)


def look_alikes(names: Iterable[str]) -> list[list[str]]:
    """Return the sets of two or more spellings that fold alike."""
    by_key = defaultdict(set)
    for name in set(names):
        by_key[fold(name)].add(as_shown(name))
    return sorted(sorted(alike) for alike in by_key.values() if len(alike) > 1)


class Lookup:
    """Finds a name among `names` by its spelling, or else as the only one that folds alike."""

    def __init__(self, names: Sequence[str]) -> None:
        self._exact = {as_shown(name): place for place, name in enumerate(names)}
        uses = Counter(map(fold, names))
        self._folded = {fold(n): place for place, n in enumerate(names) if uses[fold(n)] == 1}

    def __call__(self, name: str) -> int:
        """Return the name's index, or −1 if it is not there."""
        return self._exact.get(as_shown(name), self._folded.get(fold(name), -1))


def sort_key(name: str) -> list[str | int]:
    """Order by folded name, with numbers in numeric order."""
    parts = re.split(r"(\d+)", fold(name))
    key: list[str | int] = [int(part) if i % 2 else part for i, part in enumerate(parts)]
    # The tail separates `01` from `1`.
    return [*key, -1, fold(name)]


def split_of(name: str) -> str:
    """Return the split that a folder name or a cell means, or ""."""
    return SPLITS.get(fold(name), "")


def split_in(file_stem: str) -> str:
    """Return the split that a name such as `photo_train_kfold` mentions, or ""."""
    words = re.findall(r"[^\W\d_]+", file_stem)
    splits = {split_of(word) for word in words} - {""}
    if len(splits) > 1:
        splits.discard("full")
    return splits.pop() if len(splits) == 1 else ""  # `train_val` is neither


def split_of_table(path: Path, name: str = "") -> str:
    """Return the split that a table's sheet `name`, file name or folder mentions, or ""."""
    return split_in(name) or split_in(path.stem) or split_of(absolute(path).parent.name)


def domain_from(folders: Iterable[str]) -> str:
    """Name a domain after the innermost folder whose name says something."""
    telling = [name for name in folders if fold(name) not in _GENERIC and not split_of(name)]
    return telling[-1] if telling else "data"


def domain_of_table(path: Path, name: str = "") -> str:
    """Name a domain after a list such as `photo_train.txt`, or else after its folder."""
    words = re.split(r"[_\s.-]+", name or path.stem)
    name = "_".join(word for word in words if not split_of(word) and fold(word) not in _FILLER)
    return domain_from([*absolute(path).parent.parts[-2:], name])


def absolute(path: str | Path) -> Path:
    """Make a path absolute without following links, whose own names carry the labels."""
    return Path(os.path.normpath(Path(path).absolute()))


def some(names: Iterable[str], limit: int = 5) -> str:
    """Join the first few names, and count the rest."""
    listed = list(names)
    rest = f" and {len(listed) - limit} more" if len(listed) > limit else ""
    return ", ".join(listed[:limit]) + rest
