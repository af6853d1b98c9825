"""`python -m scripts.draw_time_to_accuracy TITLE=bench.json...`: draw docs/time-to-accuracy.png."""

import json
import sys
from pathlib import Path
from statistics import fmean
from typing import Any

from matplotlib.figure import Figure


def draw(axes: Any, found: dict[str, Any]) -> None:
    """Draw one result of `python -m benchmarks stock`. Each of our points is a whole run."""
    (followed,) = (run for run in found["stock"] if run["curve"])
    seconds, scores = zip(*followed["curve"], (followed["seconds"], followed["test"]), strict=True)
    axes.plot(seconds, [100 * one for one in scores], "s-", color="grey", label="The stock app")
    final = 100 * fmean(run["test"] for run in found["stock"])
    axes.axhline(final, color="grey", linestyle=":", label="Its mean at the end")
    ours = [entry["runs"] for entry in found["ours"].values()]
    times = [fmean(run["seconds"] for run in runs) for runs in ours]
    means = [100 * fmean(run["accuracy"] for run in runs) for runs in ours]
    axes.plot(times, means, "o-", label="Ours: frozen, then each round")
    axes.set(xlabel="Seconds from the command", xlim=(0, None), ylim=(0, 100))


def main(words: list[str]) -> None:
    """Draw a panel for each `TITLE=FILE`."""
    figure = Figure((3.2 * len(words), 3.2), layout="constrained")
    panels = figure.subplots(1, len(words), sharey=True, squeeze=False)[0]
    for axes, (title, file) in zip(panels, (word.split("=") for word in words), strict=True):
        draw(axes, json.loads(Path(file).read_text())["stock"])
        axes.set_title(title)
    panels[0].set_ylabel("Held-out balanced accuracy, %")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=3)
    figure.savefig("docs/time-to-accuracy.png", dpi=110)


if __name__ == "__main__":
    main(sys.argv[1:])
