"""What secure aggregation costs in time and traffic, and what a deployed exchange costs."""

import itertools
import statistics
import tempfile
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from unittest import mock

from flwr.common import FitIns, FitRes

import scope_flwr
from scope_flwr.config import resolve
from scope_flwr.simulation import node
from scope_flwr.simulation.run import simulate
from scope_flwr.store.folder import RunFolder
from tests.deploy.helpers import Federation, deployed
from tests.helpers import arguments, command, write_domains

MODES: dict[str, dict[str, Any]] = {
    "clear": {"elma_at": "sites", "ttablend_target": "none"},
    "secure": {"secure_aggregation": True},
}


def secure(given: Mapping[str, Any]) -> dict[str, Any]:
    """One run in the clear and one with secure sums. `flower=false` leaves Flower and Ray out.

    Only without them are the bytes counted, both ways and with their headers.
    """
    given, measured = dict(given), {}
    on_flower = given.pop("flower", "true") == "true"
    for name, mode in [("warm-up", {"comm": 0}), *MODES.items()]:  # the first fills the caches
        with tempfile.TemporaryDirectory() as scratch:
            values = {**given, **mode, "output_dir": scratch}
            if name == "warm-up":
                simulate(resolve(values))
            elif on_flower:
                measured[name] = {"seconds": scope_flwr.run(quiet=True, **values).result["seconds"]}
            else:
                measured[name] = _counted(values)
    ratios = {
        key: round(measured["secure"][key] / clear, 2) for key, clear in measured["clear"].items()
    }
    return {"settings": given, **measured, "secure_over_clear": ratios}


def _counted(values: dict[str, Any]) -> dict[str, float]:
    sizes, answer = {"megabytes_down": 0.0, "megabytes_up": 0.0}, node.answer

    def counting(ins: FitIns) -> FitRes:
        result = answer(ins)
        for key, parameters, header in zip(
            sizes, (ins.parameters, result.parameters), (ins.config, result.metrics), strict=True
        ):
            texts = map(str, header.values())
            sizes[key] += (sum(map(len, parameters.tensors)) + sum(map(len, texts))) / 1e6
        return result

    with mock.patch.object(node, "answer", counting):
        started = time.monotonic()
        simulate(resolve(values))
    measured = {"seconds": time.monotonic() - started, "megabytes": sum(sizes.values()), **sizes}
    return {key: round(value, 1) for key, value in measured.items()}


def exchange(given: Mapping[str, Any]) -> dict[str, Any]:
    """Three real nodes on loopback: a round's seconds beyond its slowest site's work.

    The images are tiny and few, and the model has its real size.
    """
    with tempfile.TemporaryDirectory() as scratch:
        root, measured = Path(scratch), {}
        values = {"dataset": write_domains(root / "data"), "image_size": 28, "comm": 6, **given}
        with Federation(root, values, "abc") as federation:
            federation.start_all()
            for name, mode in MODES.items():
                words = arguments(deployed(values, **mode, output_dir=root / name))
                command("deploy", "run", federation.coordinator, *words).check_returncode()
                rounds = [e for e in RunFolder(root / name).events() if e["event"] == "train"]
                beyond = [
                    now["elapsed"] - before["elapsed"] - max(_work(now))
                    for before, now in itertools.pairwise(rounds)
                ]
                measured[name] = {
                    "mean": round(statistics.fmean(beyond), 2),
                    "most": round(max(beyond), 2),
                }
    return {"settings": dict(given), "seconds_beyond_work": measured}


def _work(event: dict[str, Any]) -> list[float]:
    return [site["seconds"]["total"] for site in event["sites"].values()]
