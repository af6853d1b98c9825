"""The sections that compare a study's rows, and that show each row in detail. All get the same."""

from dataclasses import replace

from scope_flwr.experiments import marks
from scope_flwr.metrics.predictions import Predictions, pool
from scope_flwr.metrics.scores import titled
from scope_flwr.report import figures
from scope_flwr.report.figures.style import COLOURS
from scope_flwr.report.method_sections import method_section, traffic_table
from scope_flwr.report.page import Block, Chart, Folded, Heading, Section, Table, Text, chart
from scope_flwr.report.prediction_sections import (
    auroc,
    calibration_section,
    cautions,
    classes_section,
    features_section,
    share_cells,
)
from scope_flwr.report.study import StoredRow, StoredStudy
from scope_flwr.report.words import NOTHING, counted, percent, without_paths

MOST_ROWS = len(COLOURS)  # as in the figures that give each row a colour


def row_sections(study: StoredStudy) -> list[Section]:
    """The sections that rest on the rows' finished runs, or none if there is no such run."""
    if (shared := study.shared_run) is None:
        return []
    pooled = [(row, predictions) for row in study.rows if (predictions := _pooled(row))]
    firsts = {row.label: row.one_per_domain()[0] for row in study.rows if row.runs}
    traffic = replace(
        traffic_table(firsts), note="Each row's first finished run. Downloads are not counted."
    )
    return [
        Section(
            "Pooled predictions",
            [_pooled_table(study, pooled), _recalls_table(pooled)] if pooled else [],
        ),
        _features(study, shared),
        Section("Traffic", [traffic]),
        _details(study, shared),
    ]


def _pooled(row: StoredRow) -> Predictions | None:
    return pool([run.predictions for run in row.one_per_domain()])


def _images(study: StoredStudy, row: StoredRow) -> str:
    """Which images a row's pooled predictions are of."""
    first, *others = (run for run in row.one_per_domain() if run.predictions)
    if not others:
        return first.test_images
    count, total = len(others) + 1, len(study.domains)
    return f"{'All' if count == total else f'{count} of'} {total} held-out domains, pooled"


def _in_words(study: StoredStudy, key: tuple[str, int]) -> str:
    return f"seed {key[1]}" + ("" if study.at_home else f", with {key[0]} held out")


def _features(study: StoredStudy, shared: tuple[str, int]) -> Section:
    words = f"Each row's run of {_in_words(study, shared)}."
    if lacking := [row.label for row in study.rows if shared not in row.runs]:
        words += f" These rows did not finish that run: {'; '.join(lacking)}."
    if len(runs := study.side_by_side()) > MOST_ROWS:
        words += f" Only the first {MOST_ROWS} are drawn."
    return features_section(runs[:MOST_ROWS], [Text(words)])


def _details(study: StoredStudy, shared: tuple[str, int]) -> Section:
    if len(study.rows) == 1:
        return Section("In detail", _of_row(study, study.rows[0], shared))
    blocks: list[Block] = []
    for number, row in enumerate(study.rows[:MOST_ROWS], 1):
        of_row = [
            replace(block, name=f"{block.name}-row-{number}") if isinstance(block, Chart) else block
            for block in _of_row(study, row, shared)
        ]
        alerts = sum(isinstance(block, Text) and block.alert for block in of_row)
        remark = f" ({counted(alerts, 'caution')})" * bool(alerts)
        blocks.append(Folded(f"Row {number}: {row.label}{remark}", of_row))
    if len(study.rows) > MOST_ROWS:
        words = f"Only the first {MOST_ROWS} rows are shown. For a run of any other, use"
        blocks.append(Text(f"{words} `scope-flwr report STUDY/runs/NAME`."))
    return Section("Each row in detail", blocks)


def _of_row(study: StoredStudy, row: StoredRow, shared: tuple[str, int]) -> list[Block]:
    if not row.runs:
        return [Text("This row has no finished run.", alert=True)]
    blocks = _by_class(study, row)
    if predictions := _pooled(row):
        title = row.label, _images(study, row)
        blocks += cautions(predictions)
        for part in (
            classes_section(predictions, *title),
            calibration_section(predictions, *title),
        ):
            blocks += [Heading(part.title), *part.blocks]
    key = shared if shared in row.runs else next(iter(row.runs))
    if (run := row.runs[key]).rounds:
        reading = "The numbers that one site uploads; round 0, if there, is the set-up."
        traffic = chart("traffic", figures.traffic(run), reading)
        if of_run := [*method_section(run).blocks, *[Heading("Traffic")] * bool(traffic), *traffic]:
            blocks += [Text(f"What follows is from one run: {_in_words(study, key)}."), *of_run]
    return blocks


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
    return [Heading("By class"), Table(head, rows, "The first finished seed of each.")]


def _recalls_table(pooled: list[tuple[StoredRow, Predictions]]) -> Table:
    by_row = [dict(zip(of_row.classes, of_row.recalls, strict=True)) for _, of_row in pooled]
    rows = [
        [name, *(percent(of_row[name].value) if name in of_row else NOTHING for of_row in by_row)]
        for name in dict.fromkeys(name for of_row in by_row for name in of_row)
    ]
    head = ["Accuracy by class", *(row.label for row, _ in pooled)]
    folded = "Every class, as a table" * (len(rows) > 20)
    return Table(head, rows, "On the same images as above.", folded)


def _pooled_table(study: StoredStudy, pooled: list[tuple[StoredRow, Predictions]]) -> Table:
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
    if study.at_home:
        note = "The sites' own test images, in the first finished seed. Large sites weigh more."
    elif short := [r.label for r, _ in pooled if len(r.one_per_domain()) < len(study.domains)]:
        note += f" These rows lack a domain, and so do not compare: {'; '.join(short)}."
    if all(len(predictions.classes) == 2 for _, predictions in pooled):
        head += ["Sensitivity", "Specificity", "AUROC"]
        note += f" The positive class is “{pooled[0][1].classes[1]}”."
        for cells, (_, predictions) in zip(rows, pooled, strict=True):
            specificity, sensitivity = predictions.recalls
            cells += [percent(sensitivity.value), percent(specificity.value), auroc(predictions)]
    return Table(head, rows, note)
