"""The report of a study: its table, the rows compared, and each row in detail."""

from typing import Any

from scope_flwr.experiments import marks
from scope_flwr.experiments.tables import parts, with_differences, without_lone_totals
from scope_flwr.report import figures
from scope_flwr.report.figures.accuracy import MOST_DOMAINS
from scope_flwr.report.figures.style import COLOURS
from scope_flwr.report.method_sections import record_section, warnings_section
from scope_flwr.report.page import Block, Headline, Page, Section, Table, Text, chart
from scope_flwr.report.row_sections import row_sections
from scope_flwr.report.study import StoredStudy
from scope_flwr.report.words import (
    NOTHING,
    counted,
    dataset_name,
    percent,
    shortened,
    without_paths,
)

MOST_HEADLINES = 8
_SELECTION = {
    "validation": "round selected by source validation",
    "last": "last round",
    "oracle": "oracle: round selected on the held-out domain",
}


def study_page(study: StoredStudy) -> Page:
    """The whole report of a study."""
    summary = study.summary
    sections = [
        _table_section(study),
        _absent_section(study),
        warnings_section(study.runs),
        _rounds_section(study),
        *row_sections(study),
        record_section(study.runs, skip=("seed", "test_domain")),
    ]
    facts = [
        counted(len(study.domains), "domain" if study.at_home else "held-out domain"),
        f"seed{'s' * (len(summary['seeds']) > 1)} {', '.join(map(str, summary['seeds']))}",
        f"{len(study.runs)} of {counted(sum(len(r.summary['runs']) for r in study.rows), 'run')}",
        _SELECTION.get(summary["selection"], summary["selection"]),
    ]
    title = f"Study on {dataset_name(summary['dataset'])}"
    return Page(title, " · ".join(facts), _headlines(study), sections)


def _headlines(study: StoredStudy) -> list[Headline]:
    """One for every row, or else none. With many rows, the table serves better."""
    if len(study.rows) > MOST_HEADLINES:
        return []
    return [_headline(study, row.summary) for row in study.rows]


def _headline(study: StoredStudy, row: dict[str, Any]) -> Headline:
    label = without_paths(marks.label(study.summary, row))
    label += " (oracle)" * (study.summary["selection"] == "oracle")
    if row["mean_accuracy"] is None:
        return Headline(label, NOTHING, "no mean, as runs are missing")
    several = len(study.domains) > 1
    details = [f"{'mean ' * several}{'test' if study.at_home else 'held-out'} {study.score}"]
    details += ["± one standard error"] * (row["mean_stderr"] is not None)
    details += ["some runs are missing"] * (not row["complete"])
    if (alone := row["unadapted"]) and alone["mean_accuracy"] is not None:
        details.append(f"{percent(alone['mean_accuracy'])} without adapting")
    if several:
        worst = shortened(row["worst_domain"], 22)
        details.append(f"worst: {percent(row['worst_accuracy'])} on {worst}")
    mean = _estimate(row["mean_accuracy"], row["mean_stderr"])
    return Headline(label, f"{mean}%{marks.round_0_mark(row, study.domains)}", "\n".join(details))


def _estimate(mean: float | None, error: float | None) -> str:
    if mean is None:
        return NOTHING
    return f"{100 * mean:.1f}" + ("" if error is None else f" ± {100 * error:.1f}")


def _cell(row: dict[str, Any], domain: str) -> str:
    cell = row["cells"][domain]
    short = cell["runs"] < cell["expected"]
    runs = f"\n({cell['runs']} of {counted(cell['expected'], 'run')})" if short else ""
    return _estimate(cell["accuracy"], cell["stderr"]) + marks.round_0_mark(row, [domain]) + runs


def _table_row(summary: dict[str, Any], row: dict[str, Any]) -> list[str]:
    mean = _estimate(row["mean_accuracy"], row["mean_stderr"])
    worst = _estimate(row["worst_accuracy"], None)
    if domain := row["worst_domain"]:
        mean += marks.round_0_mark(row, summary["domains"])
        worst += f"{marks.round_0_mark(row, [domain])}\n({shortened(domain, 14)})"
    return [
        without_paths(marks.label(summary, row)),
        *(_cell(row, name) for name in summary["domains"]),
        mean if row["complete"] else f"{mean}\n(incomplete)",
        worst,
    ]


def _limit(study: StoredStudy) -> str:
    if len(study.rows) <= len(COLOURS) and len(study.domains) <= MOST_DOMAINS:
        return ""
    return f" At most the first {len(COLOURS)} rows and {MOST_DOMAINS} domains are drawn."


def _table_section(study: StoredStudy) -> Section:
    blocks: list[Block] = []
    if study.summary["selection"] == "oracle":
        words = "Oracle: each run's round was chosen on the held-out domain. A new site has no "
        blocks.append(Text(f"{words}labels to choose by, and should expect less.", alert=True))
    score = f"{study.score[0].upper()}{study.score[1:]}"
    for part, name in zip(parts(study.summary), (score, f"{score} without adapting"), strict=False):
        header = [f"{name} (%)", *study.domains, "Mean", "Worst domain"]
        table = [header, *(_table_row(part, row) for row in part["rows"])]
        header, *rows = with_differences(without_lone_totals(table), part)
        # A difference's interval goes below it, so that the last column stays on the page.
        rows = [[*row[:-1], row[-1].replace(" (", "\n(")] for row in rows]
        blocks.append(Table(header, rows, without_paths(part["caption"])))
    blocks += map(Text, marks.notes(study.summary))
    if any(row.get("difference") for part in parts(study.summary) for row in part["rows"]):
        words = "The difference from the first row is paired by seed, and has its 95% interval."
        blocks.append(Text(f"{words} An interval that holds 0 leaves open which row is better."))
    if len(study.domains) > 1 and not study.at_home:
        blocks.append(Text("The worst domain is the more careful guide to a new site."))
    scored = "on its own test images" if study.at_home else "when it was held out"
    blocks += chart(
        "accuracy-by-domain",
        figures.accuracy_by_domain(study),
        f"Each domain's {study.score} {scored}; with several seeds, a line spans one "
        "standard error to each side. The spread between domains shows how much a new site may "
        f"differ, and a gap shorter than the lines may be chance.{_limit(study)}",
    )
    return Section("The table", blocks)


def _absent_section(study: StoredStudy) -> Section:
    rows = [
        [
            row.label,
            entry["test_domain"],
            str(entry["seed"]),
            entry["status"],
            without_paths(entry["error"] or NOTHING),
        ]
        for row in study.rows
        for entry in row.absent
    ]
    rows.sort(key=lambda cells: cells[3] == "missing")  # those with a cause come first
    folded = f"All {len(rows)}, as a table" if len(rows) > 20 else ""
    table = Table(["Row", "Held out", "Seed", "Status", "Cause"], rows, "", folded, numeric=False)
    return Section("Failed and missing runs", [table] if rows else [])


def _rounds_section(study: StoredStudy) -> Section:
    reading = (
        "Each line is a row's mean over seeds; a row without training is a single point. Curves "
        "that still rise at the end ask for more rounds, and rings far apart mean that the choice "
        f"of round is noisy.{_limit(study)}"
    )
    otherwise = "No finished run has a scored round of training."
    drawn = chart("accuracy-by-round", figures.study_rounds(study), reading, otherwise)
    return Section("Accuracy by round", drawn)
