"""The time to a stock Flower app's accuracy, on the same images. It needs the `bench` extra."""

import json
import shutil
import statistics
import tempfile
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import tomli_w
from PIL import Image

from benchmarks.timing import spread, timed_run
from scope_flwr.config import Settings, resolve
from scope_flwr.errors import ScopeError
from scope_flwr.federation.plan import catalog_of, make_plan
from scope_flwr.flower.environment import private_environment
from scope_flwr.flower.processes import Supervised, free_port, new_scratch
from scope_flwr.simulation.resources import usable_cpus

# Each is a whole run, so none is cut short by a look at the held-out domain.
OURS: dict[str, dict[str, Any]] = {
    "frozen": {"method": "frozen"},
    "one_round": {"comm": 1},
    "two_rounds": {"comm": 2},
}


def measure(given: Mapping[str, Any]) -> dict[str, Any]:
    """`rates=a+b+c` are tried, and the sources' validation images choose among them.

    Ours get longer until one reaches the stock app's mean accuracy.
    """
    given = dict(given)
    rates = list(map(float, given.pop("rates", "0.0003+0.001+0.003").split("+")))
    rounds, repeats = int(given.pop("rounds", 6)), int(given.pop("repeats", 2))
    settings = resolve(given)
    with tempfile.TemporaryDirectory() as data:
        sites = _write_split(settings, Path(data))
        config = {"data": data, "model": settings.model, "image_size": settings.image_size}
        config |= {"rounds": rounds, "seed": 0, "curve": False}
        tried = {rate: _stock_run(config | {"lr": rate}, sites) for rate in rates}
        best = max(rates, key=lambda rate: tried[rate]["val"])
        again = ({"lr": best, "seed": n, "curve": n == 1} for n in range(1, repeats))
        stock = [tried[best], *(_stock_run(config | changes, sites) for changes in again)]
    found: dict[str, Any] = {"tried": tried, "rate": best, "stock": stock, "ours": {}}
    for name, changes in OURS.items():
        runs = [timed_run(given | changes | {"seed": seed}) for seed in range(repeats)]
        ratios = [
            theirs["seconds"] / own["seconds"] for theirs, own in zip(stock, runs, strict=True)
        ]
        accuracy = statistics.fmean(run["accuracy"] for run in runs)
        reached = accuracy >= statistics.fmean(one["test"] for one in stock)
        found["ours"][name] = {
            "runs": runs,
            "reaches_its_accuracy": reached,
            "times_sooner": spread(ratios),
        }
        if reached and name != "frozen":
            break
    return found


def _write_split(settings: Settings, folder: Path) -> int:
    with make_plan(settings, catalog_of(settings)) as plan:
        split, samples = plan.split, plan.dataset.catalog.samples
        parts = [("test", split.test), *(("val", client.val) for client in split.clients)]
        parts += [(f"train/{client.name}", client.train) for client in split.clients]
        for part, indices in parts:
            # ImageFolder numbers the classes by their folders, so every part needs them all.
            for label in range(len(split.classes)):
                (folder / part / str(label)).mkdir(parents=True, exist_ok=True)
            for index in indices:
                source, label = Path(samples[index].path), samples[index].label
                place = folder / part / str(label) / str(index)
                if samples[index].row < 0:
                    place.with_suffix(source.suffix).symlink_to(source)
                else:  # It lies in a shard, which torchvision cannot read.
                    pixels = plan.images(np.array([index])).read()[0]
                    Image.fromarray(pixels).save(place.with_suffix(".png"))
    return len(split.clients)


def _stock_run(config: dict[str, Any], sites: int) -> dict[str, Any]:
    scratch = new_scratch()
    output = Path(config["data"], "result.json")
    output.unlink(missing_ok=True)
    (scratch / "app").mkdir()
    shutil.copy(Path(__file__).parent / "stock_app/app.py", scratch / "app/stock.py")
    app = {
        "publisher": "stock",
        "components": {"serverapp": "stock:server", "clientapp": "stock:client"},
    }
    project = {"project": {"name": "stock", "version": "1.0.0"}}
    tool = {"tool": {"flwr": {"app": app | {"config": config | {"output": str(output)}}}}}
    (scratch / "app/pyproject.toml").write_text(tomli_w.dumps(project | tool))
    ports = {
        f"FLWR_LOCAL_{name}_API_PORT": str(free_port()) for name in ("SUPERLINK_HTTP", "CONTROL")
    }
    environment = private_environment(scratch) | ports | {"HF_HUB_OFFLINE": "1"}
    nodes = f"num-supernodes={sites} client-resources-num-cpus={usable_cpus()}"
    started = time.time()
    command = ["flwr", "run", "app", "--stream", "--federation-config", nodes]
    (process := Supervised(command, scratch, environment)).wait()
    process.close()
    if not output.exists():
        raise ScopeError("The stock app gave no result. Its output is above.")
    found = json.loads(output.read_text())
    return {
        "val": found["val"],
        "test": found["test"],
        "seconds": round(found["ended"] - started, 1),
        "curve": [(round(at - started, 1), score) for at, score in found.get("curve", [])],
    }
