"""List the files under a folder, by kind."""

import os
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

from scope_flwr.data.catalog import Problem
from scope_flwr.data.names import some

IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".bmp", ".tif", ".tiff", ".gif"),
    *(".ppm", ".pgm", ".pbm"),
)
ARCHIVE_SUFFIXES = (".zip", ".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz")
MANIFEST_SUFFIXES = (".csv", ".tsv")
LIST_SUFFIXES = (".txt", ".lst", ".list")

_JUNK = {"__macosx", "__pycache__", "thumbs.db", "ehthumbs.db", "desktop.ini", "@eadir", "icon\r"}
_NOTE_NAMES = ("readme", "license", "licence", "copying", "citation", "makefile")
_NOTE_SUFFIXES = (
    *(".md", ".rst", ".pdf", ".doc", ".docx", ".html", ".json", ".xml", ".yaml", ".yml"),
    *(".py", ".ipynb", ".sh", ".log", ".bib", ".url", ".md5", ".sha256"),
)


@dataclass
class Listing:
    images: list[Path] = field(default_factory=list)
    shards: list[Path] = field(default_factory=list)
    texts: list[Path] = field(default_factory=list)  # may be manifests or split lists
    empty_folders: list[Path] = field(default_factory=list)
    problems: list[Problem] = field(default_factory=list)


def is_junk(name: str) -> bool:
    return name.startswith(".") or name.lower() in _JUNK


def walk(root: Path) -> Listing:
    """Sort the files under `root`, following links. What is not read is counted in a warning."""
    listing = Listing()
    unread: list[Path] = []

    def visit(folder: Path, above: frozenset[Path]) -> None:
        real = folder.resolve()
        if real in above:  # a link back to a parent
            return
        try:
            with os.scandir(folder) as found:
                children = sorted((c for c in found if not is_junk(c.name)), key=lambda c: c.name)
        except OSError as error:
            message = f"Cannot list {folder}: {error.strerror}."
            listing.problems.append(Problem("error", "unreadable-folder", message))
            return
        before = len(listing.images)
        is_leaf = True
        for child in children:
            path, name = folder / child.name, child.name.lower()
            if os.path.isdir(child):  # noqa: PTH112 - never raises, unlike Path.is_dir
                is_leaf = False
                visit(path, above | {real})
            elif name.endswith(IMAGE_SUFFIXES):
                listing.images.append(path)
            elif name.endswith(".parquet"):
                listing.shards.append(path)
            elif name.endswith(MANIFEST_SUFFIXES + LIST_SUFFIXES):
                listing.texts.append(path)
            elif not name.endswith(_NOTE_SUFFIXES) and not name.startswith(_NOTE_NAMES):
                unread.append(path)
        if is_leaf and len(listing.images) == before:
            listing.empty_folders.append(folder)

    visit(root, frozenset())
    if unread:
        kinds = Counter(path.suffix.lower() or "with no ending" for path in unread)
        message = (
            f"{len(unread)} files are in formats that are not read "
            f"({some(f'{count} {kind}' for kind, count in kinds.most_common())}): "
            f"{some(map(str, unread), 3)}. Convert any images among them to PNG or JPEG."
        )
        listing.problems.append(Problem("warning", "unread-format", message))
    return listing
