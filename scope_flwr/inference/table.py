"""Predictions as a CSV file, which is replaced only while it is as it was written."""

import csv
import hashlib
import io
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from scope_flwr.config.groups.run import MULTILABEL
from scope_flwr.errors import ScopeError
from scope_flwr.files import spreadsheet_text, write_atomically
from scope_flwr.inference.predictions import Findings, Prediction

_FIRST_COLUMNS = ["path", "label", "confidence"]
_FLAG_COLUMNS = ["unfamiliar", "unsure"]
FLAGS = {True: "true", False: "false", None: ""}


def lines(
    predictions: Iterable[Prediction | Findings],
    classes: list[str],
    task: str,
    has_unsure: bool,
    has_views: bool = False,
) -> Iterator[str]:
    """Yield the header and a line for each image. Findings are as a table of findings has them."""
    flags = _FLAG_COLUMNS[: 1 + has_unsure]
    last = [*["views"] * has_views, *flags]
    first = ["path", "labels"] if task == MULTILABEL else _FIRST_COLUMNS
    names = [_column(spreadsheet_text(name), [*_FIRST_COLUMNS, *first, *last]) for name in classes]
    yield line([*first, *names, *last])
    for one in predictions:
        if isinstance(one, Findings):
            answer, numbers = "|".join(one.labels) or "none", []
        else:
            answer, numbers = one.label, [one.confidence]
        cells = [*map(spreadsheet_text, (one.path or "", answer))]
        cells += [f"{value:.6f}" for value in (*numbers, *one.probabilities.values())]
        cells += [spreadsheet_text("|".join(one.views or ()))] * has_views
        yield line([*cells, *(FLAGS[getattr(one, flag)] for flag in flags)])


def line(cells: Iterable[str]) -> str:
    """One line of CSV."""
    csv.writer(text := io.StringIO(), lineterminator="\n").writerow(cells)
    return text.getvalue()


def check_replaceable(path: Path, images: Sequence[str] | None = None) -> None:
    """Raise unless writing predictions of `images` to `path` loses nothing."""
    if path.is_dir() or not path.parent.is_dir():
        raise ScopeError(f"--output {path} must name a file in a folder that exists.")
    if not path.exists():
        return
    start = b"not a file"
    if path.is_file():
        with path.open("rb") as file:
            start = file.read(64)
    if start and not re.search(rb"path\W+label(\W+confidence|s\W)", start):
        raise ScopeError(f"--output {path} exists and holds something else than predictions.")
    if start and not _is_untouched(path, images):
        raise ScopeError(
            f"--output {path} has been edited, or cannot be shown to be as it was written. "
            "Choose another name, or remove it."
        )


def write_table(path: Path, text: Iterable[str], images: Sequence[str]) -> None:
    """Write the lines, with a hidden digest beside them that will show an edit."""
    check_replaceable(path, images)  # again: it may have been edited while they were classified
    _mark(path).unlink(missing_ok=True)
    write_atomically(path, (part.encode(errors="surrogateescape") for part in text))
    with suppress(OSError):  # the table's own consistency then has to do
        write_atomically(_mark(path), _digest(path))


def _digest(path: Path) -> bytes:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest().encode()


def _column(label: str, taken: list[str]) -> str:
    return f"p({label})" if label in taken else label


def _mark(path: Path) -> Path:
    return path.with_name(f".{path.name}.sha256")


def _is_untouched(path: Path, images: Sequence[str] | None) -> bool:
    if _mark(path).is_file():
        return _mark(path).read_bytes() == _digest(path)
    # A copy has no mark. Nothing in it is lost if it lists the
    # same images, and each label and confidence follow from the probabilities.
    try:
        header, *rows = csv.reader(io.StringIO(path.read_bytes().decode(errors="surrogateescape")))
        same_images = images is None or [row[0] for row in rows] == list(
            map(spreadsheet_text, images)
        )
        while header[-1] in _FLAG_COLUMNS and all(row[-1] in FLAGS.values() for row in rows):
            header, rows = header[:-1], [row[:-1] for row in rows]
        return (
            same_images and header[:3] == _FIRST_COLUMNS and all(_follows(header, r) for r in rows)
        )
    except (csv.Error, ValueError, LookupError):
        return False


def _follows(header: list[str], row: list[str]) -> bool:
    shares = dict(zip(header[3:], row[3:], strict=True))
    numbers = all(re.fullmatch(r"[01]\.\d{6}", cell) for cell in row[2:])
    named = shares.get(f"p({row[1]})") or shares[row[1]]
    return numbers and row[2] == named == max(shares.values())
