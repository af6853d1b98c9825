"""CSV files, workbooks and JSON as rows of text under a header."""

import csv
import io
import itertools
import json
import re
import zipfile
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from scope_flwr.data.names import fold, some
from scope_flwr.data.options import ReadingOptions
from scope_flwr.data.tables.roles import named_roles
from scope_flwr.data.text import check_size, read_text
from scope_flwr.data.walk import IMAGE_SUFFIXES, JSON_SUFFIXES, WORKBOOK_SUFFIXES
from scope_flwr.errors import ScopeError

JOINER = "|"  # between the items of a cell that holds a list
_TITLE_ROWS = 30  # how far down the header may be
_DELIMITERS = ",;\t|"
_UNNAMED_SHEET = re.compile(r"(sheet|tabelle|feuil|hoja|foglio|blad|planilha)\d*")


@dataclass
class TextTable:
    """A table from any kind of file, with every cell as text.

    Attributes:
        header: the columns' names. Without a header in the file, they are 1, 2 and so on.
        rows: the cells. Each row is as long as the header.
        numbers: each row's number, as a spreadsheet shows it.
        sheet: the sheet's name, if its workbook has several.
        overlong: the numbers of the rows that were left out for having too many cells.
    """

    path: Path
    header: list[str]
    rows: list[list[str]]
    numbers: Sequence[int]
    sheet: str = ""
    delimiter: str = ""
    has_header: bool = True
    overlong: list[int] = field(default_factory=list)

    def __str__(self) -> str:
        return f"{self.path}, sheet {self.sheet}" if self.sheet else str(self.path)

    @property
    def name(self) -> str:
        """The sheet's or the file's name, which may tell the split and the domain."""
        telling = self.sheet and not _UNNAMED_SHEET.fullmatch(fold(self.sheet))
        return self.sheet if telling else self.path.stem

    def column(self, index: int) -> list[str]:
        """Return the cells of one column."""
        return [row[index] for row in self.rows]

    def where(self, index: int) -> str:
        """Name a row for a message, as in `labels.csv, row 7`."""
        return f"{self}, row {self.numbers[index]}"

    def listed_columns(self) -> str:
        """Return a sentence that lists the columns, for a message."""
        if self.has_header:
            return f"Its columns are: {some(filter(None, self.header), 40)}."
        first = zip(self.header, self.rows[0], strict=True)
        return f"It has no header. Its columns are: {some((f'{n} ({c})' for n, c in first), 40)}."


def read_tables(path: Path, options: ReadingOptions) -> list[TextTable]:
    """Read a CSV, text or JSON file as one table, or a workbook as one for each filled sheet."""
    suffix = path.suffix.lower()
    if suffix in WORKBOOK_SUFFIXES:
        return _workbook(path, options)
    text = read_text(path)
    if suffix in JSON_SUFFIXES:
        return [_records(path, text)]
    starts = {d: list(itertools.islice(_split(text[:200_000], d), 99)) for d in _DELIMITERS}
    if suffix != ".csv" and all(_usual_width(rows) < 2 for rows in starts.values()):
        starts[" "] = list(itertools.islice(_split(text[:200_000], " "), 99))
    delimiter = max(starts, key=lambda d: (_header(starts[d], options)[0], _usual_width(starts[d])))
    rows = list(_split(text, delimiter, path))
    table = _table(path, rows, options)
    table.delimiter = delimiter
    return [table]


def cell_text(value: object) -> str:
    """Return a cell as a name. A column of numbers with gaps is often saved as `3.0`."""
    if value is None or value != value:  # NaN
        return ""
    if isinstance(value, list):
        return JOINER.join(map(cell_text, value)) or "none"
    text = str(value).strip()
    return re.sub(r"^(-?\d+)\.0+$", r"\1", text) if text.endswith("0") else text


def _split(text: str, delimiter: str, whole_of: Path | None = None) -> Iterator[list[str]]:
    number = 0
    try:
        for cells in csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True):
            number += 1
            yield cells
    except csv.Error as error:
        if whole_of:
            raise ScopeError(
                f"{whole_of}, row {number + 1} cannot be read ({error}). Is a quote left open?"
            ) from None


def _usual_width(rows: Iterable[Sequence[str]]) -> int:
    widths = Counter(len(row) for row in rows if "".join(row).strip())
    return max(widths, key=lambda width: (widths[width], width), default=0)


def _header(rows: Sequence[Sequence[str]], options: ReadingOptions) -> tuple[int, int]:
    """Find the header, and return how many roles it names and its place among the rows."""
    start = rows[:_TITLE_ROWS]
    roles = [named_roles(row, options) if not _holds_file(row) else {} for row in start]
    # A title or a value may happen to be one such word, but hardly two.
    counts = [len(named) if len(named) > 1 or "path" in named else 0 for named in roles]
    if max(counts, default=0):
        return max(counts), counts.index(max(counts))
    filled = [sum(bool(cell.strip()) for cell in row) for row in rows[:99]]
    most = max(filled, default=0)
    return 0, next((n for n, count in enumerate(filled) if count >= max(most - 1, min(most, 2))), 0)


def _holds_file(row: Sequence[str]) -> bool:
    return any(cell.strip().lower().endswith(IMAGE_SUFFIXES) for cell in row)


def _table(
    path: Path, rows: list[list[str]], options: ReadingOptions, first_number: int = 1
) -> TextTable:
    place = _header(rows, options)[1]
    written = rows[place] if rows else []
    has_header = not _holds_file(written)
    header = [cell.strip() if has_header else str(n) for n, cell in enumerate(written, start=1)]
    numbers: list[int] = []
    table, width = TextTable(path, header, [], numbers, has_header=has_header), len(header)
    for number, cells in itertools.islice(enumerate(rows, first_number), place + has_header, None):
        if (has_header and cells == written) or not "".join(cells).strip():
            continue
        if "".join(cells[width:]).strip():
            table.overlong.append(number)
        else:
            table.rows.append([*map(cell_text, cells[:width]), *[""] * (width - len(cells))])
            numbers.append(number)
    return table


def _workbook(path: Path, options: ReadingOptions) -> list[TextTable]:
    from python_calamine import CalamineError, CalamineWorkbook

    try:
        check_size(path, path.stat().st_size)
        if zipfile.is_zipfile(path):
            with zipfile.ZipFile(path) as packed:
                check_size(path, sum(member.file_size for member in packed.infolist()))
        with CalamineWorkbook.from_path(path) as book:
            sheets = {name: book.get_sheet_by_name(name) for name in book.sheet_names}
    except (OSError, CalamineError, zipfile.BadZipFile) as error:
        raise ScopeError(f"{path} cannot be read as a workbook: {error}.") from None
    sheets = {name: sheet for name, sheet in sheets.items() if sheet.start}
    tables = []
    for name, sheet in sheets.items():
        check_size(path, 16 * sheet.height * sheet.width)
        rows = [list(map(cell_text, row)) for row in sheet.to_python()]
        width = len(rows[0])
        rows = [row + [""] * (width - len(row)) for row in rows]
        tables.append(_table(path, rows, options, (sheet.start or (0, 0))[0] + 1))
        tables[-1].sheet = name if len(sheets) > 1 else ""
    return tables


def _records(path: Path, text: str) -> TextTable:
    """Read JSON Lines, a list of records, or a mapping from each image to its label."""
    by_line = path.suffix.lower() != ".json"
    parts = {n: line for n, line in enumerate(text.split("\n"), 1) if line.strip()}
    records: dict[int, Any] = {}
    for number, part in parts.items() if by_line else [(1, text)]:
        try:
            records[number] = json.loads(part)
        except (ValueError, RecursionError) as error:
            where = f"{path}, line {number}" if by_line else path
            raise ScopeError(f"{where} is not valid JSON: {error}.") from None
    if not by_line:
        whole = records[1]
        if isinstance(whole, dict):
            whole = [{"path": key, "label": value} for key, value in whole.items()]
        records = dict(enumerate(whole if isinstance(whole, list) else [whole], start=1))
    if not all(isinstance(record, dict) for record in records.values()):
        raise ScopeError(f"{path} must hold one record, with named fields, for each image.")
    header = list(dict.fromkeys(key for record in records.values() for key in record))
    check_size(path, 8 * len(header) * len(records))
    rows = [[cell_text(record.get(key)) for key in header] for record in records.values()]
    return TextTable(path, header, rows, list(records))
