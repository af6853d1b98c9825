"""The t-SNE of the final class tokens: colour for class, marker for domain."""

import textwrap
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from sklearn.manifold import TSNE

from scope_flwr.experiments.row_names import method_title
from scope_flwr.report.figures import style
from scope_flwr.report.run import StoredRun
from scope_flwr.store.held_out_file import HeldOut

_OTHERS = "#e3e5e9"


@style.styled()
def tsne(runs: Sequence[StoredRun]) -> Figure | None:
    """A panel for each run. They share one legend, so they must hold out the same domain."""
    samples = [(run, run.held_out) for run in runs if run.held_out and _can_embed(run.held_out)]
    if not samples:
        return None
    sizes = Counter(
        run.classes[label] for run, sample in samples for label in sample.feature_labels
    )
    commonest = dict(sizes.most_common(len(style.COLOURS)))
    coloured = [name for name in samples[0][0].classes if name in commonest]
    colours: dict[str, Any] = dict(zip(coloured, style.COLOURS, strict=False))
    domains = dict.fromkeys(name for _, sample in samples for name in sample.domains)
    markers = {name: style.MARKERS[i % len(style.MARKERS)] for i, name in enumerate(domains)}
    unseen = samples[0][0].fact("test_domain")

    classes = [(_key("o", colours[name]), style.literal(name, 22)) for name in coloured]
    if len(sizes) > len(coloured):
        classes.append((_key("o", _OTHERS), "other classes"))
    shapes = [
        (_key(marker, style.GREY, style.INK), f"{style.literal(name, 18)} (held out)")
        if name == unseen
        else (_key(marker, style.GREY), style.literal(name, 22))
        for name, marker in markers.items()
    ]
    columns = 2 if len(samples) in (2, 4) else 3
    height = 4.8 if len(samples) <= 2 else 1 + (6.6 / columns + 0.4) * -(-len(samples) // columns)
    figure = style.canvas(max(height, 1 + 0.2 * len(classes)))
    grid = style.panels(figure, len(samples), columns)
    for axes, (run, sample) in zip(grid, samples, strict=True):
        fills = [colours.get(run.classes[label], _OTHERS) for label in sample.feature_labels]
        _scatter(axes, sample, fills, markers, unseen)
        name = textwrap.wrap(run.row or method_title(run.method), 30, break_long_words=False)
        axes.set_title("\n".join(style.literal(line, 32) for line in name))
    shown = f"Source images, and the held-out domain {unseen}"
    style.title(figure, samples[0][0].test_images if samples[0][0].at_home else shown)
    style.legend(figure, classes, loc="outside right center", title="Class", alignment="left")
    style.legend(figure, shapes, loc="outside lower left", ncols=4, columnspacing=1)
    return figure


def _can_embed(held_out: HeldOut) -> bool:
    features = held_out.features
    return len(features) >= 4 and bool(
        np.isfinite(features).all() and (features != features[0]).any()
    )


def _scatter(
    axes: Axes, held_out: HeldOut, fills: list[Any], markers: dict[str, str], unseen: str
) -> None:
    perplexity = min(30, (len(held_out.features) - 1) / 3)
    embedding = TSNE(perplexity=perplexity, max_iter=500, random_state=0)
    points = embedding.fit_transform(held_out.features.astype(np.float32))
    for index, name in enumerate(held_out.domains):
        of_domain = np.flatnonzero(held_out.feature_domains == index)
        axes.scatter(
            points[of_domain, 0],
            points[of_domain, 1],
            s=28,
            marker=markers[name],
            facecolors=[fills[place] for place in of_domain],
            edgecolors=style.INK if name == unseen else "white",
            linewidths=0.7 if name == unseen else 0.3,
        )
    axes.set(xticks=[], yticks=[])
    axes.spines[:].set_visible(True)


def _key(marker: str, fill: Any, edge: str = "none") -> Line2D:
    return Line2D([], [], linestyle="", marker=marker, markersize=7, mfc=fill, mec=edge)
