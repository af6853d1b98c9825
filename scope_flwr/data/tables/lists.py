"""Split lists: text files with a line `path label` for each image."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from scope_flwr.data.catalog import Entry, Problem, note
from scope_flwr.data.layouts.inferred import Place, place_images
from scope_flwr.data.names import domain_of_table, fold, some, split_of_table
from scope_flwr.data.tables.locator import ImagesByName, Locator
from scope_flwr.data.text import peek, read_text
from scope_flwr.data.walk import IMAGE_SUFFIXES
from scope_flwr.errors import ScopeError

_LINE = re.compile(r"""["']?(?P<path>.*?\.\w+)["']?[\s,;]+["']?(?P<label>\d+)(\.0+)?["']?[,;]*""")


@dataclass(frozen=True)
class _Line:
    where: str
    image: Path
    number: int


def is_list(path: Path) -> bool:
    """Say whether a file found among the data is a split list, and not a note."""
    lines = [line for _, line in _lines(peek(path))][:20]
    matches = filter(None, map(_LINE.fullmatch, lines))
    return 2 * sum(m["path"].lower().endswith(IMAGE_SUFFIXES) for m in matches) >= len(lines) > 0


def read_lists(
    paths: Sequence[Path], data_dir: Path | None, stems: ImagesByName, problems: list[Problem]
) -> list[Entry]:
    """Read lists together. Where their numbers follow the folders, the folders name the classes.

    So it does not matter whether numbers start from 0 or 1, or differ from list to list.
    """
    read = {path: _read_list(path, data_dir, stems, problems) for path in paths}
    lists = {path: lines for path, lines in read.items() if lines}
    if not lists:
        return []
    places = place_images({line.image for lines in lists.values() for line in lines})
    numbering = {path: _numbering(lines, places) for path, lines in lists.items()}
    by_folder = all(numbering.values()) or any(len(numbers) > 1 for numbers in numbering.values())
    source = "the folders that they follow" if by_folder else "their numbers"
    problems.append(note(f"Read the lists {some(map(str, lists))}: classes from {source}."))

    entries = []
    for path, lines in lists.items():
        if by_folder and not numbering[path]:
            message = f"The labels in {path} do not follow the class folders, as the others do."
            problems.append(Problem("error", "conflicting-label", message))
        for line in lines:
            place = places[line.image]
            expected = numbering[path].get(place.label, line.number)
            if by_folder and line.number != expected:
                message = (
                    f"{line.where}: the label is {line.number}, but the other images in "
                    f"'{place.label}' have {expected}."
                )
                problems.append(Problem("error", "conflicting-label", message))
            entries.append(
                Entry(
                    name=str(line.image),
                    path=str(line.image),
                    domain=place.domain if by_folder else domain_of_table(path),
                    label=place.label if by_folder else str(line.number),
                    split=split_of_table(path) or place.split,
                )
            )
    return entries


def _lines(text: str) -> list[tuple[int, str]]:
    numbered = enumerate((line.strip() for line in text.split("\n")), start=1)
    return [(number, line) for number, line in numbered if line and not line.startswith("#")]


def _read_list(
    path: Path, data_dir: Path | None, stems: ImagesByName, problems: list[Problem]
) -> list[_Line]:
    rows = []
    for number, text in _lines(read_text(path)):
        where = f"{path}, line {number}"
        if match := _LINE.fullmatch(text):
            rows.append((where, match["path"], int(match["label"])))
        elif rows or any(suffix in text.lower() for suffix in IMAGE_SUFFIXES):  # else a title
            message = f"{where} is not a path and a class number: '{text[:100]}'."
            problems.append(Problem("error", "bad-row", message))
    try:
        if not rows:
            raise ScopeError(f"{path} has no lines of the form `path label`.")
        locator = Locator(path, [written for _, written, _ in rows], data_dir, stems)
    except ScopeError as error:
        problems.append(Problem("error", "missing-images", str(error)))
        return []
    lines = []
    for where, written, label in rows:
        if image := locator.find(written):
            lines.append(_Line(where, image, label))
        else:
            message = f"{where}: {locator.why_missing(written)}"
            problems.append(Problem("error", "missing-file", message))
    return lines


def _numbering(lines: list[_Line], places: dict[Path, Place]) -> dict[str, int]:
    """Map each class folder to its number, or return {} if folders and numbers are unrelated."""
    votes: dict[str, Counter[int]] = defaultdict(Counter)
    for line in lines:
        votes[places[line.image].label][line.number] += 1
    usual = {folder: counts.most_common(1)[0][0] for folder, counts in votes.items()}
    agreeing = sum(votes[folder][number] for folder, number in usual.items())
    one_to_one = "" not in usual and len(set(usual.values())) >= len(set(map(fold, usual)))
    # A few odd lines are mistakes to report, but one folder with two labels is a flat layout.
    needed = len(lines) * (0.8 if len(usual) > 1 else 1)
    return usual if one_to_one and agreeing >= needed else {}
