"""Time a whole `scope-flwr run`, as a user would."""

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


def timed_run(settings: Mapping[str, Any]) -> dict[str, float]:
    """A run's seconds and balanced accuracy. Its cache starts empty, so it decodes the images."""
    words = ["run", *(f"{key}={value}" for key, value in settings.items()), "output_dir=out"]
    with tempfile.TemporaryDirectory() as scratch:
        variables = os.environ | {"PYTHONPATH": str(ROOT), "SCOPE_FLWR_CACHE": f"{scratch}/cache"}
        command, started = [sys.executable, "-m", "scope_flwr", *words], time.monotonic()
        subprocess.run(command, cwd=scratch, env=variables, check=True, stdout=subprocess.DEVNULL)
        seconds = round(time.monotonic() - started, 1)
        result = json.loads(Path(scratch, "out/result.json").read_text())
    return {"seconds": seconds, "accuracy": result["test_balanced_accuracy"]}


def spread(ratios: Sequence[float]) -> dict[str, float]:
    """The median, the least and the most of some ratios."""
    figures = {"median": statistics.median(ratios), "least": min(ratios), "most": max(ratios)}
    return {name: round(ratio, 2) for name, ratio in figures.items()}
