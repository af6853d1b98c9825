"""What several commands share."""

from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console

from scope_flwr.config import Settings, resolve, unread_settings

SettingArguments = Annotated[
    list[str] | None,
    typer.Argument(metavar="[FILE.yaml] [KEY=VALUE]...", help="Settings.", show_default=False),
]
RunFolderArgument = Annotated[Path, typer.Argument(help="A finished run's folder, or an export.")]
Device = Annotated[str, typer.Option(help="auto, cpu or cuda.")]
SiteOption = Annotated[str | None, typer.Option(help="Use this simulated site's own model.")]
MovedBackbone = Annotated[str | None, typer.Option(help="The backbone, if it has moved.")]


def console(stderr: bool = False) -> Console:
    """Names come from the user's files, so nothing is read as markup, and no path is wrapped."""
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False, soft_wrap=True)


def warn(messages: list[str]) -> None:
    for message in messages:
        console(stderr=True).print(f"Warning: {message}", style="yellow")


def warn_unread(given: dict[str, Any], settings: Settings) -> None:
    """A stored settings file holds every key, so only those that were changed are named."""
    unread = unread_settings(given, settings)
    usual = resolve({key: value for key, value in given.items() if key not in unread})
    if changed := [key for key in unread if getattr(usual, key) != getattr(settings, key)]:
        warn([f"With this method, network and partition, nothing reads {', '.join(changed)}."])
