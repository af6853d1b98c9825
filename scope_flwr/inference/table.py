"""Predictions as a CSV file, which is replaced only while it is as it was written."""

import csv
import hashlib
import io
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from scope_flwr.errors import ScopeError
from scope_flwr.files import spreadsheet_text, write_atomically

if TYPE_CHECKING:
    from scope_flwr.prediction import Findings, Prediction

_FIRST_COLUMNS = ["path", "label", "confidence"]
_FLAG, FLAGS = "unfamiliar", {True: "true", False: "false", None: ""}


def lines(predictions: Iterable["Prediction"], classes: list[str]) -> Iterator[str]:
    yield line([*_FIRST_COLUMNS, *map(_column, map(spreadsheet_text, classes)), _FLAG])
    for found in predictions:
        numbers = [f"{value:.6f}" for value in (found.confidence, *found.probabilities.values())]
        names = map(spreadsheet_text, (found.path or "", found.label))
        yield line([*names, *numbers, FLAGS[found.unfamiliar]])


def finding_lines(predictions: Iterable["Findings"], classes: list[str]) -> Iterator[str]:
    """As a manifest of findings has them."""
    names = (
        f"p({name})" if name == "labels" else _column(spreadsheet_text(name)) for name in classes
    )
    yield line(["path", "labels", *names, _FLAG])
    for found in predictions:
        said = map(spreadsheet_text, (found.path or "", "|".join(found.labels) or "none"))
        yield line(
            [
                *said,
                *(f"{value:.6f}" for value in found.probabilities.values()),
                FLAGS[found.unfamiliar],
            ]
        )


def line(cells: Iterable[str]) -> str:
    csv.writer(text := io.StringIO(), lineterminator="\n").writerow(cells)
    return text.getvalue()


def check_replaceable(path: Path, images: Sequence[str] | None = None) -> None:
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
    check_replaceable(path, images)  # again: it may have been edited while they were classified
    _mark(path).unlink(missing_ok=True)
    write_atomically(path, (part.encode(errors="surrogateescape") for part in text))
    with suppress(OSError):  # the table's own consistency then has to do
        write_atomically(_mark(path), _digest(path))


def _digest(path: Path) -> bytes:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest().encode()


def _column(label: str) -> str:
    return f"p({label})" if label in (*_FIRST_COLUMNS, _FLAG) else label


def _mark(path: Path) -> Path:
    return path.with_name(f".{path.name}.sha256")


def _is_untouched(path: Path, images: Sequence[str] | None) -> bool:
    if _mark(path).is_file():
        return _mark(path).read_bytes() == _digest(path)
    # A copy has no mark, nor has a file of release 0.1.0. Nothing in it is lost if it lists the
    # same images, and each label and confidence follow from the probabilities.
    try:
        header, *rows = csv.reader(io.StringIO(path.read_bytes().decode(errors="surrogateescape")))
        same_images = images is None or [row[0] for row in rows] == list(
            map(spreadsheet_text, images)
        )
        if header[-1] == _FLAG and all(row[-1] in FLAGS.values() for row in rows):
            header, rows = header[:-1], [row[:-1] for row in rows]
        return (
            same_images and header[:3] == _FIRST_COLUMNS and all(_follows(header, r) for r in rows)
        )
    except (csv.Error, ValueError, LookupError):
        return False


def _follows(header: list[str], row: list[str]) -> bool:
    shares = dict(zip(header[3:], row[3:], strict=True))
    numbers = all(re.fullmatch(r"[01]\.\d{6}", cell) for cell in row[2:])
    return numbers and row[2] == shares[_column(row[1])] == max(shares.values())
