"""Accuracy by round and by held-out domain."""

from collections.abc import Sequence

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from scope_flwr.metrics.scores import titled
from scope_flwr.report.figures import style
from scope_flwr.report.run import StoredRun
from scope_flwr.report.study import StoredStudy

MOST_DOMAINS = 12
HELD_OUT = "held-out domain (not used for selection)"


@style.styled()
def accuracy_by_round(run: StoredRun) -> Figure | None:
    """A run's validation and held-out curves, with the selected round marked."""
    validation, held_out = run.curve("validation"), run.curve("test_curve")
    numbers = list(validation | held_out)
    if not run.rounds or not numbers:
        return None
    figure = style.canvas(3.5)
    axes = figure.subplots()
    entries: list[tuple[Artist, str]] = []
    if validation:
        entries.append((_line(axes, validation, style.BLUE, "o-"), run.validation_images))
    if held_out:
        entries.append((_line(axes, held_out, style.ORANGE, "s--"), HELD_OUT))
    if (selected := run.result.get("selected_round")) is not None:
        mark = axes.axvline(selected, color=style.INK, linestyle=":", linewidth=1, zorder=1)
        entries.append((mark, f"selected: round {selected}"))
        numbers.append(selected)
    style.round_axis(axes, numbers)
    axes.set_ylim(_up_to_100(axes.get_ylim()))
    axes.set_ylabel(f"{titled(run.validated_by)} (%)")
    axes.set_title(_curves_title(run, bool(held_out), " "))
    style.legend(figure, entries, loc="outside lower center", ncols=3)
    return figure


@style.styled()
def study_rounds(study: StoredStudy) -> Figure | None:
    """A panel for each held-out domain, and in it each row's mean over seeds."""
    if not any(run.rounds and _has_curve(run) for run in study.runs):
        return None
    rows = study.rows[: len(style.COLOURS)]
    domains = [name for name in study.folds if any(row.of_domain(name) for row in rows)]
    if not (domains := domains[:MOST_DOMAINS]):
        return None
    columns = 2 if len(domains) <= 4 else 3
    figure = style.canvas(2.5 * -(-len(domains) // columns) + 0.7 + 0.1 * len(rows))
    numbers = [event["round"] for run in study.runs for event in run.events]
    for axes, domain in zip(style.panels(figure, len(domains), columns), domains, strict=True):
        for row, colour in zip(rows, style.COLOURS, strict=False):
            runs = row.of_domain(domain)
            validation = _mean_curve(runs, "validation")
            _line(axes, validation, colour, ".-")
            _line(axes, _mean_curve(runs, "test_curve"), colour, "x--")
            selected = {run.result.get("selected_round") for run in runs}
            rings = {number: value for number, value in validation.items() if number in selected}
            _line(axes, rings, colour, "o").set(markersize=9, markerfacecolor="none")
        style.round_axis(axes, numbers)
        axes.set_ylim(_up_to_100(axes.get_ylim()))
        of_fold = [run for row in rows for run in row.of_domain(domain)]
        tested = any(run.curve("test_curve") for run in of_fold)
        axes.set_title(_curves_title(of_fold[0], tested, "\n"))
        axes.set_ylabel(f"{titled(study.runs[0].validated_by)} (%)")
    entries = [
        (Line2D([], [], color=colour, linewidth=4), style.literal(row.label, 50))
        for row, colour in zip(rows, style.COLOURS, strict=False)
    ]
    entries.append((Line2D([], [], color=style.INK, marker="."), study.runs[0].validation_images))
    if any(run.curve("test_curve") for run in study.runs):
        # Under the oracle rule the table is chosen on this very curve.
        oracle = study.summary["selection"] == "oracle"
        name = "held-out domain (the oracle selects on it)" if oracle else HELD_OUT
        entries.append((Line2D([], [], color=style.INK, marker="x", linestyle="--"), name))
    ring = Line2D([], [], color=style.INK, marker="o", markersize=9, mfc="none", linestyle="")
    entries.append((ring, "selected by validation, for some seed"))
    style.legend(figure, entries, loc="outside lower center", ncols=2)
    return figure


@style.styled()
def accuracy_by_domain(study: StoredStudy) -> Figure | None:
    """The study's table as dots, with a standard error to each side."""
    rows, domains = study.rows[: len(style.COLOURS)], study.domains[:MOST_DOMAINS]
    cells = [[row.summary["cells"][name] for name in domains] for row in rows]
    if all(cell["accuracy"] is None for of_row in cells for cell in of_row):
        return None
    figure = style.canvas(1.3 + len(domains) * max(0.35, 0.13 * len(rows)) + 0.1 * len(rows))
    axes = figure.subplots()
    entries = []
    for index, (row, of_row) in enumerate(zip(rows, cells, strict=True)):
        places = np.arange(len(domains)) + 0.7 * ((index + 0.5) / len(rows) - 0.5)
        means = 100 * np.array([cell["accuracy"] for cell in of_row], dtype=float)
        errors = 100 * np.array([cell["stderr"] or 0.0 for cell in of_row])
        colour, marker = style.COLOURS[index], style.MARKERS[index % len(style.MARKERS)]
        axes.hlines(places, means - errors, means + errors, color=colour)
        (dots,) = axes.plot(means, places, marker, color=colour, markersize=6)
        entries.append((dots, style.literal(row.label, 50)))
    for place in range(0, len(domains), 2):
        axes.axhspan(place - 0.5, place + 0.5, color="#f4f5f7", zorder=0)
    axes.set_yticks(range(len(domains)), [style.literal(name) for name in domains])
    oracle = ", oracle selection" if study.summary["selection"] == "oracle" else ""
    scored = "Test" if study.at_home else "Held-out"
    axes.set(ylim=(len(domains) - 0.5, -0.5), xlabel=f"{scored} {study.score} (%){oracle}")
    axes.set_xlim(_up_to_100(axes.get_xlim()))
    axes.grid(axis="x")
    at_home = "Each domain's own test images"
    axes.set_title(at_home if study.at_home else "Each domain's images, when it was held out")
    style.legend(figure, entries, loc="outside lower center", ncols=2)
    return figure


def _curves_title(run: StoredRun, with_held_out: bool, joint: str) -> str:
    """Which images the curves are of. The held-out domain's name alone would mislead."""
    if run.at_home or not run.fact("test_domain"):
        return "The sites' validation images"
    domain = style.literal(run.fact("test_domain"), 22)
    if with_held_out:
        return f"Source validation images,{joint}and the held-out {domain}"
    return f"Source validation images,{joint}while {domain} is held out"


def _up_to_100(limits: tuple[float, float]) -> tuple[float, float]:
    """Around scores that are all 100%, matplotlib would draw some that cannot be."""
    low, high = limits
    return low, min(high, 100 + 0.05 * (100 - low))


def _line(axes: Axes, curve: dict[int, float], colour: object, form: str) -> Line2D:
    return axes.plot(list(curve), [100 * value for value in curve.values()], form, color=colour)[0]


def _has_curve(run: StoredRun) -> bool:
    return bool(run.curve("validation") or run.curve("test_curve"))


def _mean_curve(runs: Sequence[StoredRun], kind: str) -> dict[int, float]:
    curves = [run.curve(kind) for run in runs]
    return {
        number: float(np.mean([curve[number] for curve in curves if number in curve]))
        for number in sorted({number for curve in curves for number in curve})
    }
