"""Whole commands, beside those of an earlier checkout: `release=FOLDER`, and a run's settings."""

import csv
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parent.parent


def measure(given: Mapping[str, Any]) -> dict[str, Any]:
    """The two take turns, seed by seed. `predict=IMAGES` also times each model on those images.

    `today.KEY=VALUE` is a setting for this checkout alone, such as one that the release lacks.
    """
    given = dict(given)
    release, repeats = Path(given.pop("release")).absolute(), int(given.pop("repeats", 3))
    images = given.pop("predict", None)
    shared = {key: value for key, value in given.items() if not key.startswith("today.")}
    today = shared | {key.removeprefix("today."): given[key] for key in given.keys() - shared}
    sides = ((shared, release), (today, ROOT))
    pairs = [
        [timed_run(settings | {"seed": seed}, code, images) for settings, code in sides]
        for seed in range(repeats)
    ]
    found: dict[str, Any] = {"settings": given, "release_and_now": pairs}
    for key in pairs[0][0].keys() - {"accuracy"}:
        found[f"{key}_over_the_releases"] = spread([now[key] / then[key] for then, now in pairs])
    if images:
        ratios = [now["fast_seconds"] / then["predict_seconds"] for then, now in pairs]
        found["fast_seconds_over_the_releases"] = spread(ratios)
    return found


def timed_run(
    settings: Mapping[str, Any], code: Path = ROOT, images: str | None = None
) -> dict[str, float]:
    """With an empty cache, so it decodes the images and computes their features."""
    with tempfile.TemporaryDirectory() as scratch:
        words = [f"{key}={value}" for key, value in settings.items()]
        seconds = _seconds(["run", *words, "output_dir=out"], code, scratch)
        result = json.loads(Path(scratch, "out/result.json").read_text())
        found = {"seconds": seconds, "accuracy": result["test_accuracy"]}
        if images:
            words = ["predict", "out", str(Path(images).absolute()), "--output"]
            found["predict_seconds"] = _seconds([*words, "usual.csv"], code, scratch)
        if images and code == ROOT:
            found["fast_seconds"] = _seconds([*words, "fast.csv", "--fast"], code, scratch)
            usual, fast = (_labels(Path(scratch, name)) for name in ("usual.csv", "fast.csv"))
            found["labels_that_fast_changes"] = sum(usual[path] != fast[path] for path in usual)
    return found


def spread(ratios: Sequence[float]) -> dict[str, float]:
    found = {"median": statistics.median(ratios), "least": min(ratios), "most": max(ratios)}
    return {name: round(ratio, 2) for name, ratio in found.items()}


def _labels(table: Path) -> dict[str, str]:
    with table.open(encoding="utf-8-sig", newline="") as lines:
        return {row["path"]: row["label"] for row in csv.DictReader(lines)}


def _seconds(words: list[str], code: Path, scratch: str) -> float:
    environment = os.environ | {"PYTHONPATH": str(code), "SCOPE_FLWR_CACHE": f"{scratch}/cache"}
    started = time.monotonic()
    command = [sys.executable, "-m", "scope_flwr", *words]
    subprocess.run(command, cwd=scratch, env=environment, check=True, stdout=subprocess.DEVNULL)
    return round(time.monotonic() - started, 1)
