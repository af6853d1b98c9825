"""`scope-flwr evaluate`: a model's scores on labelled images."""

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
from scope_flwr.files import as_json
from scope_flwr.imports import load_torch


def evaluate(
    run_folder: RunFolderArgument,
    images: ImageArguments,
    output: Annotated[
        Path | None, typer.Option(help="A new folder for evaluation.json and report.html.")
    ] = None,
    in_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
    sensitivity: Sensitivity = None,
    positive: Positive = None,
    site: SiteOption = None,
    device: Device = "auto",
    model: MovedBackbone = None,
    code: OwnCode = None,
    adapt: Adapt = False,
    skip_bad_images: SkipBad = False,
) -> None:
    """Give sensitivity, specificity, AUROC, calibration and confusion, with their intervals."""
    from scope_flwr.api import evaluations
    from scope_flwr.data.options import paths_and_options

    evaluations.check_output(output)
    paths, options = paths_and_options(images)
    load_torch()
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
    )
    out = console(stderr=in_json)
    evaluation = evaluations.evaluated(predictor, run_folder, paths, options, skip_bad_images, out)
    if in_json:
        typer.echo(as_json(evaluation.as_json(), flat_lists=True))
    else:
        evaluations.show_evaluation(evaluation, out)
    if output:
        out.print(f"Wrote {evaluations.write_evaluation(evaluation, output)} and evaluation.json")
