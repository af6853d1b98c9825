"""Figures of the method's parts: experts, ELMA, DRIFT, L-TTA and traffic."""

from collections import Counter

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator

from scope_flwr.report.experts import aligned_use, matchings, reorderings
from scope_flwr.report.figures import style
from scope_flwr.report.run import StoredRun

MOST_SITES = 16


@style.styled()
def expert_use(run: StoredRun) -> Figure | None:
    """For each adapter, the share of each site's tokens that each expert served."""
    sites = run.shown_round.get("sites", {})
    uses = {name: use for name, site in sites.items() if (use := aligned_use(site))}
    if not uses:
        return None
    names = _leading({name: sites[name]["images"] for name in uses})
    adapters = list(uses[names[0]])
    shares = np.array([[uses[name][adapter] for name in names] for adapter in adapters])
    experts = shares.shape[2]
    columns = 2 if experts > 4 else 3 if len(adapters) in (5, 6, 9) else 4
    figure = style.canvas(0.8 + -(-len(adapters) // columns) * (0.65 + 0.23 * len(names)))
    grid = style.panels(figure, len(adapters), columns, sharey=True)
    for axes, adapter, of_adapter in zip(grid, adapters, shares, strict=True):
        style.heatmap(
            axes, of_adapter, 1, np.char.mod("%.0f", 100 * of_adapter) if experts <= 12 else None
        )
        ticks = range(0, experts, -(-experts // 12))
        axes.set_xticks(ticks, [str(expert + 1) for expert in ticks])
        axes.set_yticks(range(len(names)), [style.literal(name, 22) for name in names])
        axes.set_title(style.literal(adapter))
    style.title(figure, run.row, "Each site's training images")
    figure.supxlabel(f"Expert (cells: % of tokens in round {run.shown_round['round']})", size=9)
    return figure


@style.styled()
def permutations(run: StoredRun) -> Figure | None:
    """How many adapters ELMA reordered, by site and round, or None if it moved nothing."""
    moved, every = reorderings(run), matchings(run)
    if not moved:
        return None
    by_site = Counter(matching.site for matching in moved)
    names = _leading({matching.site: by_site[matching.site] for matching in every})
    by_cell = Counter((matching.site, matching.round) for matching in moved)
    numbers = [event["round"] for event in run.rounds]
    counts = np.array([[by_cell[name, number] for number in numbers] for name in names])
    anchors = np.array([[e.get("anchor") == name for e in run.rounds] for name in names])
    texts = np.char.add(np.where(counts > 0, counts.astype(str), ""), np.where(anchors, "*", ""))
    figure = style.canvas(max(2.3, 1.3 + 0.26 * len(names)))
    axes = figure.subplots()
    adapters = len({matching.adapter for matching in every})
    cells = style.heatmap(axes, counts, adapters, texts if len(numbers) <= 30 else None)
    ticks = range(0, len(numbers), -(-len(numbers) // 20))
    axes.set_xticks(ticks, [str(numbers[tick]) for tick in ticks])
    axes.set_yticks(range(len(names)), [style.literal(name, 22) for name in names])
    axes.set_xlabel("Round")
    style.title(figure, run.row, "Each site's adapters, as the server matched them")
    figure.colorbar(cells, ax=axes, ticks=MaxNLocator(4, integer=True), label="Adapters reordered")
    return figure


@style.styled()
def drift_distance(run: StoredRun) -> Figure | None:
    """How far the sites' feature moments are from their targets, by round."""
    curve = run.curve("train", "drift_distance")
    if not curve:
        return None
    figure = style.canvas(2.6)
    axes = figure.subplots()
    axes.plot(list(curve), list(curve.values()), "o-", color=style.BLUE)
    style.round_axis(axes, list(curve))
    axes.update_datalim([(min(curve), 0)])
    axes.set_ylim(bottom=0)
    axes.set_ylabel("Distance from the targets")
    style.title(figure, run.row, "The sites' training images")
    return figure


@style.styled()
def blend_weights(run: StoredRun) -> Figure | None:
    """L-TTA's mean weight for each site's adapters on the held-out domain, by block."""
    by_block = run.result.get("blend_weights")
    if not by_block:
        return None
    blocks = sorted(by_block, key=int)  # JSON made the numbers text
    sources = list(by_block[blocks[0]])
    names = _leading(
        {name: sum(by_site[name] for by_site in by_block.values()) for name in sources}
    )
    weights = np.array([[by_block[block][name] for block in blocks] for name in names])
    figure = style.canvas(1.5 + 0.27 * len(names))
    axes = figure.subplots()
    # An equal share gets a middle shade, so that a plain average looks plain.
    top = max(2 / len(sources), weights.max())
    style.heatmap(axes, weights, top, np.char.mod("%.1f", 100 * weights))
    axes.set_xticks(range(len(blocks)), blocks)
    axes.set_yticks(range(len(names)), [style.literal(name, 22) for name in names])
    axes.set_xlabel(f"Block (cells: weight in %; an equal share is {100 / len(sources):.1f})")
    style.title(figure, run.row, run.test_images)
    return figure


def uploads_by_round(run: StoredRun) -> dict[int, int]:
    """The values in each round's largest upload. Round 0 is the set-up."""
    uploads = {0: run.result.get("setup_upload_values", 0)}
    for event in run.rounds:
        sites = event.get("sites", {}).values()
        uploads[event["round"]] = max((site.get("upload_values", 0) for site in sites), default=0)
    return {number: values for number, values in uploads.items() if values}


@style.styled()
def traffic(run: StoredRun) -> Figure | None:
    """The values that one site uploads in each round, and their running total."""
    uploads = uploads_by_round(run)
    if not any(uploads):  # the set-up alone is one number, and the table gives it
        return None
    figure = style.canvas(2.6)
    axes = figure.subplots()
    numbers, values = list(uploads), list(uploads.values())
    axes.bar(numbers, values, width=0.6, color="#8db8e0", label="in the round")
    axes.plot(numbers, np.cumsum(values), "o-", color=style.BLUE, label="so far")
    style.round_axis(axes, numbers)
    axes.yaxis.set_major_formatter(EngFormatter())
    axes.set_ylabel("Values uploaded by a site")
    axes.legend(loc="upper left")
    style.title(figure, run.row)
    return figure


def _leading(sizes: dict[str, float]) -> list[str]:
    """The names with the largest sizes that fit in a figure, in their own order."""
    kept = set(sorted(sizes, key=lambda name: -sizes[name])[:MOST_SITES])
    return [name for name in sizes if name in kept]
