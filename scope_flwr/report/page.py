"""What a report is made of, and how it becomes HTML."""

from collections.abc import Sequence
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


Block = Chart | Table | Pairs | Text | Heading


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
        return [b for section in self.sections for b in section.blocks if isinstance(b, Chart)]


def chart(name: str, figure: Figure | None, reading: str, otherwise: str = "") -> list[Block]:
    """A figure with the sentence on how to read it, or else the reason why there is none."""
    if figure is None:
        return [Text(otherwise)] if otherwise else []
    return [Chart(name, figure, reading)]


def render(page: Page) -> str:
    """The page as one HTML file that loads nothing else."""
    source = resources.files("scope_flwr.report").joinpath("report.html").read_text("utf-8")
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters["svg"] = as_svg
    sections = [section for section in page.sections if section.blocks]
    return environment.from_string(source).render(page=page, sections=sections)
