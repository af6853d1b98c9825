"""`scope-flwr predict`: classify image files."""

from pathlib import Path
from typing import Annotated

import typer

from scope_flwr.api.output import console
from scope_flwr.cli.common import (
    Adapt,
    Device,
    ImageArguments,
    MovedBackbone,
    OwnCode,
    Positive,
    RunFolderArgument,
    Sensitivity,
    SiteOption,
    SkipBad,
)
from scope_flwr.config.groups.run import SEGMENTATION
from scope_flwr.data.options import paths_and_options
from scope_flwr.errors import ScopeError
from scope_flwr.imports import load_torch
from scope_flwr.inference.picture_folder import check_picture_folder
from scope_flwr.inference.table import check_replaceable


def predict(
    run_folder: RunFolderArgument,
    images: ImageArguments,
    output: Annotated[
        Path | None, typer.Option(help="Write the CSV here. For masks, a new folder.")
    ] = None,
    site: SiteOption = None,
    device: Device = "auto",
    model: MovedBackbone = None,
    code: OwnCode = None,
    adapt: Adapt = False,
    skip_bad_images: SkipBad = False,
    sensitivity: Sensitivity = None,
    positive: Positive = None,
    fast: Annotated[
        bool,
        typer.Option("--fast", help="Use bfloat16 where the device has it. Close calls can flip."),
    ] = False,
    heatmaps: Annotated[
        Path | None, typer.Option(help="A new folder for pictures of where the model looked.")
    ] = None,
    overlays: Annotated[
        Path | None, typer.Option(help="A new folder for the images with their masks laid over.")
    ] = None,
) -> None:
    """Classify or outline images. Folders named after the classes also give an accuracy."""
    paths, options = paths_and_options(images)
    if output and output.is_file():
        check_replaceable(output)
    for folder in filter(None, (heatmaps, overlays)):
        check_picture_folder(folder)
    load_torch()
    from scope_flwr.api.masks import write_masks
    from scope_flwr.api.predictions import write_predictions
    from scope_flwr.prediction import Predictor

    predictor = Predictor.open(
        run_folder,
        device=device,
        model=model,
        site=site,
        adapt=adapt,
        sensitivity=sensitivity,
        positive=positive,
        code=code,
        fast=fast,
    )
    notes = console(stderr=not output)  # standard output stays a clean CSV
    if predictor.task != SEGMENTATION:
        if overlays:
            raise ScopeError("--overlays is for masks. This model has --heatmaps.")
        if output:
            check_replaceable(output)
        return write_predictions(
            predictor, paths, options, skip_bad_images, output, heatmaps, notes
        )
    if heatmaps or not output or output == overlays:
        raise ScopeError(
            "This model draws masks. Name a new folder for them with --output, and another with "
            "--overlays to see them on the images."
        )
    check_picture_folder(output)
    write_masks(predictor, paths, options, skip_bad_images, output, overlays, notes)
