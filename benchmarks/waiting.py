"""How long a user waits: for a tiny run to start, and for a study to end."""

import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping
from typing import Any

from benchmarks.timing import spread

TINY_RUN = {"method": "frozen", "image_size": 28, "max_per_class": 3}


def start(given: Mapping[str, Any]) -> dict[str, Any]:
    """A tiny run against importing timm, in five pairs. A first pair fills the caches."""
    pairs = [
        (_command("run", TINY_RUN | dict(given)), _seconds("-c", "import timm")) for _ in range(6)
    ][1:]
    return {"pairs": pairs, "run_over_import": spread([run / bare for run, bare in pairs])}


def study(given: Mapping[str, Any]) -> dict[str, Any]:
    """A study as the product arranges it, against its runs in turn with `workers=a+b` workers."""
    given = dict(given)
    counts, repeats = given.pop("workers", "1+2").split("+"), int(given.pop("repeats", 2))
    _command("benchmark", given | {"method": "frozen", "comm": 0})  # It fills the caches.
    ways: dict[str, dict[str, Any]] = {"default": {}}
    ways |= {f"parallel_clients={n}": {"parallel_clients": n} for n in counts}
    rounds = [
        {name: _command("benchmark", given | way) for name, way in ways.items()}
        for _ in range(repeats)
    ]
    over = {name: spread([one[name] / one["default"] for one in rounds]) for name in list(ways)[1:]}
    return {"seconds": rounds, "over_default": over}


def _command(name: str, settings: Mapping[str, Any]) -> float:
    with tempfile.TemporaryDirectory() as scratch:
        words = (f"{key}={value}" for key, value in {**settings, "output_dir": scratch}.items())
        return _seconds("-m", "scope_flwr", name, *words)


def _seconds(*arguments: str) -> float:
    started = time.monotonic()
    subprocess.run([sys.executable, *arguments], check=True, capture_output=True)
    return round(time.monotonic() - started, 2)
