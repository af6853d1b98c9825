"""Print any table so that no word or figure is broken, however narrow the terminal."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import zip_longest

from rich.cells import cell_len
from rich.console import Console
from rich.text import Text

from scope_flwr.wrapping import pieces, wrap

GAP = 2  # between two columns
SHORT = 24  # A cell of up to this width stays on one line, and a longer one may wrap.


@dataclass(frozen=True)
class _Column:
    """A column's head and cells, and the widths that it can do with."""

    texts: Sequence[str]
    is_words: bool
    least: int  # with its head wrapped as far as it can be
    usual: int  # with a short head on one line
    most: int  # with nothing wrapped

    @classmethod
    def of(cls, texts: Sequence[str], is_words: bool) -> "_Column":
        lines = [text.split("\n") for text in texts]
        head, *cells = (max(map(cell_len, of_text)) for of_text in lines)
        unbroken = max(cell_len(p) for of_text in lines for line in of_text for p in pieces(line))
        least = max(unbroken, min(max(cells, default=0), SHORT))
        return cls(texts, is_words, least, max(least, min(head, SHORT)), max([head, *cells]))

    def lines(self, row: int, width: int) -> list[str]:
        """The lines of one cell, each padded to `width`."""
        padded = ((line, " " * (width - cell_len(line))) for line in wrap(self.texts[row], width))
        return [line + pad if self.is_words else pad + line for line, pad in padded]


def print_table(
    out: Console,
    head: Sequence[str],
    rows: Sequence[Sequence[str]],
    *,
    words: Collection[int] = (),
    bold: Collection[int] = (),
) -> None:
    """Print a table and an empty line. Columns that do not fit go on below, with the rows' names.

    Args:
        out: The console, whose width the table keeps to.
        head: The columns' names.
        rows: The cells. The first of each row is its name.
        words: The numbers of further columns that hold words, and so are aligned to the left.
        bold: The numbers of the rows that stand out.
    """
    names, *columns = (
        _Column.of(texts, number == 0 or number in words)
        for number, texts in enumerate(zip(head, *rows, strict=True))
    )
    if names.most <= out.width // 2:
        names = replace(names, usual=names.most)
    # Names that leave no room beside them each get a line above their row.
    above = any(names.least + GAP + column.least > out.width for column in columns)
    first = _Column.of([""] * len(names.texts), True) if above else names
    for part in _parts(first, columns, out.width):
        widths = _widths(part, out.width)
        for row in range(len(names.texts)):
            lines = _row_lines(part, widths, row)
            if above and names.texts[row]:
                lines = wrap(names.texts[row], out.width) + lines
            style = "bold" if row == 0 or row - 1 in bold else ""
            out.print(Text("\n".join(lines), style), soft_wrap=True)
            if row == 0:
                rule = "─" * min(out.width, sum(widths) + GAP * (len(widths) - 1))
                out.print(Text(rule), soft_wrap=True)
        out.print()


def _parts(first: _Column, columns: list[_Column], room: int) -> Iterator[list[_Column]]:
    """The columns of each table. Heads are wrapped tightly only if that saves splitting it."""
    if first.least + sum(GAP + column.least for column in columns) <= room:
        yield [first, *columns]
        return
    part = [first]
    for column in columns:
        if part[1:] and sum(GAP + known.usual for known in part) + column.usual > room:
            yield part
            part = [first]
        part.append(column)
    yield part


def _widths(part: list[_Column], room: int) -> list[int]:
    """Start from the least widths, and hand the spare room to what would have to wrap."""
    widths = [column.least for column in part]
    spare = room - sum(widths) - GAP * (len(part) - 1)
    for wanted in ([column.usual for column in part], [column.most for column in part]):
        for number, width in enumerate(wanted):
            more = max(0, min(spare, width - widths[number]))
            widths[number] += more
            spare -= more
    return widths


def _row_lines(part: list[_Column], widths: list[int], row: int) -> list[str]:
    cells = [column.lines(row, width) for column, width in zip(part, widths, strict=True)]
    if row == 0:  # A head rests on the rule.
        height = max(map(len, cells))
        cells = [[""] * (height - len(lines)) + lines for lines in cells]
    return [
        (" " * GAP)
        .join(text or " " * width for text, width in zip(texts, widths, strict=True))
        .rstrip()
        for texts in zip_longest(*cells)
    ]
