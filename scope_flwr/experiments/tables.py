"""Write a study's summary as JSON, Markdown, CSV and LaTeX."""

import csv
import io
import re
from collections import defaultdict
from pathlib import Path
from typing import Any

from scope_flwr.experiments import latex, marks
from scope_flwr.experiments.row_names import with_readable_names
from scope_flwr.files import spreadsheet_text, write_atomically, write_json

_UNADAPTED = "The same models without adapting to the held-out images, as with --no-adapt."


def write_tables(folder: Path, summary: dict[str, Any]) -> None:
    """Write summary.json, table.md, table.csv and table.tex into a study's folder."""
    write_json(folder / "summary.json", summary)
    for suffix, text in {"md": markdown, "csv": _csv, "tex": _latex}.items():
        write_atomically(folder / f"table.{suffix}", text(summary).encode())


def parts(summary: dict[str, Any]) -> list[dict[str, Any]]:
    """The summary, and then one like it with the scores without adapting, if it has those."""
    if not summary["rows"][0]["unadapted"]:
        return [summary]
    rows = [row | row["unadapted"] for row in summary["rows"]]
    return [summary, summary | {"rows": rows, "caption": _UNADAPTED}]


def cells(summary: dict[str, Any]) -> list[list[str]]:
    """The header and the rows, as text. An incomplete cell says how many runs it has."""
    domains = summary["domains"]
    table = [["", *domains, "Mean", "Worst"]]
    for row in summary["rows"]:
        worst = [row["worst_domain"]] if row["worst_domain"] else []
        of_row = [row["cells"][domain] for domain in domains]
        runs = [sum(cell[key] for cell in of_row) for key in ("runs", "expected")]
        texts = [
            *(_cell(c["accuracy"], c["stderr"], c["runs"], c["expected"]) for c in of_row),
            _cell(row["mean_accuracy"], row["mean_stderr"], *runs),
            _cell(row["worst_accuracy"], None, *runs),
        ]
        rests_on = [*([domain] for domain in domains), domains if worst else [], worst]
        signs = (marks.round_0_mark(row, some) for some in rests_on)
        table.append([marks.label(summary, row), *map(str.__add__, texts, signs)])
    return with_differences(without_lone_totals(table), summary)


def with_differences(table: list[list[str]], summary: dict[str, Any]) -> list[list[str]]:
    """Add the column of each row's difference from the first row, if any row has one."""
    if not any(row.get("difference") for row in summary["rows"]):
        return table
    column = ["Minus the first row (95%)", *(_gap(row["difference"]) for row in summary["rows"])]
    return [[*row, cell] for row, cell in zip(table, column, strict=True)]


def _gap(difference: dict[str, Any] | None) -> str:
    if difference is None:
        return "–"
    low, high = difference["interval"]
    return f"{100 * difference['mean']:+.1f} ({100 * low:+.1f} to {100 * high:+.1f})"


def without_lone_totals(table: list[list[str]]) -> list[list[str]]:
    """Drop the mean and the worst from a table of one domain, which they would repeat."""
    return [row[:2] if len(row) == 4 else row for row in table]


def _cell(value: float | None, error: float | None, runs: int, expected: int) -> str:
    text = "–" if value is None else f"{100 * value:.1f}"
    text += "" if error is None else f" ± {100 * error:.1f}"
    return text + ("" if runs == expected else f" ({runs}/{expected} runs)")


def markdown(summary: dict[str, Any]) -> str:
    """The study's tables and their notes as Markdown."""

    def line(row: list[str]) -> str:
        return "| " + " | ".join(re.sub(r"([\\|*`<\[$]|\b_)", r"\\\1", cell) for cell in row) + " |"

    lines = []
    for part in parts(summary):
        header, *rows = cells(part)
        rule = "|---|" + "---:|" * (len(header) - 1)
        lines += [part["caption"], "", line(header), rule, *map(line, rows), ""]
    return "\n".join(lines + [f"{note}\n" for note in marks.notes(summary)])


def _latex(summary: dict[str, Any]) -> str:
    tables = []
    for part in parts(with_readable_names(summary)):
        best = _best_places(part)
        bold = "The best of each column is in bold"
        if not all(row["complete"] for row in part["rows"]):
            bold += ", among the cells that have all their runs"
        caption = " ".join([part["caption"], *[f"{bold}."] * bool(best), *marks.notes(part)])
        tables.append(latex.table(cells(part), caption, best))
    return "\n".join([latex.PREAMBLE, *tables])


def _best_places(summary: dict[str, Any]) -> set[tuple[int, int]]:
    """The (row, column) in `cells` of each column's highest scores, if it has two to compare.

    Scores that are printed alike tie. A cell that lacks runs takes no part, since the missing ones
    may be those that went badly.
    """
    columns: dict[int, dict[int, float]] = defaultdict(dict)
    for number, row in enumerate(summary["rows"], 1):
        of_row = [row["cells"][domain] for domain in summary["domains"]]
        scores = [cell["accuracy"] if cell["runs"] == cell["expected"] else None for cell in of_row]
        if row["complete"] and len(of_row) > 1:
            scores += [row["mean_accuracy"], row["worst_accuracy"]]
        for column, score in enumerate(scores, 1):
            if score is not None:
                columns[column][number] = round(100 * score, 1)
    return {
        (number, column)
        for column, by_row in columns.items()
        for number, score in by_row.items()
        if len(by_row) > 1 and score == max(by_row.values())
    }


def _csv(summary: dict[str, Any]) -> str:
    """Plain numbers from 0 to 1, one to a cell, for further analysis."""
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    rows = [_csv_row(summary, row) for row in summary["rows"]]
    writer.writerow(spreadsheet_text(name) for name, _ in rows[0])
    writer.writerows([value for _, value in row] for row in rows)
    return text.getvalue()


def _csv_row(summary: dict[str, Any], row: dict[str, Any]) -> list[tuple[str, Any]]:
    """Each column's name and value. A new column goes last, so that the others keep their place."""

    def figures(scores: dict[str, Any], suffix: str) -> list[tuple[str, Any]]:
        fields = ("accuracy", "stderr", "runs")
        totals = ("mean_accuracy", "mean_stderr", "worst_accuracy", "complete")
        columns = [(f"{d} {f}", scores["cells"][d][f]) for d in summary["domains"] for f in fields]
        columns += [(key, scores[key]) for key in totals]
        return [(name + suffix, value) for name, value in columns]

    return [
        ("row", spreadsheet_text(row["label"])),
        ("selection", summary["selection"]),
        *figures(row, ""),
        ("lacks", "; ".join(map(marks.lack_in_words, row["lacks"]))),
        *((f"{domain} round_0_kept", runs) for domain, runs in row["round_0_kept"].items()),
        *(figures(row["unadapted"], "_unadapted") if row["unadapted"] else []),
    ]
