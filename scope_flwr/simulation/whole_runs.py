"""Do a study's runs side by side, each from start to end in one Ray worker.

No worker then waits for another site or for the server, and no model is copied between processes.
"""

import contextlib
import os
import threading
import traceback
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import ray
from flwr.common import FitIns, FitRes

from scope_flwr.config import Settings, stored_settings
from scope_flwr.data.catalog import Catalog
from scope_flwr.errors import WORKER_DIED, ScopeError
from scope_flwr.federation.plan import catalog_of
from scope_flwr.flower.environment import cluster_address
from scope_flwr.imports import load_torch
from scope_flwr.simulation import node
from scope_flwr.simulation.local_ray import print_to_launcher
from scope_flwr.simulation.resources import Shares
from scope_flwr.store.folder import RunFolder, RunIsBusy

_ADVICE = (
    "On a Ray cluster, every node must see the data, output_dir and cache_dir at the same paths."
)
_catalogs: dict[str, Catalog] = {}  # A worker lists the data once for all its runs.


def run_side_by_side(runs: Sequence[Settings], shares: Shares) -> None:
    """Begin the runs in their order, and return once each has a result or a cause of failure."""
    # A process stays on the first GPU that it used, whichever Ray gives its next run.
    could_move = shares.devices > 1 or (shares.gpus and cluster_address())
    # A run whose worker dies goes on from its checkpoint in another, but only once.
    limits: dict[str, Any] = {"max_retries": 1, "max_calls": 1 if could_move else 0}
    task = ray.remote(num_cpus=shares.cpus, num_gpus=shares.gpus, **limits)(_do)
    waiting = list(runs)
    under_way: dict[Any, Settings] = {}
    while waiting or under_way:
        while waiting and len(under_way) < shares.workers:
            settings = waiting.pop(0)
            RunFolder.of(settings).path.parent.mkdir(parents=True, exist_ok=True)
            under_way[task.remote(settings.as_dict(), bool(cluster_address()))] = settings
        (ended,), _ = ray.wait(list(under_way))
        folder, cause = RunFolder.of(under_way.pop(ended)), _ADVICE
        try:
            ray.get(ended)
        except ray.exceptions.RayTaskError as error:
            if isinstance(error.cause, RunIsBusy):  # The folder is the other process's to write in.
                continue
            cause = str(error.cause)
        except ray.exceptions.RayError:
            cause = WORKER_DIED
        if folder.result() is None and folder.error() is None:
            folder.fail(ScopeError(cause))


def _do(values: dict[str, Any], on_cluster: bool) -> None:
    print_to_launcher()
    load_torch()
    from scope_flwr.simulation.run import simulate

    folder = RunFolder.of(settings := stored_settings(values, None))
    if not folder.path.parent.is_dir():
        raise ScopeError(f"A node cannot see {folder.path.parent}. {_ADVICE}")
    if folder.error() is not None or folder.result() is not None:  # Ray is trying it again.
        return
    if settings.dataset not in _catalogs:
        try:
            _catalogs[settings.dataset] = catalog_of(settings)
        except ScopeError as error:
            raise ScopeError(f"{error} {_ADVICE * on_cluster}".strip()) from None
    try:
        begun = folder.settings.exists()
        simulate(settings, _ThisWorker(folder), _catalogs[settings.dataset], begun=begun)
    except RunIsBusy:
        raise
    except Exception as error:
        traceback.print_exc()
        _give_up(folder, error)


def _give_up(folder: RunFolder, error: Exception) -> None:
    """Note the cause, and end the worker, whose GPU or backbone the run may have spoilt."""
    with contextlib.suppress(OSError):  # A full disk takes no note.
        if folder.error() is None:
            folder.fail(error)
    os._exit(1)


@dataclass(frozen=True)
class _ThisWorker:
    """Answers for a run's clients in turn. One that is too slow cannot be left behind."""

    folder: RunFolder
    at_once = 1

    def send(self, number: int, ins: FitIns, timeout: float) -> FitRes:
        late = ScopeError(f"A site gave no reply within round_timeout={timeout:g} s.")
        alarm = threading.Timer(timeout, _give_up, (self.folder, late))
        alarm.start()
        try:
            return node.answer(ins)
        finally:
            alarm.cancel()
