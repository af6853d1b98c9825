"""Score a model on labelled images."""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rich.console import Console

from scope_flwr.api.output import warn
from scope_flwr.api.terminal_table import print_table
from scope_flwr.data.catalog import raise_errors
from scope_flwr.data.masks.catalog import BAD_MASK
from scope_flwr.data.names import some
from scope_flwr.data.options import ReadingOptions
from scope_flwr.data.renumbering import Renumbering
from scope_flwr.errors import ScopeError
from scope_flwr.files import PathLike, is_in_use, write_json
from scope_flwr.store.evaluation_file import FILE_NAME, Evaluation

if TYPE_CHECKING:
    from scope_flwr.prediction import Predictor


def evaluate(
    run_folder: PathLike,
    images: PathLike | Iterable[PathLike],
    *,
    output: PathLike | None = None,
    device: str = "auto",
    model: PathLike | None = None,
    adapt: bool = False,
    site: str | None = None,
    sensitivity: float | None = None,
    positive: str | None = None,
    code: PathLike | Iterable[PathLike] | None = None,
    skip_bad_images: bool = False,
    **reading: Any,
) -> dict[str, Any]:
    """Score a model on labelled images, and return the content of evaluation.json.

    `output` is a folder for that file and the report. `reading` takes the settings that say what
    files mean, such as `layout`. `adapt=True` says that the images are a whole site's: the model
    then adapts to them, and "unadapted" has the scores without. The rest are as in `load`.
    """
    from scope_flwr.prediction import Predictor

    check_output(target := None if output is None else Path(output).expanduser())
    options = ReadingOptions.given(reading)
    predictor = Predictor.open(
        run_folder,
        device=device,
        model=model,
        adapt=adapt,
        site=site,
        sensitivity=sensitivity,
        positive=positive,
        code=code,
    )
    paths = [images] if isinstance(images, str | os.PathLike) else list(images)
    evaluation = evaluated(predictor, Path(run_folder), paths, options, skip_bad_images, None)
    if target:
        write_evaluation(evaluation, target)
    return evaluation.as_json()


def check_output(folder: Path | None) -> None:
    """Raise if the folder holds anything."""
    if folder and is_in_use(folder):
        raise ScopeError(
            f"{folder} is already in use, and an evaluation never overwrites anything."
        )


def evaluated(
    predictor: "Predictor",
    folder: Path,
    paths: Sequence[PathLike],
    options: ReadingOptions,
    skip_bad: bool,
    out: Console | None,
) -> Evaluation:
    """Score the model of `folder` on the labelled images in `paths`. `out` gets the notes."""
    from scope_flwr.inference.account import unfamiliar_warning
    from scope_flwr.inference.scoring import Scoring

    catalog, intensity = predictor.listed(paths, options, to_score=True)
    raise_errors(own for own in catalog.problems if not (skip_bad and own.kind == BAD_MASK))
    if out:
        out.print(*catalog.notes, sep="\n", end="\n" if catalog.notes else "")
    warn(warnings := [problem.message for problem in catalog.problems])
    no_labels = ScopeError(
        f"No image has a folder or a label that names one of the model's classes: "
        f"{some(predictor.classes, 10)}. Say where the labels are with layout= or label_column=."
    )
    if all(sample.label < 0 for sample in catalog.samples):
        raise no_labels
    answers = predictor.answers_for(catalog, intensity, skip_bad)
    scored = Scoring(catalog, predictor.classes, predictor.threshold).of(answers, catalog.samples)
    if scored is None:
        raise no_labels
    late = unfamiliar_warning(
        scored.unfamiliar[0] if scored.unfamiliar else 0, scored.by_image.size
    )
    if skipped := len(catalog.samples) - len(answers.images):
        late.append(f"{skipped} images cannot be read, and are left out.")
    places = Renumbering.of(catalog, predictor.classes).places
    if unknown := [name for name, place in zip(catalog.classes, places, strict=True) if place < 0]:
        late.append(f"The model does not know {some(unknown)}, which is left out of the scores.")
    warn(late)
    threshold = predictor.described_threshold
    name = folder.expanduser().absolute().name
    return Evaluation(
        name,
        predictor.classes,
        scored,
        predictor.positive,
        threshold,
        {},
        warnings + late,
        predictor.task,
        adaptation=answers.account.as_json(),
    )


def write_evaluation(evaluation: Evaluation, folder: Path) -> Path:
    """Return the report's path."""
    from scope_flwr.report import write_report

    folder.mkdir(parents=True, exist_ok=True)
    write_json(folder / FILE_NAME, evaluation.as_json(), flat_lists=True)
    return write_report(folder)[0]


def show_evaluation(evaluation: Evaluation, out: Console) -> None:
    """Print its tables."""
    from scope_flwr.report import evaluation_sections as parts

    tables = [parts.figures_table(evaluation, evaluation.overall)]
    tables += [parts.classes_table(evaluation, evaluation.overall)]
    for shown in tables + ([parts.sites_table(evaluation)] if evaluation.sites else []):
        print_table(out, shown.head, shown.rows)
    for words in parts.remarks(evaluation):
        out.print(words)
