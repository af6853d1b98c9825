"""Whole runs through Flower and Ray: their overhead, their memory and how they scale."""

import contextlib
import itertools
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import psutil
from PIL import Image

from scope_flwr.config import resolve
from scope_flwr.simulation.run import simulate
from scope_flwr.store.folder import RunFolder


def overhead(given: Mapping[str, Any]) -> dict[str, Any]:
    """A round through Flower, against the same clients taking turns in this process."""
    flower = _launch(given, watch_memory=False)
    with tempfile.TemporaryDirectory() as scratch:
        folder = simulate(resolve({**given, "output_dir": scratch}))
        plain, events = _round_seconds(folder), _training_events(folder)
    seconds = [site["seconds"] for event in events for site in event["sites"].values()]
    training, total = (sum(of_site[key] for of_site in seconds) for key in ("training", "total"))
    return flower | {
        "settings": dict(given),
        "plain_round_seconds": plain,
        "flower_over_plain": round(flower["round_seconds"] / plain, 3),
        "share_of_a_round_not_training": round(1 - training / total, 3),
    }


def scaling(given: Mapping[str, Any]) -> dict[str, Any]:
    """Small images keep this short, and make the costs around training stand out."""
    cases = {  # images a domain, clients a domain, rounds
        "100_clients": (100, 25, 2),
        "1000_clients": (1000, 250, 2),
    }
    given = dict(given)
    if only := given.pop("case", None):
        cases = {only: cases[only]}
    results = {}
    for name, (images, clients, rounds) in cases.items():
        with tempfile.TemporaryDirectory() as scratch:
            _write_noise(Path(scratch, "data"), images)
            place = {"dataset": f"{scratch}/data", "cache_dir": scratch, "image_size": 28}
            sizes = {"clients_per_domain": clients, "comm": rounds}
            results[name] = _launch(place | sizes | dict(given), watch_memory=True)
    return results


def sharing(given: Mapping[str, Any]) -> dict[str, Any]:
    """The demo's three clients taking turns on the device, or sharing it."""
    return {
        f"parallel_clients={count}": _launch(
            {"comm": 4, **given, "parallel_clients": count}, watch_memory=False
        )
        for count in (1, 2, 3)
    }


def _launch(settings: Mapping[str, Any], watch_memory: bool) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as scratch:
        folder, started = RunFolder(Path(scratch)), time.monotonic()
        words = [f"{key}={value}" for key, value in {**settings, "output_dir": scratch}.items()]
        memory = {"server": 0, "all": 0}
        with psutil.Popen([sys.executable, "-m", "scope_flwr", "run", *words]) as launcher:
            while watch_memory and launcher.poll() is None:
                memory = {key: max(now, memory[key]) for key, now in _megabytes(launcher).items()}
                time.sleep(1)
            if launcher.wait():
                raise subprocess.CalledProcessError(launcher.returncode, words)
        result = folder.result() or {}
        measured = {
            "clients": len(result["clients"]),
            "training_images": sum(client["train"] for client in result["clients"].values()),
            "round_seconds": _round_seconds(folder),
            "total_seconds": round(time.monotonic() - started, 1),
            "test_accuracy": result["test_accuracy"],
        }
    return measured | ({"peak_megabytes": memory} if watch_memory else {})


def _training_events(folder: RunFolder) -> list[dict[str, Any]]:
    return [event for event in folder.events() if event["event"] == "train"]


def _round_seconds(folder: RunFolder) -> float:
    """The mean from round 2 on: round 1 pays for warming up."""
    ends = [event["elapsed"] for event in _training_events(folder)]
    return round(statistics.fmean(b - a for a, b in itertools.pairwise(ends)), 3)


def _megabytes(launcher: psutil.Process) -> dict[str, int]:
    """The server's peak so far, and all the run's processes with shared pages counted once."""
    server = total = 0
    with contextlib.suppress(psutil.NoSuchProcess):
        for process in [launcher, *launcher.children(recursive=True)]:
            with contextlib.suppress(psutil.Error, OSError, IndexError):
                total += process.memory_full_info().pss
                if process.cmdline()[2:] == ["scope_flwr.simulation.run_queue"]:
                    status = Path(f"/proc/{process.pid}/status").read_text()
                    peak = 1024 * int(status.partition("VmHWM:")[2].split()[0])
                    server = max(server, peak)  # A small fork of it has the same command.
    return {"server": server // 10**6, "all": total // 10**6}


def _write_noise(folder: Path, images: int) -> None:
    rng = np.random.default_rng(0)
    for domain, number in itertools.product("abcd", range(images)):
        path = folder / domain / f"class{number % 2}" / f"{number}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(rng.integers(0, 256, (28, 28, 3), dtype=np.uint8)).save(path)
