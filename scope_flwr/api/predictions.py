"""What `scope-flwr predict` writes and says."""

import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from rich.console import Console

from scope_flwr.api.output import warn
from scope_flwr.data.catalog import Catalog
from scope_flwr.data.images.decode import map_sources, open_image
from scope_flwr.data.images.intensity import Intensity
from scope_flwr.data.options import ReadingOptions
from scope_flwr.errors import ScopeError
from scope_flwr.inference import heatmaps, table
from scope_flwr.inference.account import change_in_words, unfamiliar_warning
from scope_flwr.inference.answers import Answers
from scope_flwr.inference.picture_folder import picture_paths, save_picture
from scope_flwr.inference.thresholds import Threshold
from scope_flwr.prediction import Predictor

_DRAWN_AT_ONCE = 8


def answered(
    predictor: Predictor,
    paths: Sequence[Path],
    options: ReadingOptions,
    skip_bad: bool,
    notes: Console,
) -> tuple[Catalog, Intensity, Answers]:
    """List and decode the images, and say how they were read and whether the model adapts."""
    catalog, intensity = predictor.listed(paths, options)
    for words in catalog.notes:
        notes.print(words)
    warn(problem.message for problem in catalog.problems)
    answers, samples = predictor.answers_for(catalog, intensity, skip_bad), catalog.samples
    skipped = np.setdiff1d(np.arange(len(samples)), answers.images.rows)
    warn(f"Skipped {samples[row].name}: it cannot be read." for row in skipped)
    notes.print(answers.account.reason)
    if (change := predictor.change_in(answers)) and change.images_changed:
        warn([change_in_words(change)])
    elif change and change.enough:
        notes.print(change_in_words(change))
    return catalog, intensity, answers


def write_predictions(
    predictor: Predictor,
    paths: Sequence[Path],
    options: ReadingOptions,
    skip_bad: bool,
    output: Path | None,
    pictures: Path | None,
    notes: Console,
) -> None:
    """Write the CSV to `output` or to standard output, and any heatmaps into `pictures`."""
    catalog, intensity, answers = answered(predictor, paths, options, skip_bad, notes)
    samples = catalog.samples
    seen: Counter[str] = Counter()

    def counted() -> Iterator[Any]:
        for row, prediction in predictor.predictions(answers, [sample.name for sample in samples]):
            if (label := samples[row].label) >= 0:
                seen.update(labelled=1, right=int(prediction.label == predictor.classes[label]))
            seen.update(unfamiliar=bool(prediction.unfamiliar), unsure=bool(prediction.unsure))
            yield prediction

    columns = (bool(predictor.unsure_rule), catalog.has_scans)
    lines = table.lines(counted(), predictor.classes, predictor.task, *columns)
    if output:
        table.write_table(
            output, lines, [samples[row].name for row in np.sort(answers.images.rows)]
        )
    else:
        sys.stdout.writelines(lines)
    if isinstance(threshold := predictor.threshold, Threshold):
        notes.print(
            f"{predictor.classes[threshold.positive]} is named from a probability of "
            f"{threshold.value:.3g}. On validation that had a specificity of "
            f"{threshold.specificity:.1%}."
        )
    if seen["labelled"]:
        accuracy = seen["right"] / seen["labelled"]
        notes.print(f"Accuracy: {accuracy:.4f} on {seen['labelled']} labelled images")
    if warning := unfamiliar_warning(seen["unfamiliar"], len(answers.images)):
        warn(warning)
    elif seen["unfamiliar"]:
        notes.print(f"Unfamiliar: {seen['unfamiliar']:,} of {len(answers.images):,} images")
    if predictor.unsure_rule:
        notes.print(f"Unsure, for a person to see: {seen['unsure']:,} of {len(answers.images):,}")
    if output:
        notes.print(f"Wrote {output}")
    if pictures:
        _draw(predictor, answers, catalog, intensity, pictures)
        notes.print(f"Wrote {len(answers.images):,} heatmaps to {pictures}")


def _draw(
    predictor: Predictor, answers: Answers, catalog: Catalog, intensity: Intensity, folder: Path
) -> None:
    targets = picture_paths(catalog.samples, folder)
    for part in answers:
        labels = predictor.drawn_labels(part.probabilities)
        if catalog.has_scans:
            for row, label in zip(part.rows, labels, strict=True):
                (raw,) = answers.images.pixels[row[None]]
                save_picture(heatmaps.of_scan(answers.model, raw, label), targets[row])
            continue
        images = map_sources(
            [catalog.samples[row] for row in part.rows],
            lambda _, source: heatmaps.shrunk(open_image(source, intensity)),
        )
        for start in range(0, len(labels), _DRAWN_AT_ONCE):
            rows = part.rows[start : start + _DRAWN_AT_ONCE]
            maps = heatmaps.relevance(
                answers.model, answers.images.pixels[rows], labels[start : start + len(rows)]
            )
            for row, heat, image in zip(rows, maps, images, strict=False):
                if isinstance(image, ScopeError):
                    raise image
                save_picture(heatmaps.drawn(image, heat), targets[row])
