"""The server of a launcher's runs, which share one Ray and its workers' backbones.

It runs in the launcher's scratch folder, and ends when the launcher stops it.
"""

import functools
import json
import logging
import os
import sys
import time
import traceback
from logging.handlers import BufferingHandler
from pathlib import Path
from typing import Any

import ray

from scope_flwr.config import Settings, stored_settings
from scope_flwr.files import write_json
from scope_flwr.flower.environment import cluster_address
from scope_flwr.imports import load_torch
from scope_flwr.simulation import local_ray
from scope_flwr.simulation.backbone_facts import write_facts
from scope_flwr.simulation.resources import Shares
from scope_flwr.simulation.runner import ASKED, CHECKED, FACTS, OUTPUT, POLL_SECONDS, RUNS, START

_NEEDED = ("simulation.run", "simulation.whole_runs", "simulation.ray_workers", "clients.scope")


def main() -> None:
    """Start Ray or join the user's, and then do the runs that the launcher lists."""
    if Path(ASKED).exists():
        _import_all()
        write_facts([stored_settings(values, None) for values in _awaited(ASKED)], Path(FACTS))
    if cluster_address():
        # Its workers import our code, and any of the user's, from where this process does.
        ray.init(runtime_env={"env_vars": {"PYTHONPATH": os.pathsep.join(sys.path)}})
    else:
        local_ray.start(_shares, Path(OUTPUT), _import_all)
    if (shares := _shares()).whole_runs:
        from scope_flwr.simulation.whole_runs import run_side_by_side

        run_side_by_side(_listed_runs(), shares)
    else:
        _run_in_turn(stored_settings(_awaited(START)["settings"], None), shares)


@functools.cache
def _awaited(name: str) -> Any:
    """Return what the launcher writes into this file, once it has. Its content never changes."""
    while not Path(name).exists():
        time.sleep(POLL_SECONDS)
    return json.loads(Path(name).read_bytes())


def _shares() -> Shares:
    return Shares(**_awaited(START)["shares"])


def _import_all() -> None:
    load_torch(*(f"scope_flwr.{name}" for name in _NEEDED))


def _listed_runs() -> list[Settings]:
    return [stored_settings(values, None) for values in _awaited(RUNS)]


def _run_in_turn(first: Settings, shares: Shares) -> None:
    """Check the first run's backbone, and then serve each run while the workers are its sites."""
    from scope_flwr.simulation.ray_workers import RayWorkers

    workers = RayWorkers(shares, first)
    load_torch()  # A cluster's workers load it at the same time.
    from scope_flwr.federation.plan import catalog_of
    from scope_flwr.simulation.run import simulate
    from scope_flwr.store.folder import RunFolder, RunIsBusy

    write_json(Path(CHECKED), _checked(first))
    catalog = None
    for settings in _listed_runs():
        folder = RunFolder.of(settings)
        try:
            catalog = catalog or catalog_of(settings)
            simulate(settings, workers, catalog, begun=folder.settings.exists())
        except Exception as error:
            if folder.error() is None and not isinstance(error, RunIsBusy):
                folder.fail(error)
            raise  # a worker may be dead or still busy, so the rest gets a new federation


def _checked(settings: Settings) -> dict[str, Any]:
    """Return the backbone's "fingerprint", and the "warnings" that the checks gave.

    There is none if a check fails. The launcher then does them itself, and says why.
    """
    from scope_flwr.federation.methods import check_method
    from scope_flwr.federation.plan import check_backbone
    from scope_flwr.training.runtime import backbone_of

    logging.getLogger("scope_flwr").addHandler(heard := BufferingHandler(sys.maxsize))
    try:
        check_method(settings)
        fingerprint = check_backbone(settings, backbone_of(settings.on_server()))
    except Exception:
        return {"fingerprint": None, "warnings": []}
    finally:
        logging.getLogger("scope_flwr").removeHandler(heard)
    return {"fingerprint": fingerprint, "warnings": [one.getMessage() for one in heard.buffer]}


if __name__ == "__main__":
    try:
        main()
    except Exception:
        traceback.print_exc()
        os._exit(1)  # An orderly exit would wait for the forked processes, which the keeper ends.
    os._exit(0)
