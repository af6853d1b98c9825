"""CSV manifests with `path`, `label` and `domain` columns, as spreadsheets save them."""

import csv
import io
import itertools
from dataclasses import replace
from pathlib import Path

from scope_flwr.data.catalog import Entry, Problem
from scope_flwr.data.columns import cell_text, find_columns, split_cell
from scope_flwr.data.folders import place_images
from scope_flwr.data.names import domain_of_table, fold, split_in
from scope_flwr.data.text import Locator, peek, read_text
from scope_flwr.errors import ScopeError

_TITLE_ROWS = 30  # how far down the header may be
_NO_VALUE = {"NA", "N/A", "n/a", "#N/A", "NaN", "nan", "NULL", "null"}


def is_manifest(path: Path) -> bool:
    """Say whether a file found among the data is a manifest, and not saved predictions."""
    header = _find_header(peek(path))
    if header is None:
        return False
    return "label" in find_columns(header[2]) and "confidence" not in map(fold, header[2])


def read_manifest(path: Path, data_dir: Path | None, problems: list[Problem]) -> list[Entry]:
    rows = _read_rows(path, problems)
    if not any(row["path"] for _, row in rows):
        raise ScopeError(f"{path} lists no images.")
    locator = Locator(path, [row["path"] for _, row in rows if row["path"]], data_dir)
    domain = domain_of_table(path)
    entries = []
    for where, row in rows:
        if empty := [role for role in ("path", "domain") if row.get(role) == ""]:
            problems.append(Problem("error", "bad-row", f"{where} has no {empty[0]}."))
            continue
        image = locator.find(row["path"])
        if image is None:
            message = f"{where}: {row['path']} is not in {locator.base}."
            problems.append(Problem("error", "missing-file", message))
            continue
        try:
            split = split_cell(row.get("split", ""), where) or split_in(path.stem)
        except ScopeError as error:
            problems.append(Problem("error", "bad-row", str(error)))
            continue
        label, group = (row.get(role, "") for role in ("label", "group"))
        entries.append(
            Entry(
                name=str(image),
                path=str(image),
                domain=row.get("domain", domain),
                label="" if label in _NO_VALUE else label,
                split=split,
                group="" if group in _NO_VALUE else group,
            )
        )
    return entries if "domain" in rows[0][1] or not entries else _with_folder_domains(entries)


def _with_folder_domains(entries: list[Entry]) -> list[Entry]:
    """Take domains from paths that read <domain>/<class>/<image>, if all of them do."""
    by_path = place_images(Path(entry.path) for entry in entries)
    places = [(entry, by_path[Path(entry.path)]) for entry in entries]
    if any(fold(entry.label) != fold(place.label) for entry, place in places if entry.label):
        return entries
    return [replace(entry, domain=place.domain or entry.domain) for entry, place in places]


def _read_rows(path: Path, problems: list[Problem]) -> list[tuple[str, dict[str, str]]]:
    """Return each row's place, numbered as a spreadsheet shows it, and its cells by role."""
    text = read_text(path)
    found = _find_header(text)
    if found is None:
        raise ScopeError(
            f"{path} has no header row with a `path` column. A manifest's columns are path, label "
            "and domain, and optionally split and group."
        )
    delimiter, header_row, header = found
    columns = find_columns(header)
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    rows = []
    try:
        for number, cells in enumerate(reader, start=1):
            if number <= header_row or cells == header or not "".join(cells).strip():
                continue
            where = f"{path}, row {number}"
            if "".join(cells[len(header) :]).strip():
                message = f"{where} has more cells than the header. Quote names with '{delimiter}'."
                problems.append(Problem("error", "bad-row", message))
                continue
            cells += [""] * len(header)
            rows.append((where, {role: cell_text(cells[i]) for role, i in columns.items()}))
    except csv.Error as error:
        raise ScopeError(f"{path}, line {reader.line_num}: {error}.") from error
    return rows


def _find_header(text: str) -> tuple[str, int, list[str]] | None:
    """Return the delimiter, row number and cells of the row that names the most columns."""
    best, most = None, 0
    for delimiter in ",;\t|":
        reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
        try:
            for number, cells in enumerate(itertools.islice(reader, _TITLE_ROWS), start=1):
                columns = find_columns(cells)
                if "path" in columns and len(columns) > most:
                    best, most = (delimiter, number, cells), len(columns)
        except csv.Error:
            continue
    return best
