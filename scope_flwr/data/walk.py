"""List the files under a folder, by kind."""

import os
import re
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from scope_flwr.config.groups.scans import USUAL_VIEWS
from scope_flwr.data.catalog import Problem
from scope_flwr.data.names import some
from scope_flwr.errors import ScopeError

_FIRST_IMAGES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".bmp", ".tif", ".tiff", ".gif"),
    *(".ppm", ".pgm", ".pbm"),
)
DICOM_SUFFIXES = (".dcm", ".dicom", ".ima")
SCAN_SUFFIXES = (
    *(".nii", ".nii.gz", ".mp4", ".m4v", ".mov", ".avi", ".mkv", ".webm"),
    *(".mpg", ".mpeg", ".wmv", ".ogv"),
)
SLIDE_SUFFIXES = (".svs", ".ndpi", ".mrxs", ".scn", ".vms", ".vmu", ".bif", ".svslide", ".isyntax")
IMAGE_SUFFIXES = (*_FIRST_IMAGES, *DICOM_SUFFIXES, ".heic", ".heif", *SCAN_SUFFIXES)
ARCHIVE_SUFFIXES = (".zip", ".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz")
ARROW_SUFFIXES = (".parquet", ".arrow")
WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xls", ".ods")
JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
LIST_SUFFIXES = (".txt", ".lst", ".list")
_FIRST_TABLES = (".csv", ".tsv", *LIST_SUFFIXES)
TABLE_SUFFIXES = (*_FIRST_TABLES, *WORKBOOK_SUFFIXES, *JSON_SUFFIXES)

NO_VOLUME_MASKS = (
    "task=segmentation learns the masks of single images, and the data holds volumes or clips. "
    "Save each slice and its mask as a picture, and give those."
)

DEEPEST = 64  # folders
MOST_WAYS = 16  # by which links lead to one folder

_JUNK = {"__macosx", "__pycache__", "thumbs.db", "ehthumbs.db", "desktop.ini", "@eadir", "icon\r"}
_TOOLS_FOLDERS = re.compile(r"\.(_|git|ipynb|cache|thumb|trash|venv|svn|dvc|appledouble)", re.I)
_NOTE_NAMES = ("readme", "license", "licence", "copying", "citation", "makefile", "dicomdir")
_NOTE_SUFFIXES = (
    *(".md", ".rst", ".pdf", ".doc", ".docx", ".html", ".json", ".xml", ".yaml", ".yml"),
    *(".py", ".ipynb", ".sh", ".log", ".bib", ".url", ".md5", ".sha256"),
)


@dataclass
class Listing:
    """The files under a folder, by kind.

    Attributes:
        claimed: files with an ending that belongs to some reader, such as `.parquet`.
        tables: files that may be manifests, split lists or mere notes.
        others: files that are not read, but that might hold labels.
        archives: the archives, but only if there is nothing else to read.
    """

    images: list[Path] = field(default_factory=list)
    claimed: list[Path] = field(default_factory=list)
    tables: list[Path] = field(default_factory=list)
    others: list[Path] = field(default_factory=list)
    archives: list[Path] = field(default_factory=list)
    empty_folders: list[Path] = field(default_factory=list)
    problems: list[Problem] = field(default_factory=list)


def is_junk(name: str) -> bool:
    """Say whether a file or folder is hidden, or was left by a program or a system.

    `~$labels.xlsx` is a workbook's lock, but `.22` is a calibre, and so a class.
    """
    hidden = name.startswith((".", "~$")) and not name[1:2].isdigit()
    return hidden or name.lower() in _JUNK


def stem_of(path: Path) -> str:
    """Return a file's name without its ending, which for `.nii.gz` has two parts."""
    return path.name[: -len(".nii.gz")] if path.name.lower().endswith(".nii.gz") else path.stem


def is_dicom(path: str | Path) -> bool:
    """Say whether a file is DICOM, by its ending or, as scanners often give none, by its mark."""
    name = str(path).lower()
    if name.endswith(IMAGE_SUFFIXES):
        return name.endswith(DICOM_SUFFIXES)
    with suppress(OSError):
        if Path(path).is_file():  # opening a pipe would wait
            with Path(path).open("rb") as file:
                return file.read(132)[128:] == b"DICM"
    return False


def walk(
    root: Path, claimed: tuple[str, ...] = (), later_formats: bool = True, scans: bool | None = None
) -> Listing:
    """Sort the files under `root`, following links. What is not read is counted in a warning.

    Args:
        claimed: the endings that belong to readers.
        later_formats: false to know only the formats of release 0.1.0.
        scans: whether NIfTI and video files are listed among the images. With None they are,
            unless they are only strays among more single images.
    """
    walker = _Walker(root, claimed, later_formats)
    walker.visit(root, frozenset())
    listing, unread = walker.listing, walker.unread
    of_scans = [path for path in listing.images if path.name.lower().endswith(SCAN_SUFFIXES)]
    gifs = sum(path.suffix.lower() == ".gif" for path in listing.images) if of_scans else 0
    are_strays = 2 * len(of_scans) < len(listing.images) - gifs or bool(listing.claimed)
    if of_scans and not (scans or (scans is None and not are_strays)):
        listing.images = [p for p in listing.images if not p.name.lower().endswith(SCAN_SUFFIXES)]
        unread = sorted(unread + of_scans)
    if later_formats and not (listing.images or listing.claimed):
        listing.archives = [path for path in unread if path.name.lower().endswith(ARCHIVE_SUFFIXES)]
        unread = sorted(set(unread) - set(listing.archives))
    listing.others += [path for path in unread if not path.name.lower().endswith(ARCHIVE_SUFFIXES)]
    if unread:
        kinds = Counter(path.suffix.lower() or "with no ending" for path in unread)
        message = (
            f"{len(unread)} files are in formats that are not read "
            f"({some(f'{count} {kind}' for kind, count in kinds.most_common())}): "
            f"{some(map(str, unread), 3)}. Convert any images among them to PNG or JPEG."
        )
        if any(path.name.lower().endswith(SLIDE_SUFFIXES) for path in unread):
            message += " Whole slides are not read: give each one's tiles in a folder, as a scan."
        if of_scans and scans is False:
            message += " Volumes and videos need a run or a model of scans."
        elif of_scans and scans is None and are_strays:
            message += f" To read the volumes and videos too, give views={USUAL_VIEWS}."
        listing.problems.append(Problem("warning", "unread-format", message))
    if walker.hidden:
        message = f"Hidden folders with images are left out: {some(map(str, walker.hidden))}."
        listing.problems.append(Problem("warning", "hidden-folder", message))
    return listing


class _Walker:
    def __init__(self, root: Path, claimed: tuple[str, ...], later_formats: bool) -> None:
        self.listing, self._root = Listing(), root
        self._claimed, self._later_formats = claimed, later_formats
        self.unread: list[Path] = []
        self.hidden: list[Path] = []
        self._ways: Counter[Path] = Counter()

    def visit(self, folder: Path, above: frozenset[Path]) -> None:
        real, listing = folder.resolve(), self.listing
        if real in above:  # a link back to a parent
            return
        self._ways[real] += 1
        if len(above) > DEEPEST:
            raise ScopeError(f"The folders in {self._root} are nested more than {DEEPEST} deep.")
        if self._ways[real] > MOST_WAYS:
            raise ScopeError(
                f"Links in {self._root} lead to {real} by more than {MOST_WAYS} ways. "
                "Remove those by which the folders point at each other."
            )
        try:
            with os.scandir(folder) as children:
                names = sorted(child.name for child in children)
        except OSError as error:
            message = f"Cannot list {folder}: {error.strerror}."
            listing.problems.append(Problem("error", "unreadable-folder", message))
            return
        before, is_leaf = len(listing.images), True
        for name in names:
            path = folder / name
            if is_junk(name):
                self.hidden += [path] * _hides_images(path)
            elif os.path.isdir(path):  # noqa: PTH112 - never raises, unlike Path.is_dir
                is_leaf = False
                self.visit(path, above | {real})
            else:
                self._sort(path)
        if is_leaf and len(listing.images) == before:
            listing.empty_folders.append(folder)

    def _sort(self, path: Path) -> None:
        listing, name, later = self.listing, path.name.lower(), self._later_formats
        if name.endswith(IMAGE_SUFFIXES if later else _FIRST_IMAGES):
            listing.images.append(path)
        elif name.endswith(self._claimed if later else ".parquet"):
            listing.claimed.append(path)
        elif name.endswith(TABLE_SUFFIXES if later else _FIRST_TABLES):
            listing.tables.append(path)
        elif name.endswith((".xml", ".yaml", ".yml")):
            listing.others.append(path)
        elif not (name.endswith(_NOTE_SUFFIXES) or name.startswith(_NOTE_NAMES)):
            (listing.images if later and is_dicom(path) else self.unread).append(path)


def _hides_images(path: Path) -> bool:
    if not path.name.startswith(".") or _TOOLS_FOLDERS.match(path.name):
        return False
    _, _, files = next(os.walk(path), ("", [], []))
    return any(name.lower().endswith(IMAGE_SUFFIXES) for name in files)
