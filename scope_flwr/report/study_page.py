"""The report of a study: every row in the tables, and one row in detail."""

from typing import Any

from scope_flwr.experiments import marks
from scope_flwr.experiments.tables import parts, with_differences, without_lone_totals
from scope_flwr.metrics.predictions import Predictions, pool
from scope_flwr.metrics.scores import titled
from scope_flwr.report import figures
from scope_flwr.report.figures.accuracy import MOST_DOMAINS
from scope_flwr.report.figures.style import COLOURS
from scope_flwr.report.method_sections import (
    method_section,
    record_section,
    traffic_table,
    warnings_section,
)
from scope_flwr.report.page import Block, Headline, Page, Section, Table, Text, chart
from scope_flwr.report.prediction_sections import (
    auroc,
    calibration_section,
    cautions,
    classes_section,
    features_section,
    share_cells,
)
from scope_flwr.report.study import StoredRow, StoredStudy
from scope_flwr.report.words import NOTHING, counted, dataset_name, percent, without_paths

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
        *_detail_sections(study),
        record_section(study.runs, skip=("seed", "test_domain")),
    ]
    facts = [
        counted(len(study.domains), "domain" if study.at_home else "held-out domain"),
        f"seeds {', '.join(map(str, summary['seeds']))}",
        f"{len(study.runs)} of {counted(sum(len(r.summary['runs']) for r in study.rows), 'run')}",
        _SELECTION.get(summary["selection"], summary["selection"]),
    ]
    title = f"Study on {dataset_name(summary['dataset'])}"
    return Page(title, " · ".join(facts), _headlines(study), sections)


def _headlines(study: StoredStudy) -> list[Headline]:
    row = study.featured
    if row is None or row.summary["mean_accuracy"] is None:
        return []
    scores = row.summary
    qualifier = " (oracle)" if study.summary["selection"] == "oracle" else ""
    qualifier += "" if scores["complete"] else " (incomplete)"
    worst = scores["worst_domain"] + (
        "" if study.at_home else ": the more careful guide to a new site"
    )
    mean = _estimate(scores["mean_accuracy"], scores["mean_stderr"])
    detail = row.label + ("" if scores["mean_stderr"] is None else "; ± one standard error")
    headlines = [Headline(f"Mean {study.score}{qualifier}", f"{mean}%", detail)]
    if (alone := scores["unadapted"]) and alone["mean_accuracy"] is not None:
        mean = _estimate(alone["mean_accuracy"], alone["mean_stderr"])
        headlines.append(Headline(f"Without adapting{qualifier}", f"{mean}%", detail))
    if len(study.domains) > 1:
        headlines.append(
            Headline(f"Worst domain{qualifier}", percent(scores["worst_accuracy"]), worst)
        )
    return headlines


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
        worst += f"{marks.round_0_mark(row, [domain])} ({domain})"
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
        blocks.append(Table(header, rows, without_paths(part["caption"])))
    blocks += map(Text, marks.notes(study.summary))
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


def _detail_sections(study: StoredStudy) -> list[Section]:
    featured = study.featured
    if featured is None:
        return []
    sections = []
    if predictions := _pooled(featured):
        runs = counted(len(featured.one_per_domain()), "run")
        each = "" if study.at_home else " of each held-out domain"
        lead = Text(f"{featured.label}, pooled over {runs}: one seed{each}.")
        sections += [
            Section("Pooled predictions", _pooled_table(study)),
            classes_section(predictions, [lead, *cautions(predictions)]),
            calibration_section(predictions, [lead]),
        ]
    sections.append(Section("By class", _by_class(study, featured)))
    pair = study.side_by_side()
    run = pair[-1]
    domain, seed = next(key for key, candidate in featured.runs.items() if candidate is run)
    fold = domain if study.at_home else f"{domain} held out"
    one = Text(f"One run of {featured.label}: {fold}, seed {seed}.")
    beside = Text(f"{one.words} FedAvg is on the same fold and seed.") if len(pair) > 1 else one
    reading = f"The numbers that one site uploads in {featured.label}. Downloads are not counted."
    firsts = {row.label: row.one_per_domain()[0] for row in study.rows if row.runs}
    traffic = [traffic_table(firsts), *chart("traffic", figures.traffic(run), reading)]
    return [
        *sections,
        features_section(pair, [beside]),
        method_section(run, [one]),
        Section("Traffic", [Text("The first finished run of each row."), *traffic]),
    ]


def _by_class(study: StoredStudy, row: StoredRow) -> list[Block]:
    """Of findings and masks, whose runs keep no predictions."""
    runs = [run for run in row.one_per_domain() if "test_by_class" in run.result]
    if not runs:
        return []
    score = "dice" if runs[0].fact("task") == "segmentation" else study.summary["score"]
    rows = [
        [name, *(percent(run.result["test_by_class"][name][score]) for run in runs)]
        for name in runs[0].classes
    ]
    head = [titled(score), *(run.fact("test_domain") or "All sites" for run in runs)]
    return [Table(head, rows, f"{row.label}, with the first finished seed of each.")]


def _pooled(row: StoredRow) -> Predictions | None:
    return pool([run.predictions for run in row.one_per_domain()])


def _pooled_table(study: StoredStudy) -> list[Block]:
    pooled = [(row, predictions) for row in study.rows if (predictions := _pooled(row))]
    firsts = {row.label: row.one_per_domain()[0] for row, _ in pooled}
    calibrated = {label for label, run in firsts.items() if run.settings_read.get("calibrate")}
    head = ["Row", "Accuracy", "95% interval", "Images", "Balanced", "ECE"]
    rows = [
        [
            without_paths(marks.label(study.summary, row.summary)),
            *share_cells(predictions.accuracy),
            percent(predictions.balanced_accuracy),
            percent(predictions.ece)
            + "\n(not calibrated)" * bool(calibrated and row.label not in calibrated),
        ]
        for row, predictions in pooled
    ]
    note = (
        "The first finished seed of each held-out domain, so that no image counts twice. Large "
        "domains weigh more here than in the table's mean. Predictions are always those of the "
        "round that source validation selected."
    )
    if any(row.summary["unadapted"] for row in study.rows):
        note += " They are those with adapting."
    if all(len(predictions.classes) == 2 for _, predictions in pooled):
        head += ["Sensitivity", "Specificity", "AUROC"]
        note += f" The positive class is “{pooled[0][1].classes[1]}”."
        for cells, (_, predictions) in zip(rows, pooled, strict=True):
            specificity, sensitivity = predictions.recalls
            cells += [percent(sensitivity.value), percent(specificity.value), auroc(predictions)]
    return [Table(head, rows, note)]
