"""`scope-flwr run` and `scope-flwr resume`."""

from pathlib import Path
from typing import Annotated

import typer

from scope_flwr.api.output import console
from scope_flwr.cli.common import CallbackOptions, MlflowOption, SettingArguments, callbacks_of
from scope_flwr.config import read_arguments, resolve
from scope_flwr.config.arguments import chooses


def run(
    arguments: SettingArguments = None,
    callback: CallbackOptions = None,
    mlflow: MlflowOption = None,
) -> None:
    """Simulate one federation on Flower and Ray, and score it."""
    if not chooses(given := read_arguments(arguments or [])):
        resolve(given)  # A typo need not wait for the imports.
    from scope_flwr.api.runs import start_run

    start_run(given, console(), callbacks_of(callback, mlflow))


def resume(
    run_folder: Annotated[Path, typer.Argument(help="The folder of a run.")],
    arguments: SettingArguments = None,
    coordinator: Annotated[
        Path | None, typer.Option(help="A deployment's coordinator folder, if it has moved.")
    ] = None,
    callback: CallbackOptions = None,
    mlflow: MlflowOption = None,
) -> None:
    """Go on with a run from its last checkpoint. comm=N trains a finished run further."""
    from scope_flwr.api.runs import resume_run

    changes = read_arguments(arguments or [])
    resume_run(run_folder, changes, coordinator, console(), callbacks_of(callback, mlflow))
