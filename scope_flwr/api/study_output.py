"""Print a study's tables so that no number is broken across lines, however narrow the terminal."""

from collections.abc import Iterator
from itertools import accumulate
from typing import Any

from rich import box
from rich.cells import cell_len
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from scope_flwr.experiments.marks import IN_EVERY_RUN, IN_SOME_RUNS, notes
from scope_flwr.experiments.tables import cells, parts

GAP = 2  # between two columns
LABEL_WIDTH = 24  # where room is short, a longer name wraps between its words


def print_tables(out: Console, summary: dict[str, Any]) -> None:
    """Print the tables and notes of a study's `summary`, as summary.json holds it."""
    for part in parts(summary):
        out.print(part["caption"], soft_wrap=False)
        for table in _fitted(cells(part), out.width):
            out.print(table, "", soft_wrap=False)
    for note in notes(summary):
        out.print(note, soft_wrap=False)


def _fitted(table: list[list[str]], room: int) -> Iterator[Table]:
    """Columns that do not fit go on in a further table, which repeats the rows' names."""
    (_, *labels), *columns = zip(*table, strict=True)
    waiting = [_column(name, texts, room // 2) for name, *texts in columns]
    widths = [(column.width or 0) + GAP for column, _ in waiting]
    longest_word = max(cell_len(word) for label in labels for word in ["", *label.split()])
    allowed = min(max(LABEL_WIDTH, longest_word, room - sum(widths)), room - max(widths))
    first = min(max(map(cell_len, labels)), allowed)
    while waiting:
        count = max(1, sum(first + total <= room for total in accumulate(widths)))
        headers, texts = zip(*waiting[:count], strict=True)
        shown = Table(
            Column(width=first, overflow="fold"),
            *headers,
            box=box.SIMPLE_HEAD,
            show_edge=False,
            padding=(0, 0, 0, GAP - 1),  # the box has a space of its own
            pad_edge=False,
        )
        for row in zip(labels, *texts, strict=True):
            shown.add_row(*row)
        yield shown
        waiting, widths = waiting[count:], widths[count:]


def _column(name: str, texts: list[str], widest_name: int) -> tuple[Column, list[Text]]:
    """As wide as its widest cell. A mark hangs to the right, so that the digits stay in line."""
    signs = (IN_EVERY_RUN, IN_SOME_RUNS)
    if any(text.endswith(signs) for text in texts):
        texts = [text if text.endswith(signs) else f"{text} " for text in texts]
    words = (min(cell_len(word), widest_name) for word in name.split())
    width = max(*map(len, texts), *words, 0)
    column = Column(name, width=width, justify="right", overflow="fold")
    return column, [Text(text.rjust(width), justify="left") for text in texts]
