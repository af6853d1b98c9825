"""Where progress and warnings go."""

import sys
from collections.abc import Iterable
from typing import Any

from rich.console import Console

from scope_flwr.wrapping import wrap


class _Console(Console):
    """Wraps text between its words in a terminal. A file or a pipe gets each line whole."""

    def print(self, *objects: Any, sep: str = " ", **options: Any) -> None:
        if objects and all(isinstance(text, str) for text in objects):
            # Rich would fold a long path, and part a number from its unit.
            options["soft_wrap"] = True
            if self.is_terminal:
                objects = ("\n".join(wrap(sep.join(objects), self.width)),)
        super().print(*objects, sep=sep, **options)


def console(stderr: bool = False, quiet: bool = False) -> Console:
    """A console for progress and tables, which prints nothing if `quiet`.

    Names come from the user's files, so nothing is read as markup.
    """
    plain = {"markup": False, "emoji": False, "highlight": False, "force_jupyter": False}
    # A notebook asks for colour, but would keep every frame of a spinner.
    plain["force_terminal"] = (sys.stderr if stderr else sys.stdout).isatty()
    return _Console(stderr=stderr, quiet=quiet, soft_wrap=True, **plain)  # type: ignore[arg-type]


def warn(messages: Iterable[str]) -> None:
    """Print each message as a warning on standard error, even where the progress is hidden."""
    for message in messages:
        console(stderr=True).print(f"Warning: {message}", style="yellow")
