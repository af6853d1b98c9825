"""What a report is made of, and how it becomes HTML."""

import html
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from importlib import resources
from typing import ClassVar, NamedTuple

import jinja2
from matplotlib.figure import Figure

from scope_flwr.report.figures.style import as_svg


@dataclass(frozen=True)
class Chart:
    """A figure, with a sentence on how to read it."""

    kind: ClassVar = "chart"
    name: str  # of its PDF
    figure: Figure
    reading: str


@dataclass(frozen=True)
class Table:
    """Rows of text under a `head`, with a `note` below them."""

    kind: ClassVar = "table"
    head: Sequence[str]
    rows: Sequence[Sequence[str]]
    note: str = ""
    folded: str = ""  # if given, the table opens on a click at these words
    numeric: bool = True  # whether the columns after the first hold numbers


@dataclass(frozen=True)
class Pairs:
    """Names and their values, such as the settings."""

    kind: ClassVar = "pairs"
    title: str
    values: dict[str, str]


@dataclass(frozen=True)
class Text:
    """A paragraph. With `alert` it stands out as a caution."""

    kind: ClassVar = "text"
    words: str
    alert: bool = False


@dataclass(frozen=True)
class Heading:
    """A title inside a section."""

    kind: ClassVar = "heading"
    words: str


@dataclass(frozen=True)
class Folded:
    """Blocks that open on a click at the `title`."""

    kind: ClassVar = "folded"
    title: str
    blocks: Sequence["Block"]


Block = Chart | Table | Pairs | Text | Heading | Folded


class Section(NamedTuple):
    """A titled part of the page. One without blocks is left out."""

    title: str
    blocks: Sequence[Block]


class Headline(NamedTuple):
    """A figure at the top of the page, with its name and a line below it."""

    label: str
    value: str
    detail: str


@dataclass(frozen=True)
class Page:
    """A whole report."""

    title: str
    subtitle: str
    headlines: list[Headline]
    sections: list[Section]

    @property
    def charts(self) -> list[Chart]:
        """The figures of all the sections, in their order."""
        return [drawn for section in self.sections for drawn in _charts(section.blocks)]


def _charts(blocks: Sequence[Block]) -> Iterator[Chart]:
    for block in blocks:
        if isinstance(block, Folded):
            yield from _charts(block.blocks)
        elif isinstance(block, Chart):
            yield block


def chart(name: str, figure: Figure | None, reading: str, otherwise: str = "") -> list[Block]:
    """A figure with the sentence on how to read it, or else the reason why there is none."""
    if figure is None:
        return [Text(otherwise)] if otherwise else []
    return [Chart(name, figure, reading)]


def _with_commands(words: str) -> str:
    """Escape a paragraph, and set our commands as code. Other backticks may be part of a name."""
    return re.sub(r"`((?:scope-flwr |predict)[^`]*)`", r"<code>\1</code>", html.escape(words))


def render(page: Page) -> str:
    """The page as one HTML file that loads nothing else."""
    source = resources.files("scope_flwr.report").joinpath("report.html").read_text("utf-8")
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters |= {"svg": as_svg, "commands": _with_commands}
    sections = [section for section in page.sections if section.blocks]
    return environment.from_string(source).render(page=page, sections=sections)
