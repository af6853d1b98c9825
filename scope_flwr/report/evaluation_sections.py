"""An evaluation's figures: a page of their own, or the first part of a deployment's report."""

from typing import Any

from scope_flwr.report.page import Block, Headline, Page, Section, Table, Text
from scope_flwr.report.prediction_sections import calibration_section, cautions, classes_section
from scope_flwr.report.words import NOTHING, area, area_span, counted, percent, span, without_paths
from scope_flwr.runs.evaluation_file import VALIDATION, Evaluation, Scored

NAMES = {
    "balanced_accuracy": "Balanced accuracy",
    "sensitivity": "Sensitivity",
    "specificity": "Specificity",
    "auroc": "AUROC",
    "accuracy": "Accuracy",
    "calibration_error": "Calibration error",
}


def evaluation_page(evaluation: Evaluation) -> Page:
    images = evaluation.scores(evaluation.overall.by_image).accuracy.total
    subtitle = f"{counted(images, 'labelled image')} · {len(evaluation.classes)} classes"
    title = f"Evaluation of {evaluation.model}"
    return Page(title, subtitle, headlines(evaluation), sections(evaluation))


def headlines(evaluation: Evaluation) -> list[Headline]:
    figures = evaluation.scores(evaluation.overall.by_image).figures()
    shown = [key for key in NAMES if key in figures][:4]
    texts = {key: _cells(key, figures[key]) for key in shown}
    return [Headline(NAMES[key], value, f"95% interval {at}") for key, (value, at) in texts.items()]


def sections(evaluation: Evaluation) -> list[Section]:
    scores = evaluation.scores(evaluation.overall.by_image)
    blocks: list[Block] = [Text(without_paths(words), alert=True) for words in evaluation.warnings]
    blocks += [*cautions(scores), figures_table(evaluation, evaluation.overall)]
    blocks += map(Text, remarks(evaluation))
    by_site: list[Block] = [sites_table(evaluation)] if evaluation.sites else []
    return [
        Section("Evaluation", blocks),
        Section("Site by site", by_site),
        classes_section(scores),
        calibration_section(scores),
    ]


def figures_table(evaluation: Evaluation, part: Scored) -> Table:
    levels = {"image": part.by_image, "group": part.by_group}
    found = {unit: evaluation.scores(own).figures() for unit, own in levels.items() if own}
    head = [
        cell
        for unit, own in found.items()
        for cell in (f"By {unit} ({own['count']:,})", "95% interval")
    ]
    rows = [
        [name, *(cell for own in found.values() for cell in _cells(key, own[key]))]
        for key, name in NAMES.items()
        if key in found["image"]
    ]
    note = "The intervals take the images as independent."
    if part.by_group:
        note = (
            "A group's answer is the mean of its images' probabilities. Images of one group are "
            "not independent, so rely on the intervals by group."
        )
    if len(evaluation.classes) > 2:
        note += " AUROC is the mean over the classes, each against the others."
    return Table(["", *head], rows, note)


def sites_table(evaluation: Evaluation) -> Table:
    figures = {
        site: evaluation.scores(own.by_image).figures() for site, own in evaluation.sites.items()
    }
    shown = [key for key in NAMES if key in next(iter(figures.values()))][:4]
    rows = []
    for site, own in figures.items():
        part = evaluation.sites[site]
        flagged = percent(part.unfamiliar and part.unfamiliar[0] / own["count"])
        cells = ("\n".join(_cells(key, own[key])) for key in shown)
        rows.append([site, part.on, f"{own['count']:,}", *cells, flagged])
    head = ["Site", "Scored on", "Images", *(NAMES[key] for key in shown), "Unfamiliar"]
    note = (
        "Under each figure is its 95% interval. Only a new site shows how the model carries over."
    )
    if any(own.on == VALIDATION for own in evaluation.sites.values()):
        note += " Validation images chose the round and set the confidence, so they flatter it."
    return Table(head, rows, note)


def remarks(evaluation: Evaluation) -> list[str]:
    found, part = [], evaluation.overall
    if len(evaluation.classes) == 2:
        found.append(f"The positive class is {evaluation.classes[evaluation.positive]}.")
    if threshold := evaluation.threshold:
        found.append(
            f"It is named from a probability of {threshold['value']:.3g}, which was set on the "
            f"sites' validation images for a sensitivity of {percent(threshold['sensitivity'])}."
        )
    if part.unfamiliar:
        (flagged, right), whole = part.unfamiliar, evaluation.scores(part.by_image).accuracy
        words = f"The model finds {flagged:,} of the {whole.total:,} images unfamiliar."
        if 0 < flagged < whole.total:
            rest = (whole.hits - right) / (whole.total - flagged)
            words += (
                f" Its accuracy is {percent(right / flagged)} on those, and {percent(rest)} on "
                "the rest."
            )
        found.append(words)
    return found


def _cells(key: str, figure: dict[str, Any]) -> tuple[str, str]:
    value, interval = figure["value"], figure["interval"]
    if key == "auroc":
        return area(value), area_span(interval)
    return percent(value), span(interval) if interval else NOTHING
