"""The entry point. A command is imported only when it is asked for, and torch only once it runs."""

import io
import logging
import os
import signal
import sys
from collections.abc import Iterator, Mapping
from importlib import import_module
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

import scope_flwr
from scope_flwr.errors import ScopeError
from scope_flwr.flower.environment import switches

COMMANDS = (
    *("run", "resume", "predict", "evaluate", "benchmark", "report"),
    *("export", "adapt", "data", "cost", "fetch", "cache", "deploy", "serve"),
)


class _Commands(Mapping[str, Any]):
    def __getitem__(self, name: str) -> Any:
        if name not in COMMANDS:
            raise KeyError(name)
        module = import_module(f"scope_flwr.cli.{'run' if name == 'resume' else name}")
        holder = typer.Typer(rich_markup_mode="markdown")
        if name == "deploy":
            holder.add_typer(module.app, name=name)
        else:
            holder.command()(getattr(module, name))
        return typer.main.get_group(holder).commands[name]

    def __iter__(self) -> Iterator[str]:
        return iter(COMMANDS)

    def __len__(self) -> int:
        return len(COMMANDS)


class _Group(TyperGroup):
    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self.commands = _Commands()  # type: ignore[assignment]


app = typer.Typer(
    cls=_Group,
    no_args_is_help=True,
    add_completion=False,
    suggest_commands=False,  # Click does that
    pretty_exceptions_enable=False,
    rich_markup_mode="markdown",
)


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
    """Run the command line. A problem that the user can fix is printed without a traceback."""
    if sys.platform == "win32":
        sys.exit("scope-flwr runs on Linux and macOS. On Windows, run it under WSL 2.")
    os.environ.update(switches())
    if isinstance(sys.stdout, io.TextIOWrapper):  # a name need not fit the locale, nor be UTF-8
        sys.stdout.reconfigure(encoding="utf-8", errors="surrogateescape")
    logging.getLogger("huggingface_hub").setLevel(logging.ERROR)
    # Leave by an exception, so that whatever was started is stopped on the way out.
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
            signal.signal(number, lambda received, _: sys.exit(128 + received))
    try:
        app()
    except (ScopeError, OSError) as error:
        from scope_flwr.api.output import console

        console(stderr=True).print(f"Error: {error}")
        sys.exit(1)
