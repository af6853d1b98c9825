"""`scope-flwr predict`: classify image files."""

import csv
import io
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from scope_flwr.cli.common import (
    Device,
    MovedBackbone,
    RunFolderArgument,
    SiteOption,
    console,
    warn,
)
from scope_flwr.data.sources import list_images
from scope_flwr.errors import ScopeError
from scope_flwr.files import spreadsheet_text, write_atomically

if TYPE_CHECKING:
    from scope_flwr.prediction import Prediction


def predict(
    run_folder: RunFolderArgument,
    images: Annotated[list[Path], typer.Argument(help="Image files, or folders of them.")],
    output: Annotated[Path | None, typer.Option(help="Write the CSV here.")] = None,
    site: SiteOption = None,
    device: Device = "auto",
    model: MovedBackbone = None,
    adapt: Annotated[bool, typer.Option(help="Adapt to the images given.")] = True,
    skip_bad_images: Annotated[
        bool, typer.Option("--skip-bad-images", help="Leave out unreadable images.")
    ] = False,
) -> None:
    """Classify images. Folders named after the classes also give an accuracy."""
    if output and (output.is_dir() or not output.parent.is_dir()):
        raise ScopeError(f"--output {output} must name a file in a folder that exists.")
    if output and output.exists() and not _holds_predictions(output):
        raise ScopeError(f"--output {output} exists and holds something else than predictions.")
    from scope_flwr.prediction import Predictor

    predictor = Predictor(run_folder, device=device, model=model, site=site, adapt=adapt)
    catalog = list_images(images, predictor.classes)
    warn([problem.message for problem in catalog.problems])
    found = list(
        zip(catalog.samples, predictor._predict_catalog(catalog, skip_bad_images), strict=True)
    )
    warn([f"Skipped {sample.name}: it cannot be read." for sample, own in found if not own])

    table = _as_csv([own for _, own in found if own], predictor.classes)
    if output:
        write_atomically(output, table.encode(errors="surrogateescape"))
    else:
        sys.stdout.write(table)
    notes = console(stderr=not output)  # standard output stays a clean CSV
    right = [
        own.label == predictor.classes[sample.label]
        for sample, own in found
        if own and sample.label >= 0
    ]
    if right:
        notes.print(f"Accuracy: {sum(right) / len(right):.4f} on {len(right)} labelled images")
    if output:
        notes.print(f"Wrote {output}")


def _as_csv(predictions: list["Prediction"], classes: list[str]) -> str:
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    taken = ("path", "label", "confidence")
    columns = [f"p({name})" if name in taken else spreadsheet_text(name) for name in classes]
    writer.writerow([*taken, *columns])
    for own in predictions:
        numbers = [f"{value:.6f}" for value in (own.confidence, *own.probabilities.values())]
        writer.writerow([spreadsheet_text(own.path or ""), spreadsheet_text(own.label), *numbers])
    return text.getvalue()


def _holds_predictions(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        start = file.read(64)
    return not start or b"path,label,confidence" in start
