"""What test-time adaptation gains or loses on awkward targets, for a study's SCOPE runs."""

import statistics
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

import scope_flwr
from scope_flwr.config import load_settings
from scope_flwr.federation.plan import catalog_of, make_plan
from scope_flwr.report import read_study

PAIRS = 5
SINGLE_IMAGES = 200


def measure(given: Mapping[str, Any]) -> dict[str, Any]:
    """`study=FOLDER`, or several joined with +. Gains are in points over no adaptation."""
    rows = [read_study(folder).featured for folder in given["study"].split("+")]
    runs = [run for row in rows if row for run in row.one_per_domain()]
    gains = {run.fact("test_domain"): _gains(run.folder.path) for run in runs}
    kinds = next(iter(gains.values()))
    return gains | {"mean": {k: statistics.fmean(own[k] for own in gains.values()) for k in kinds}}


def _gains(folder: Path) -> dict[str, float]:
    settings = load_settings([str(folder / "settings.yaml")])
    with make_plan(settings, catalog_of(settings)) as plan:
        images = plan.images(plan.split.test)
        pixels, labels = images.read(np.arange(len(images))), images.labels
    adapting, fixed = scope_flwr.load(folder), scope_flwr.load(folder, adapt=False)
    names = np.array(adapting.classes)[labels]
    without = np.array([found.label for found in fixed.predict(pixels)]) == names

    def gain(indices: np.ndarray) -> float:
        answers = np.array([found.label for found in adapting.predict(pixels[indices])])
        return float(100 * ((answers == names[indices]).mean() - without[indices].mean()))

    rng, skewed = np.random.default_rng(0), []
    for _ in range(PAIRS):
        common = np.isin(labels, rng.choice(np.unique(labels), 2, replace=False))
        others = rng.choice(np.flatnonzero(~common), common.sum() // 9, replace=False)
        skewed.append(gain(np.concatenate([np.flatnonzero(common), others])))
    return {
        "two_classes": statistics.fmean(skewed),
        "two_classes_worst": min(skewed),
        "sorted_by_class": gain(np.argsort(labels, kind="stable")),
        "single_image": statistics.fmean(map(gain, np.arange(len(labels))[:SINGLE_IMAGES, None])),
    }
