"""The entry point. Commands import torch only once they run, so that --help is quick."""

import io
import logging
import os
import signal
import sys
from typing import Annotated

import typer

import scope_flwr
from scope_flwr.cli import (
    benchmark,
    cache,
    cost,
    data,
    deploy,
    evaluate,
    export,
    fetch,
    predict,
    report,
    run,
)
from scope_flwr.errors import ScopeError
from scope_flwr.flower.environment import switches

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode="markdown",
)
for command in (
    run.run,
    run.resume,
    predict.predict,
    evaluate.evaluate,
    benchmark.benchmark,
    report.report,
    export.export,
    data.data,
    cost.cost,
    fetch.fetch,
    cache.cache,
):
    app.command()(command)
app.add_typer(deploy.app, name="deploy")


def _show_version(wanted: bool) -> None:
    if wanted:
        print(scope_flwr.__version__)
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version.")
    ] = False,
) -> None:
    """Federated learning for sites whose images look different."""


def main() -> None:
    os.environ.update(switches())
    if isinstance(sys.stdout, io.TextIOWrapper):  # a file's name need not be in its encoding
        sys.stdout.reconfigure(errors="surrogateescape")
    logging.getLogger("huggingface_hub").setLevel(logging.ERROR)
    # Leave by an exception, so that whatever was started is stopped on the way out.
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
            signal.signal(number, lambda received, _: sys.exit(128 + received))
    try:
        app()
    except (ScopeError, OSError) as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(1)
