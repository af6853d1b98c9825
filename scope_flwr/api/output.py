"""Where progress and warnings go."""

import sys
from collections.abc import Iterable

from rich.console import Console


def console(stderr: bool = False, quiet: bool = False) -> Console:
    """A console for progress and tables, which prints nothing if `quiet`.

    Names come from the user's files, so nothing is read as markup, and no path is wrapped.
    """
    plain = {"markup": False, "emoji": False, "highlight": False, "force_jupyter": False}
    # A notebook asks for colour, but would keep every frame of a spinner.
    plain["force_terminal"] = (sys.stderr if stderr else sys.stdout).isatty()
    return Console(stderr=stderr, quiet=quiet, soft_wrap=True, **plain)  # type: ignore[arg-type]


def warn(messages: Iterable[str]) -> None:
    """Print each message as a warning on standard error, even where the progress is hidden."""
    for message in messages:
        console(stderr=True).print(f"Warning: {message}", style="yellow")
