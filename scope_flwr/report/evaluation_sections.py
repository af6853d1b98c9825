"""An evaluation's figures: a page of their own, or the first part of a deployment's report."""

from dataclasses import replace
from typing import Any

from scope_flwr.config.groups.run import CLASSIFICATION, MULTILABEL, SEGMENTATION
from scope_flwr.metrics.scores import NAMES, titled
from scope_flwr.report.page import Block, Headline, Page, Section, Table, Text
from scope_flwr.report.prediction_sections import calibration_section, cautions, classes_section
from scope_flwr.report.words import NOTHING, area, area_span, counted, percent, span, without_paths
from scope_flwr.store.evaluation_file import UNUSED_AND_VALIDATION, VALIDATION, Evaluation, Scored


def evaluation_page(evaluation: Evaluation) -> Page:
    """The report of a folder that holds only an evaluation."""
    images = evaluation.overall.by_image.size
    subtitle = f"{counted(images, 'labelled image')} · {len(evaluation.classes)} classes"
    title = f"Evaluation of {evaluation.model}"
    return Page(title, subtitle, headlines(evaluation), sections(evaluation))


def headlines(evaluation: Evaluation) -> list[Headline]:
    """The four most telling scores, each with its interval."""
    figures = evaluation.scores(evaluation.overall.by_image).figures()
    shown = _shown(figures)[:4]
    texts = {key: _cells(key, figures[key]) for key in shown}
    notes = {key: [f"95% interval {at}"] * (at != NOTHING) for key, (_, at) in texts.items()}
    if unadapted := evaluation.overall.unadapted:
        alone = evaluation.scores(unadapted).figures()
        for key in shown:
            notes[key].append(f"{_cells(key, alone[key])[0]} without adapting")
    return [Headline(titled(key), texts[key][0], "\n".join(notes[key])) for key in shown]


def sections(evaluation: Evaluation) -> list[Section]:
    """An evaluation's sections: the overall scores, each site's, and each class's."""
    scores = evaluation.scores(evaluation.overall.by_image)
    blocks: list[Block] = [Text(without_paths(words), alert=True) for words in evaluation.warnings]
    is_plain = evaluation.task == CLASSIFICATION
    blocks += [
        *(cautions(scores) if is_plain else []),
        figures_table(evaluation, evaluation.overall),
    ]
    blocks += map(Text, remarks(evaluation))
    by_site: list[Block] = [sites_table(evaluation)] if evaluation.sites else []
    first = [Section("Evaluation", blocks), Section("Site by site", by_site)]
    if is_plain:
        title = _images(evaluation)
        return [*first, classes_section(scores, *title), calibration_section(scores, *title)]
    tables = [classes_table(evaluation, evaluation.overall)]
    tables += [
        replace(classes_table(evaluation, scored), folded=f"At {site}")
        for site, scored in evaluation.sites.items()
    ]
    return [*first, Section("Classes", tables)]


def _images(evaluation: Evaluation) -> list[str]:
    """The lines of a figure's title, which say what was scored."""
    if not evaluation.sites:
        return [f"The {counted(evaluation.overall.by_image.size, 'labelled image')} evaluated"]
    kinds = dict.fromkeys(part.on for part in evaluation.sites.values())
    return [
        "The sites pooled, each scored on",
        *(f"or {on}" if n else on for n, on in enumerate(kinds)),
    ]


def classes_table(evaluation: Evaluation, part: Scored) -> Table:
    """The scores of each finding or kind of pixel, on `part` of the images."""
    by_class = evaluation.scores(part.by_image).figures()["classes"]
    shown, thresholds = (
        _shown(next(iter(by_class.values()))),
        (evaluation.threshold or {}).get("values"),
    )
    alone = evaluation.scores(part.unadapted).figures()["classes"] if part.unadapted else {}
    rows = [
        [name, f"{figures['count']:,}", *(_cell(key, figures[key]) for key in shown)]
        + ([_cell(shown[0], alone[name][shown[0]])] if alone else [])
        + ([f"{thresholds[name]:.3g}"] if thresholds else [])
        for name, figures in by_class.items()
    ]
    head = ["Class", "Pixels" if evaluation.task == SEGMENTATION else "Images", *map(titled, shown)]
    head += [f"{titled(shown[0])} without adapting"] * bool(alone)
    return Table(head + ["Threshold"] * bool(thresholds), rows)


def figures_table(evaluation: Evaluation, part: Scored, alone_first: bool = False) -> Table:
    """Every score on `part` of the images, with its interval.

    With `alone_first`, the scores without adapting come before those with it.
    """
    levels = {"By image": part.by_image, "By group": part.by_group}
    if part.unadapted:
        adapted = {"Adapted": part.by_image, "Adapted, by group": part.by_group}
        alone = {"Without adapting": part.unadapted}
        levels = alone | adapted if alone_first else adapted | alone
    by_level = {name: evaluation.scores(level).figures() for name, level in levels.items() if level}
    head = [
        cell
        for name, level in by_level.items()
        for cell in (f"{name} ({level['count']:,})", "95% interval")
    ]
    rows = [
        [titled(key), *(cell for level in by_level.values() for cell in _cells(key, level[key]))]
        for key in _shown(next(iter(by_level.values())))
    ]
    note = "The intervals take the images as independent."
    if part.by_group:
        note = (
            "A group's answer is the mean of its images' probabilities. Images of one group are "
            "not independent, so rely on the intervals by group."
        )
    if evaluation.task == SEGMENTATION:
        is_binary = len(evaluation.classes) == 2
        note = (
            "Dice is the second class's, averaged over the images."
            if is_binary
            else "Dice is the mean over the classes."
        )
        note += " IoU is over all pixels, at the masks' own size."
    elif evaluation.task == MULTILABEL:
        note += " Each figure is the mean over the findings."
    elif len(evaluation.classes) > 2:
        note += " AUROC is the mean over the classes, each against the others."
    return Table(["", *head], rows, note)


def sites_table(evaluation: Evaluation) -> Table:
    """The main scores at each site, and which of its images they are of."""
    figures = {
        site: evaluation.scores(of_site.by_image).figures()
        for site, of_site in evaluation.sites.items()
    }
    shown = _shown(next(iter(figures.values())))[:4]
    rows, adapts = [], any(part.unadapted for part in evaluation.sites.values())
    for site, of_site in figures.items():
        part = evaluation.sites[site]
        flagged = percent(part.unfamiliar and part.unfamiliar[0] / of_site["count"])
        cells = [_cell(key, of_site[key]) for key in shown]
        if adapts:
            alone = evaluation.scores(part.unadapted or part.by_image).figures()
            cells.insert(1, _cell(shown[0], alone[shown[0]]))
        rows.append([site, part.on, f"{of_site['count']:,}", *cells, flagged])
    scores = [titled(shown[0]), *["Without adapting"] * adapts, *map(titled, shown[1:])]
    head = ["Site", "Scored on", "Images", *scores, "Unfamiliar"]
    note = (
        "Under each figure is its 95% interval. Only a new site shows how the model carries over."
    )
    if any(
        of_site.on in (VALIDATION, UNUSED_AND_VALIDATION) for of_site in evaluation.sites.values()
    ):
        note += " Validation images chose the round and set the confidence, so they flatter it."
    return Table(head, rows, note)


def remarks(evaluation: Evaluation) -> list[str]:
    """Sentences on the adaptation, the positive class, the threshold and unfamiliar images."""
    sentences, part = [], evaluation.overall
    if evaluation.adaptation:
        sentences.append(evaluation.adaptation["reason"])
    if evaluation.has_positive:
        sentences.append(f"The positive class is {evaluation.classes[evaluation.positive]}.")
    if (threshold := evaluation.threshold) and evaluation.has_positive:
        sentences.append(
            f"It is named from a probability of {threshold['value']:.3g}, which was set on the "
            f"sites' validation images for a sensitivity of {percent(threshold['sensitivity'])}."
        )
    if part.unfamiliar:
        (flagged, right), images = part.unfamiliar, part.by_image.size
        words = f"The model finds {flagged:,} of the {images:,} images unfamiliar."
        if 0 < flagged < images and evaluation.task == CLASSIFICATION:
            rest = (evaluation.scores(part.by_image).accuracy.hits - right) / (images - flagged)
            words += (
                f" Its accuracy is {percent(right / flagged)} on those, and {percent(rest)} on "
                "the rest."
            )
        sentences.append(words)
    return sentences


def _shown(figures: dict[str, Any]) -> list[str]:
    """The scores that a task has, the most telling first."""
    order = ["auroc", "average_precision"] * ("average_precision" in figures)
    return list(dict.fromkeys([*order, *(key for key in NAMES if key in figures)]))


def _cell(key: str, figure: dict[str, Any]) -> str:
    return "\n".join(_cells(key, figure)) if figure["interval"] else _cells(key, figure)[0]


def _cells(key: str, figure: dict[str, Any]) -> tuple[str, str]:
    value, interval = figure["value"], figure["interval"]
    if key in ("auroc", "average_precision"):
        return area(value), area_span(interval)
    return percent(value), span(interval) if interval else NOTHING
