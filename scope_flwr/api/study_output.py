"""Print a study's tables so that no number is broken across lines, however narrow the terminal."""

from collections.abc import Iterator
from typing import Any

from rich import box
from rich.cells import cell_len
from rich.console import Console
from rich.table import Column, Table

from scope_flwr.experiments.marks import notes
from scope_flwr.experiments.tables import cells, parts

GAP = 2  # between two columns
LABEL_WIDTH = 24  # a longer name wraps between its words


def print_tables(out: Console, summary: dict[str, Any]) -> None:
    for part in parts(summary):
        out.print(part["caption"], soft_wrap=False)
        for table in _fitted(cells(part), out.width):
            out.print(table, "", soft_wrap=False)
    for note in notes(summary):
        out.print(note, soft_wrap=False)


def _fitted(table: list[list[str]], room: int) -> Iterator[Table]:
    """Columns that do not fit go on in a further table, which repeats the rows' names."""
    (_, *labels), *columns = zip(*table, strict=True)
    widths = [max(map(cell_len, [*texts, *name.split()])) for name, *texts in columns]
    widths = [min(width, room // 2) for width in widths]  # only a domain's name can be so long
    longest_word = max(cell_len(word) for label in labels for word in ["", *label.split()])
    first = min(max(map(cell_len, labels)), max(longest_word, LABEL_WIDTH))
    first = min(first, room - max(widths) - GAP)
    groups: list[list[int]] = [[]]
    for index, width in enumerate(widths):
        if first + sum(widths[own] + GAP for own in groups[-1]) + width + GAP > room:
            groups.append([])
        groups[-1].append(index)
    for group in groups:
        shown = Table(
            Column(width=first, overflow="fold"),
            *(
                Column(columns[n][0], width=widths[n], justify="right", overflow="fold")
                for n in group
            ),
            box=box.SIMPLE_HEAD,
            show_edge=False,
            padding=(0, 0, 0, GAP - 1),  # and the box has a space of its own
            pad_edge=False,
        )
        for label, *texts in table[1:]:
            shown.add_row(label, *(texts[n] for n in group))
        yield shown
