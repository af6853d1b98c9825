"""The sections on the held-out predictions, for one run or for several pooled."""

from collections.abc import Sequence

from scope_flwr.data.names import some
from scope_flwr.metrics.predictions import BINS, Scores, Share
from scope_flwr.report import figures
from scope_flwr.report.figures.predictions import MOST_CLASSES, weakest_classes
from scope_flwr.report.figures.style import COLOURS
from scope_flwr.report.page import Block, Section, Table, Text, chart
from scope_flwr.report.run import StoredRun
from scope_flwr.report.words import NOTHING, area, area_span, counted, percent, span

FEW_IMAGES = 100
LARGE_GAP = 0.1


def cautions(predictions: Scores) -> list[Block]:
    """What a reader should know before relying on the accuracy."""
    sentences, accuracy = [], predictions.accuracy
    if accuracy.interval[0] <= predictions.commonest_share:
        sentences.append(
            "The model is not clearly better than always naming the commonest class, which "
            f"scores {percent(predictions.commonest_share)}."
        )
    if accuracy.total < FEW_IMAGES:
        sentences.append(f"The accuracy rests on only {counted(accuracy.total, 'image')}.")
    recalls = predictions.recalls
    weak = [i for i in weakest_classes(predictions) if 2 * recalls[i].hits < recalls[i].total]
    if weak:
        names = [f"{predictions.classes[i]} ({percent(recalls[i].value)})" for i in weak]
        sentences.append(f"Most images of these classes are missed: {some(names)}.")
    if untested := [
        n for n, recall in zip(predictions.classes, recalls, strict=True) if not recall.total
    ]:
        sentences.append(f"No image tests these classes: {some(untested)}.")
    if predictions.ece > LARGE_GAP:
        sentences.append(
            f"Confidence is off by {100 * predictions.ece:.1f} points on average, so do not read "
            "it as the chance of being right."
        )
    return [Text(words, alert=True) for words in sentences]


def classes_section(predictions: Scores, *title: str) -> Section:
    """Each class's accuracy and the confusion matrix. The `title` says on which images."""
    blocks = _two_classes(predictions, title) if len(predictions.classes) == 2 else []
    cut = len(predictions.classes) > MOST_CLASSES
    limit = f" Only the {MOST_CLASSES} weakest classes are drawn." if cut else ""
    blocks += chart(
        "class-accuracy",
        figures.class_accuracy(predictions, *title),
        "The share of each class's images that the model gets right, weakest first. "
        f"A long line means too few images to be sure.{limit}",
    )
    blocks += chart(
        "confusion",
        figures.confusion(predictions, *title),
        "Each row shows where the images of one class went. A dark cell off the diagonal is a "
        f"habitual mistake, and a dark column is a class that the model falls back on.{limit}",
    )
    return Section("Classes", [*blocks, _class_table(predictions)])


def calibration_section(predictions: Scores, *title: str) -> Section:
    """The reliability diagram. The `title` says on which images."""
    reading = (
        "Points below the diagonal mean that the model is more confident than it is right; above "
        "it, less. Vertical lines are 95% intervals. The expected calibration error (ECE) is the "
        f"mean gap over {BINS} bins, weighted by their images. Here the mean confidence is "
        f"{percent(predictions.mean_confidence)} and the accuracy "
        f"{percent(predictions.accuracy.value)}."
    )
    drawn = chart("calibration", figures.calibration(predictions, *title), reading)
    return Section("Calibration", drawn)


def features_section(runs: Sequence[StoredRun], lead: Sequence[Block] = ()) -> Section:
    """The t-SNE with a panel for each run, after the blocks in `lead`."""
    reading = (
        "A t-SNE of the final features of a sample of each domain: colour is the class, the marker "
        "is the domain, and held-out images are outlined. A model that carries over groups points "
        "by colour, with the markers mixed. Distances between groups mean little."
    )
    if any(len(run.classes) > len(COLOURS) for run in runs):
        reading += f" Only the sample's {len(COLOURS)} commonest classes have a colour."
    drawn = chart("tsne", figures.tsne(runs), reading)
    return Section("Features", [*lead, *drawn] if drawn else [])


def auroc(predictions: Scores) -> str:
    """The area under the ROC curve, as a table's cell."""
    return area(predictions.auroc)


def share_cells(share: Share) -> list[str]:
    """A share, its interval and its images, as cells of a table."""
    interval = span(share.interval) if share.total else NOTHING
    return [percent(share.value), interval, f"{share.total:,}"]


def _two_classes(predictions: Scores, title: Sequence[str]) -> list[Block]:
    order = (1 - predictions.positive, predictions.positive)
    negative, positive = (predictions.classes[index] for index in order)
    specificity, sensitivity = (predictions.recalls[index] for index in order)
    table = Table(
        [f"Positive class: {positive}", "Value", "95% interval", "Images"],
        [
            ["Sensitivity", *share_cells(sensitivity)],
            ["Specificity", *share_cells(specificity)],
            [
                "AUROC",
                auroc(predictions),
                area_span(predictions.auroc_interval),
                f"{predictions.accuracy.total:,}",
            ],
        ],
        f"To take “{negative}” as positive, swap sensitivity and specificity; AUROC stays.",
    )
    reading = (
        "Sensitivity against false alarms at every threshold: the nearer the top left corner, the "
        "better. A dot far from the curve's bend means that another threshold would serve better."
    )
    return [table, *chart("roc", figures.roc(predictions, *title), reading)]


def _class_table(predictions: Scores) -> Table:
    rows = []
    for index, share in enumerate(predictions.recalls):
        mistakes = predictions.confusion[index].copy()
        mistakes[index] = 0
        usual = f"{predictions.classes[mistakes.argmax()]} ({mistakes.max()})"
        name = predictions.classes[index]
        rows.append([name, *share_cells(share), usual if mistakes.any() else NOTHING])
    head = ["Class", "Accuracy", "95% interval", "Images", "Most often taken for"]
    return Table(head, rows, folded="Every class, as a table")
