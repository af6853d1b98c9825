"""Write a study's summary as JSON, Markdown, CSV and LaTeX."""

import csv
import io
import re
from pathlib import Path
from typing import Any

from scope_flwr.files import spreadsheet_text, write_atomically, write_json

_LATEX = {c: f"\\{c}" for c in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "[": "{[}",
    "*": "{*}",
    "±": r"$\pm$",
}


def write_tables(folder: Path, summary: dict[str, Any]) -> None:
    write_json(folder / "summary.json", summary)
    for suffix, text in {"md": markdown, "csv": _csv, "tex": _latex}.items():
        write_atomically(folder / f"table.{suffix}", text(summary).encode())


def cells(summary: dict[str, Any]) -> list[list[str]]:
    """The header and the rows, as text. An incomplete cell says how many runs it has."""
    table = [["", *summary["domains"], "Mean", "Worst"]]
    for row in summary["rows"]:
        own = [row["cells"][domain] for domain in summary["domains"]]
        runs = [sum(cell[key] for cell in own) for key in ("runs", "expected")]
        table.append(
            [
                row["label"],
                *(_cell(c["accuracy"], c["stderr"], c["runs"], c["expected"]) for c in own),
                _cell(row["mean_accuracy"], row["mean_stderr"], *runs),
                _cell(row["worst_accuracy"], None, *runs),
            ]
        )
    return with_differences(without_lone_totals(table), summary)


def with_differences(table: list[list[str]], summary: dict[str, Any]) -> list[list[str]]:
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
    """The mean and the worst of one column repeat it, and would pass for the worst site's."""
    return [row[:2] if len(row) == 4 else row for row in table]


def _cell(value: float | None, error: float | None, runs: int, expected: int) -> str:
    text = "–" if value is None else f"{100 * value:.1f}"
    text += "" if error is None else f" ± {100 * error:.1f}"
    return text + ("" if runs == expected else f" ({runs}/{expected} runs)")


def markdown(summary: dict[str, Any]) -> str:
    def line(row: list[str]) -> str:
        return "| " + " | ".join(re.sub(r"([\\|*`<\[$]|\b_)", r"\\\1", cell) for cell in row) + " |"

    header, *rows = cells(summary)
    rule = "|---|" + "---:|" * (len(header) - 1)
    return "\n".join([summary["caption"], "", line(header), rule, *map(line, rows), ""])


def _latex(summary: dict[str, Any]) -> str:
    def escaped(text: str) -> str:
        return "".join(_LATEX.get(character, character) for character in text)

    table = cells(summary)
    header, *rows = (" & ".join(map(escaped, row)) + r" \\" for row in table)
    columns = "l" + "r" * (len(table[0]) - 1)
    lines = [r"% Needs \usepackage{booktabs}.", r"\begin{table}", r"\centering"]
    lines += [rf"\caption{{{escaped(summary['caption'])}}}", rf"\begin{{tabular}}{{{columns}}}"]
    lines += [r"\toprule", header, r"\midrule", *rows, r"\bottomrule"]
    return "\n".join([*lines, r"\end{tabular}", r"\end{table}", ""])


def _csv(summary: dict[str, Any]) -> str:
    """Plain numbers from 0 to 1, one to a cell, for further analysis."""
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    fields = ("accuracy", "stderr", "runs")
    totals = ("mean_accuracy", "mean_stderr", "worst_accuracy", "complete")
    names = [spreadsheet_text(f"{domain} {f}") for domain in summary["domains"] for f in fields]
    writer.writerow(["row", "selection", *names, *totals])
    for row in summary["rows"]:
        values = [row["cells"][domain][field] for domain in summary["domains"] for field in fields]
        label = spreadsheet_text(row["label"])
        writer.writerow([label, summary["selection"], *values, *(row[key] for key in totals)])
    return text.getvalue()
