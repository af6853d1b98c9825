"""Figures of predictions. The lines of a `title` say whose they are, and on which images."""

from typing import Any

import numpy as np
from matplotlib.figure import Figure

from scope_flwr.metrics import ranking
from scope_flwr.metrics.predictions import BINS, Scores
from scope_flwr.report.figures import style
from scope_flwr.report.words import percent

MOST_CLASSES = 70
MOST_CLASSES_WITH_COUNTS = 20


def weakest_classes(predictions: Scores) -> list[int]:
    """The classes that have images, the least accurate first."""
    recalls = {
        i: recall.hits / recall.total
        for i, recall in enumerate(predictions.recalls)
        if recall.total
    }
    return sorted(recalls, key=recalls.__getitem__)


@style.styled()
def class_accuracy(predictions: Scores, *title: str) -> Figure:
    """Each class's accuracy with its 95% interval, the weakest first."""
    shown, recalls = weakest_classes(predictions)[:MOST_CLASSES], predictions.recalls
    shares, places = [recalls[index] for index in shown], range(len(shown))
    figure = style.canvas(1.2 + len(shown) * (0.27 if len(shown) <= 20 else 0.16))
    axes = figure.subplots()
    axes.barh(places, [share.hits / share.total for share in shares], height=0.7, color="#8db8e0")
    lows, highs = np.transpose([share.interval for share in shares])
    axes.hlines(places, lows, highs, color=style.INK, linewidth=1)
    axes.set_yticks(places, [style.literal(predictions.classes[index]) for index in shown])
    for place, share in enumerate(shares):
        axes.text(1.015, place, f"{share.hits:,} of {share.total:,}", va="center", size=8)
    axes.set(xlim=(0, 1), ylim=(len(shown) - 0.4, -0.6), xlabel="Accuracy, with its 95% interval")
    axes.xaxis.set_major_formatter(style.percent_ticks())
    axes.grid(axis="x")
    style.title(figure, *title)
    return figure


@style.styled()
def confusion(predictions: Scores, *title: str) -> Figure:
    """The confusion matrix, shaded by the share of each true class."""
    shown = list(range(len(predictions.classes)))
    if len(shown) > MOST_CLASSES:
        shown = sorted(weakest_classes(predictions)[:MOST_CLASSES])
    counts = predictions.confusion[np.ix_(shown, shown)]
    shares = counts / predictions.confusion[shown].sum(axis=1, keepdims=True).clip(min=1)
    few = len(shown) <= MOST_CLASSES_WITH_COUNTS
    names = [style.literal(predictions.classes[index], 22) for index in shown]
    margin = 0.07 * max(map(len, names))
    side = min(1.8 + 0.36 * len(shown) + margin, style.WIDTH)
    figure = style.canvas(side + 0.3, max(side + 1, 4.6))
    axes = figure.subplots()
    texts = np.where(counts > 0, counts.astype(str), "") if few else None
    cells = style.heatmap(axes, shares, 1, texts)
    size, angle = (9, 45) if few else (6.5, 90)
    lean: dict[str, Any] = {}
    if max(map(len, names)) > (4 if few else 2):
        lean = {"rotation": angle, "ha": "right", "va": "center", "rotation_mode": "anchor"}
    axes.set_xticks(range(len(shown)), names, size=size, **lean)
    axes.set_yticks(range(len(shown)), names, size=size)
    axes.tick_params(pad=6)
    axes.set(xlabel="Predicted class", ylabel="True class")
    label = "Share of the true class"
    figure.colorbar(cells, ax=axes, format=style.percent_ticks(), label=label, aspect=35)
    style.title(figure, *title)
    return figure


@style.styled()
def roc(predictions: Scores, *title: str) -> Figure | None:
    """The ROC curve of two classes, with the point at which the model answers."""
    if predictions.auroc is None:
        return None
    false, true = ranking.curve(predictions.counts.ranks[predictions.positive])
    negative, positive = (
        predictions.recalls[n] for n in (1 - predictions.positive, predictions.positive)
    )
    figure = style.canvas(4.3, 4.6)
    axes = figure.subplots()
    axes.plot([0, 1], [0, 1], ":", color=style.GREY)
    axes.plot(false, true, color=style.BLUE, label=f"AUROC {predictions.auroc:.3f}")
    point = (1 - negative.hits / negative.total, positive.hits / positive.total)
    axes.plot(*point, "o", color=style.ORANGE, markersize=7, label="the model's answers")
    axes.set(xlabel="1 − specificity", ylabel="Sensitivity")
    axes.set_title(f"Positive class: {style.literal(predictions.classes[predictions.positive])}")
    axes.legend(loc="lower right")
    axes.grid()
    style.title(figure, *title)
    return figure


@style.styled()
def calibration(predictions: Scores, *title: str) -> Figure:
    """The reliability diagram, beside the number of images at each confidence."""
    bins = predictions.bins
    figure = style.canvas(3.7)
    reliability, spread = figure.subplots(1, 2)
    confidences = [group.confidence for group in bins]
    lows, highs = np.transpose([group.right.interval for group in bins])
    reliability.plot([0, 1], [0, 1], ":", color=style.GREY)
    reliability.vlines(confidences, lows, highs, color=style.BLUE, alpha=0.4)
    accuracies = [group.right.hits / group.right.total for group in bins]
    reliability.plot(confidences, accuracies, "o-", color=style.BLUE, clip_on=False)
    reliability.set(ylim=(0, 1), ylabel="Accuracy")
    reliability.set_title(f"Reliability: ECE {percent(predictions.ece)}", pad=10)
    reliability.yaxis.set_major_formatter(style.percent_ticks())
    middles = [group.start + 0.5 / BINS for group in bins]
    spread.bar(middles, [group.right.total for group in bins], width=0.9 / BINS, color="#8db8e0")
    spread.set_ylabel("Images")
    spread.set_title("Images in each bin", pad=10)
    spread.locator_params(axis="y", integer=True)
    for axes in (reliability, spread):
        axes.set(xlim=(0, 1), xlabel="Confidence")
        axes.xaxis.set_major_formatter(style.percent_ticks())
        axes.grid(axis="y")
    style.title(figure, *title)
    return figure
