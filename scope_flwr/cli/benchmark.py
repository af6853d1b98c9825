"""`scope-flwr benchmark`: a study, leave-one-domain-out or site by site."""

from typing import Annotated

import typer

from scope_flwr.api.output import console
from scope_flwr.cli.common import CallbackOptions, MlflowOption, SettingArguments, callbacks_of
from scope_flwr.errors import ScopeError
from scope_flwr.experiments.study import expand_study, read_study_arguments


def benchmark(
    arguments: SettingArguments = None,
    shard: Annotated[str, typer.Option(help="Do part i of n, as in 2/4.")] = "1/1",
    callback: CallbackOptions = None,
    mlflow: MlflowOption = None,
) -> None:
    """Run every held-out domain, seed and combination of the settings given as a,b,c."""
    expand_study(given := read_study_arguments(arguments or []))  # before the slow imports
    from scope_flwr.api.studies import run_study

    table = run_study(given, shard, console(), callbacks_of(callback, mlflow))
    if table.failed:
        raise ScopeError(
            f"{table.failed} of {table.runs} runs failed. The same command tries them again."
        )
