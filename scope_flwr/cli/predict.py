"""`scope-flwr predict`: classify image files."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from scope_flwr.api.output import console, warn
from scope_flwr.cli.common import (
    Device,
    MovedBackbone,
    RunFolderArgument,
    SiteOption,
)
from scope_flwr.data.sources import list_images
from scope_flwr.inference.table import as_csv, check_replaceable, write_table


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
    if output:
        check_replaceable(output)
    from scope_flwr.prediction import Predictor

    predictor = Predictor(run_folder, device=device, model=model, site=site, adapt=adapt)
    catalog = list_images(images, predictor.classes)
    warn([problem.message for problem in catalog.problems])
    found = list(
        zip(catalog.samples, predictor._predict_catalog(catalog, skip_bad_images), strict=True)
    )
    warn([f"Skipped {sample.name}: it cannot be read." for sample, answer in found if not answer])

    table = as_csv([answer for _, answer in found if answer], predictor.classes)
    if output:
        write_table(output, table)
    else:
        sys.stdout.write(table)
    notes = console(stderr=not output)  # standard output stays a clean CSV
    right = [
        answer.label == predictor.classes[sample.label]
        for sample, answer in found
        if answer and sample.label >= 0
    ]
    if right:
        notes.print(f"Accuracy: {sum(right) / len(right):.4f} on {len(right)} labelled images")
    if output:
        notes.print(f"Wrote {output}")
