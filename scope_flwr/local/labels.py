"""to_label.csv, and the tables and class folders from which a site's labels can also come."""

import difflib
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import numpy as np

from scope_flwr.config.groups.reading import AUTO
from scope_flwr.data.names import Lookup, absolute, fold, some
from scope_flwr.data.options import ReadingOptions
from scope_flwr.data.sources import list_images
from scope_flwr.data.tables.finding_cells import meaning_of
from scope_flwr.data.tables.table import TextTable, cell_text, read_tables
from scope_flwr.errors import ScopeError
from scope_flwr.files import spreadsheet_text, write_atomically
from scope_flwr.inference.table import line
from scope_flwr.local.pool import GIVEN, Pool

FILE_NAME = "to_label.csv"
CANT_TELL, NO_FINDING, JOINER = "?", "none", "|"
_COLUMNS = ("path", "label", "purpose")
_PATH_NAMES = ("path", "file", "filename", "filepath", "image", "imagepath")
_LABEL_NAMES = ("label", "labels", "class", "diagnosis", "finding", "findings")
_CANNOT_TELL = ("?", "can't tell", "can’t tell", "cant tell", "cannot tell")
# People write these where they have no label, so none is taken for a class unless it is meant.
_NO_ANSWERS = ("n/a", "na", "#n/a", "x", "skip", "unknown", "unsure", "unclear", "none")
_IF_NEW = "If this is a new class, say so with --new-class, or new_classes= in Python."


class Given(NamedTuple):
    """One label as a user gave it. `beside` is the folder from which its `path` may start."""

    path: str
    label: str
    beside: Path
    others: dict[str, str]  # The row's further cells, such as a note.


@dataclass
class Sheet:
    """The content of to_label.csv: each image's label and further cells, by its number."""

    labels: dict[int, str] = field(default_factory=dict)
    others: dict[int, dict[str, str]] = field(default_factory=dict)

    @classmethod
    def read(cls, path: Path, pool: Pool) -> "Sheet":
        """Read it as a spreadsheet may have saved it. If it is gone, nothing has a label."""
        sheet, finder = cls(), Finder(pool)
        for row in read_table(path, ReadingOptions(), ()) if path.exists() else ():
            if (number := finder.number(row)) is None:
                raise ScopeError(
                    f"{path} lists {row.path}, which is not one of the site's images. Give further "
                    "images in a table of their own, with --labels."
                )
            if row.label and sheet.labels.setdefault(number, row.label) != row.label:
                raise ScopeError(f"{path} gives {row.path} two different labels.")
            sheet.others[number] = row.others
        return sheet

    def write(self, path: Path, pool: Pool) -> None:
        """Write it whole or not at all, with any columns that the user has added."""
        further = list(dict.fromkeys(name for cells in self.others.values() for name in cells))
        lines = [line([*_COLUMNS, *further])]
        for number, purpose in self.purposes(pool).items():
            cells = [pool.images[number].name, self.labels.get(number, ""), purpose]
            cells += [self.others.get(number, {}).get(name, "") for name in further]
            lines.append(line(map(spreadsheet_text, cells)))
        # With the mark at its start, Excel reads names that are not in ASCII.
        is_ascii = (text := "".join(lines)).isascii()
        write_atomically(path, text.encode("ascii" if is_ascii else "utf-8-sig", "surrogateescape"))

    def purposes(self, pool: Pool) -> dict[int, str]:
        """The pool's images to label, and then any others that the user has labelled."""
        asked = pool.purposes()
        return asked | {n: GIVEN for n in (*self.others, *self.labels) if n not in asked}


class Finder:
    """Finds an image of the pool by its path, or by as much of the path's end as tells it apart."""

    def __init__(self, pool: Pool) -> None:
        self._images = pool.images
        self._by_name = {image.name: number for number, image in enumerate(pool.images)}
        self._by_name |= {part: n for n, image in enumerate(pool.images) for part in image.parts}
        self._by_file_name = defaultdict(list)
        for number, image in enumerate(pool.images):
            self._by_file_name[PurePosixPath(image.name).name].append(number)

    def number(self, given: Given) -> int | None:
        """The image's number, or None if the pool does not have it."""
        if given.path in self._by_name:
            return self._by_name[given.path]
        if file := file_of(given):
            return self._by_name.get(str(file))
        ending = PurePosixPath(given.path.replace("\\", "/"))
        named = self._by_file_name[ending.name]
        fitting = [n for n in named if f"/{self._images[n].name}".endswith(f"/{ending}")]
        if len(fitting) > 1:
            names = some((self._images[number].name for number in fitting), 3)
            raise ScopeError(f"{given.path} could be any of {names}. Give more of its path.")
        return fitting[0] if fitting else None


def file_of(given: Given) -> Path | None:
    """The file that a row names, from the table's folder or else from the working one."""
    places = (given.beside / given.path, Path(given.path).expanduser())
    return next((absolute(place) for place in places if place.is_file()), None)


def read_labels(path: Path, options: ReadingOptions, findings: Sequence[str]) -> list[Given]:
    """The labels of a table, or of a folder with one subfolder for each class.

    Args:
        findings: The model's, if it has findings. A table may then have a column for each.
    """
    if not path.exists():
        raise ScopeError(f"There is no file or folder '{path}' to read labels from.")
    if not path.is_dir():
        return [row for row in read_table(path, options, findings) if row.label]
    root, labels = absolute(path), []
    for sample in _files(root):
        folders = sample.relative_to(root).parts[:-1]
        if not folders:
            raise ScopeError(f"{sample} is in no class folder. Give {path} one for each class.")
        labels.append(Given(str(sample), folders[0], root, {}))
    return labels


def read_table(path: Path, options: ReadingOptions, findings: Sequence[str]) -> list[Given]:
    """Each row that names an image, with its label or an empty one."""
    rows = []
    for table in read_tables(path, options):
        if table.overlong:
            raise ScopeError(f"{table}, row {table.overlong[0]} has more cells than the header.")
        paths = _column(table, options.path_column, _PATH_NAMES)
        labels = _column(table, options.label_column, _LABEL_NAMES)
        wide = {n: findings[f] for n, f in enumerate(map(Lookup(findings), table.header)) if f >= 0}
        if paths is None or (labels is None and not wide):
            raise ScopeError(
                f"{table} needs the columns `path` and `label`, and has {some(table.header, 8)}. "
                "Rename them, or name them with path_column= and label_column=."
            )
        for cells in ([_as_typed(cell) for cell in row] for row in table.rows):
            label = _joined(cells, wide, findings) if labels is None else cells[labels]
            if len(label.splitlines()) > 1:
                raise ScopeError(
                    f"In {table}, the label of {cells[paths]} has several lines. Look for a "
                    "quotation mark that is not closed."
                )
            others = {
                name: cells[n]
                for n, name in enumerate(table.header)
                if n not in (paths, labels) and fold(name) != "purpose" and name
            }
            if cells[paths]:
                rows.append(Given(cells[paths], label, path.parent, others))
            elif label:
                raise ScopeError(f"{table} has the label '{label}' in a row with no path.")
    return rows


def names_in(label: str, has_findings: bool) -> list[str]:
    """The classes or findings that a label names. `?name` says that a finding is not known."""
    if label.lower() in _CANNOT_TELL or (has_findings and label.lower() == NO_FINDING):
        return []
    names = re.split(r"[|;]", label) if has_findings else [label]
    return [name.strip() for name in names if name.strip()]


def tells(label: str) -> bool:
    """Whether a label says anything of its image."""
    return bool(label) and label.lower() not in _CANNOT_TELL


def new_classes(labels: Iterable[str], classes: Sequence[str], has_findings: bool) -> list[str]:
    """The names in `labels` that are none of `classes`, each in its first spelling."""
    known, added = Lookup(classes), dict[str, str]()
    for name in (name for label in labels for name in names_in(label, has_findings)):
        if known(name) < 0 and not (has_findings and name.startswith(CANT_TELL)):
            added.setdefault(fold(name), name)
    return list(added.values())


def refuse_slips(names: Sequence[str], classes: Sequence[str], meant: Sequence[str]) -> None:
    """Raise if a new class looks like a slip of the hand, unless it is `meant`."""
    for place, name in enumerate(names):
        if Lookup(meant)(name) >= 0:
            continue
        if fold(name) in _NO_ANSWERS or not any(map(str.isalnum, name)):
            hint = f"Write {CANT_TELL} where you cannot tell."
            raise ScopeError(f"The model has no class '{name}'. {hint} {_IF_NEW}")
        # Names such as grade2 and grade3 are alike on purpose.
        digits, earlier = re.findall(r"\d", name), (*classes, *names[:place])
        others = {fold(other): other for other in earlier if re.findall(r"\d", other) == digits}
        near = difflib.get_close_matches(fold(name), others, n=1, cutoff=0.8)
        near += [other for other in others if other.startswith(fold(name))]
        if near or (name.isdigit() and not any(map(str.isdigit, classes))):
            hint = f"Did you mean '{others[near[0]]}'?" if near else f"It has {some(classes, 10)}."
            raise ScopeError(f"The model has no class '{name}'. {hint} {_IF_NEW}")


def refuse_unknown_doubts(labels: Iterable[str], findings: Sequence[str]) -> None:
    """Raise if `?name` names no finding, since the one that was meant would count as absent."""
    known = Lookup(findings)
    for name in (name for label in labels for name in names_in(label, has_findings=True)):
        if known(name.removeprefix(CANT_TELL)) < 0:
            raise ScopeError(f"'{name}' names none of the findings {some(findings, 20)}.")


def as_targets(labels: Sequence[str], classes: Sequence[str], has_findings: bool) -> np.ndarray:
    """Each label's class number, or labels × findings of 1, 0, or −1 for unknown."""
    lookup = Lookup(classes)
    if not has_findings:
        return np.array(list(map(lookup, labels)), np.int64)
    targets = np.zeros((len(labels), len(classes)), np.int64)
    for row, label in zip(targets, labels, strict=True):
        for name in names_in(label, has_findings=True):
            if (place := lookup(name.removeprefix(CANT_TELL))) >= 0:
                row[place] = -1 if name.startswith(CANT_TELL) else 1
    return targets


def _files(root: Path) -> list[Path]:
    samples = list_images([root], []).samples
    return [absolute(path) for sample in samples for path in sample.parts or [sample.path]]


def _column(table: TextTable, stated: str, usual: Sequence[str]) -> int | None:
    header = [re.sub(r"[\W_]", "", name).lower() for name in table.header]
    wanted = usual if stated == AUTO else [re.sub(r"[\W_]", "", stated).lower()]
    return next((header.index(name) for name in wanted if name in header), None)


def _as_typed(cell: str) -> str:
    """Without the mark that keeps a spreadsheet from running it."""
    return re.sub(r"^'(?=[=+\-@])", "", cell_text(cell))


def _joined(cells: list[str], columns: dict[int, str], findings: Sequence[str]) -> str:
    """One label for a row with a column for each finding. A blank, or no column, is unknown."""
    meanings = {name: meaning_of(cells[n]) for n, name in columns.items() if cells[n]}
    for name in (name for name, meaning in meanings.items() if meaning is None):
        raise ScopeError(f"The column of {name} holds a cell that is neither 1, 0 nor blank.")
    signs = {1: "", -1: CANT_TELL}
    parts = [signs[m] + name for name in findings if (m := meanings.get(name, -1)) in signs]
    return (JOINER.join(parts) or NO_FINDING) if meanings else ""
