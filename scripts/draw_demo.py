"""`python -m scripts.draw_demo TASK RUN OUT.png`: the pictures on the tasks' pages."""

import csv
import sys
import tempfile
from pathlib import Path

from matplotlib.figure import Figure
from PIL import Image

import scope_flwr
from scope_flwr.config.groups.run import MULTILABEL, SEGMENTATION
from scope_flwr.data.demo import write_demo
from scope_flwr.inference.predictions import Findings, Outline
from scope_flwr.prediction import Predictor

HELD_OUT = "printed"
SHOWN = 10  # the first ones, so that nobody picks the best


def masks(model: Predictor, demo: Path) -> Figure:
    """Draw the model's masks on the demo's held-out images."""
    paths = sorted((demo / HELD_OUT / "images").glob("*-00.png"))
    figure = Figure(figsize=(SHOWN, 3), layout="constrained")
    columns = figure.subplots(3, SHOWN, subplot_kw={"xticks": [], "yticks": []}).T
    for column, path, answer in zip(columns, paths, model.predict(paths), strict=True):
        assert isinstance(answer, Outline)
        column[0].imshow(Image.open(path))
        column[1].imshow(Image.open(demo / HELD_OUT / "masks" / path.name), cmap="gray")
        column[2].imshow(answer.mask, cmap="gray", vmin=0, vmax=1)
    for axes, name in zip(columns[0], ("image", "true", "predicted"), strict=True):
        axes.set_ylabel(name)
    return figure


def findings(model: Predictor, demo: Path) -> Figure:
    """Draw the model's findings for the demo's held-out images."""
    with (demo / "labels.csv").open(newline="") as file:
        rows = [row for row in csv.DictReader(file) if row["domain"] == HELD_OUT]
    answers = model.predict([demo / row["path"] for row in rows])
    figure = Figure(figsize=(SHOWN, 1.5), layout="constrained")
    panels = figure.subplots(1, SHOWN, subplot_kw={"xticks": [], "yticks": []})
    for axes, row, answer in zip(panels, rows, answers, strict=False):
        assert isinstance(answer, Findings)
        axes.imshow(Image.open(demo / row["path"]))
        true, named = row["labels"].replace("|", " "), " ".join(answer.labels)
        axes.set_xlabel(f"true {true}\nsaid {named or 'none'}", fontsize=9, loc="left")
    return figure


def main(task: str, run: str, output: str) -> None:
    """Draw the answers of the model in `run` for this task's demo, and save them to `output`."""
    draw = {SEGMENTATION: masks, MULTILABEL: findings}[task]
    with tempfile.TemporaryDirectory() as folder:
        write_demo(Path(folder), task)
        draw(scope_flwr.load(run), Path(folder)).savefig(output, dpi=90)


if __name__ == "__main__":
    main(*sys.argv[1:])
