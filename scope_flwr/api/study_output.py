"""Print a study's tables and their notes."""

from collections.abc import Sequence
from typing import Any

from rich.console import Console

from scope_flwr.api.terminal_table import print_table
from scope_flwr.experiments.marks import IN_EVERY_RUN, IN_SOME_RUNS, notes
from scope_flwr.experiments.tables import cells, parts


def print_tables(out: Console, summary: dict[str, Any]) -> None:
    """Print the tables and notes of a study's `summary`, as summary.json holds it."""
    for part in parts(summary):
        head, *rows = cells(part)
        names, *columns = zip(*rows, strict=True)
        out.print(part["caption"])
        print_table(out, head, list(zip(names, *map(_marks_hung, columns), strict=True)))
    for note in notes(summary):
        out.print(note)


def _marks_hung(texts: Sequence[str]) -> Sequence[str]:
    """A mark hangs to the right of its column, so that the digits stay in line."""
    signs = (IN_EVERY_RUN, IN_SOME_RUNS)
    if not any(text.endswith(signs) for text in texts):
        return texts
    return [text if text.endswith(signs) else f"{text} " for text in texts]
