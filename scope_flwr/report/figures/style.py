"""The look that all figures share, and the way names get into them unharmed."""

import io
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import matplotlib.style
import numpy as np
from matplotlib import colormaps
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection
from matplotlib.figure import Figure
from matplotlib.font_manager import get_font_names
from matplotlib.ticker import MaxNLocator, PercentFormatter

from scope_flwr.files import PathLike
from scope_flwr.report.words import shortened

WIDTH = 8.6  # inches
BLUE, ORANGE, GREY, INK = "#1f66b0", "#d9650d", "#8a9099", "#1d2430"

_PAIRS = [colormaps["tab20"](index) for index in range(20)]
COLOURS = _PAIRS[::2] + _PAIRS[1::2]  # the ten strong ones first
MARKERS = "os^DvPX<>ph"

# matplotlib's own font lacks East Asian scripts: a PDF takes them from one of these, if installed.
_FALLBACKS = ("Noto Sans CJK JP", "Noto Sans CJK SC", "WenQuanYi Zen Hei", "Arial Unicode MS")
_STYLE: dict[Any, Any] = {
    "font.family": ["DejaVu Sans", *sorted(set(_FALLBACKS) & set(get_font_names())), "sans-serif"],
    "font.size": 9,
    "axes.titlesize": 9.5,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": GREY,
    "axes.axisbelow": True,
    "grid.color": "#e6e8ec",
    "legend.frameon": False,
    "lines.markersize": 4.5,
    "svg.fonttype": "none",  # text stays text, and the browser finds a font for any script
    "pdf.fonttype": 42,
}


@contextmanager
def styled() -> Iterator[None]:
    """Draw in the reports' style. The user's matplotlibrc, which might use LaTeX, is set aside."""
    with matplotlib.style.context(["default", _STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from")
        yield


@styled()
def save_figure(figure: Figure, path: PathLike, dpi: int = 160) -> None:
    """Save in the format that the name's ending says: .png, .pdf or .svg."""
    figure.savefig(path, dpi=dpi)


@styled()
def as_pdf(figure: Figure) -> bytes:
    """The figure as a PDF with no date in it, so that equal figures give equal bytes."""
    buffer = io.BytesIO()
    figure.savefig(buffer, format="pdf", metadata={"CreationDate": None})
    return buffer.getvalue()


@styled()
def as_svg(figure: Figure, name: str) -> str:
    """An <svg> element to put into HTML, which needs no XML prologue or namespaces.

    The `name` sets its ids apart from those of a like figure, which the page may have folded away.
    With it, equal folders also give equal reports.
    """
    buffer = io.StringIO()
    bare = dict.fromkeys(("Creator", "Date", "Format", "Type"))
    with matplotlib.rc_context({"svg.hashsalt": name}):
        figure.savefig(buffer, format="svg", metadata=bare)
    body = buffer.getvalue().partition("<svg")[2].partition(">")[2]
    width, height = figure.get_size_inches() * 72
    return f'<svg width="{width * 1.45:.0f}" viewBox="0 0 {width:g} {height:g}">{body}'


def canvas(height: float, width: float = WIDTH) -> Figure:
    """An empty figure of this size in inches."""
    return Figure(figsize=(width, height), layout="constrained")


def panels(figure: Figure, count: int, columns: int, **sharing: Any) -> list[Axes]:
    """Divide the figure into `count` axes, in rows of `columns`."""
    columns = min(count, columns)
    grid = list(figure.subplots(-(-count // columns), columns, squeeze=False, **sharing).flat)
    for spare in grid[count:]:
        spare.remove()
    return grid[:count]


def literal(name: str, longest: int = 28) -> str:
    """A name as one line that fits, with no `$` left to start a formula."""
    text = "".join(letter if letter.isprintable() else " " for letter in name)
    return shortened(text, longest).replace("$", r"\$")


def title(figure: Figure, *lines: str) -> None:
    """Say above the whole figure what it shows. Empty lines are left out."""
    longest = int(11 * figure.get_figwidth())
    if text := "\n".join(literal(line, longest) for line in lines if line):
        figure.suptitle(text, size=10)


def legend(figure: Figure, entries: Sequence[tuple[Artist, str]], **options: Any) -> None:
    """Add a legend of (artist, name) pairs. `options` are matplotlib's."""
    # Names go in afterwards, as matplotlib may drop one that starts with an underscore.
    made = figure.legend([handle for handle, _ in entries], ["x"] * len(entries), **options)
    for text, (_, name) in zip(made.get_texts(), entries, strict=True):
        text.set_text(name)


def round_axis(axes: Axes, numbers: Sequence[int]) -> None:
    """Make the x axis one of whole rounds, which spans these `numbers`."""
    axes.set(xlabel="Round", xlim=(min(numbers) - 0.5, max(numbers) + 0.5))
    axes.xaxis.set_major_locator(MaxNLocator("auto", integer=True, min_n_ticks=1))
    axes.grid(axis="y")


def percent_ticks() -> PercentFormatter:
    """A formatter that shows shares from 0 to 1 as whole percentages."""
    return PercentFormatter(xmax=1, decimals=0)


def heatmap(axes: Axes, values: np.ndarray, top: float, texts: np.ndarray | None) -> PolyCollection:
    """Shade from 0 to `top`. Empty cells are not drawn, which keeps a 65 × 65 grid small."""
    rows, columns = np.nonzero(values > 0)
    corners = np.array([(-0.5, -0.5), (0.5, -0.5), (0.5, 0.5), (-0.5, 0.5)])
    squares = np.stack([columns, rows], axis=1)[:, None] + corners
    cells = PolyCollection(list(squares), cmap=colormaps["Blues"].resampled(40), linewidths=0)
    cells.set_array(values[rows, columns])
    cells.set_clim(0, top)
    axes.add_collection(cells)
    axes.set(xlim=(-0.5, values.shape[1] - 0.5), ylim=(values.shape[0] - 0.5, -0.5))
    axes.spines[:].set_visible(True)
    axes.tick_params(length=0)
    if texts is not None:
        for (row, column), text in np.ndenumerate(texts):
            colour = "white" if values[row, column] > 0.6 * top else INK
            words = axes.text(column, row, text, ha="center", va="center", color=colour, size=8)
            words.set_in_layout(False)
    return cells
