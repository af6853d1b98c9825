"""Do a study's unfinished runs on Flower, going on past those that fail."""

import sys
import time
import uuid
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

from filelock import FileLock, Timeout

from scope_flwr.config.extensions import code_named_by
from scope_flwr.data.catalog import Catalog
from scope_flwr.errors import ScopeError
from scope_flwr.experiments.jobs import Job
from scope_flwr.experiments.study import Study
from scope_flwr.federation.plan import count_clients
from scope_flwr.simulation.resources import find_machines, require_ray, share_study
from scope_flwr.simulation.runner import Runner
from scope_flwr.simulation.simulations import Simulations
from scope_flwr.store.resume import reopen

Done = Callable[[Job], None]


def hold_shard(folder: Path, jobs: list[Job], held: ExitStack) -> None:
    """Record which runs this process will do, and refuse any that a live process has claimed."""
    claims = folder / ".claims"
    claims.mkdir(parents=True, exist_ok=True)
    names = {job.folder.path.name for job in jobs}
    with FileLock(claims / "all.lock"):
        for claim in claims.glob("*.txt"):
            try:
                with FileLock(claim.with_suffix(".lock"), timeout=0):
                    claim.unlink()  # its process is gone
                claim.with_suffix(".lock").unlink(missing_ok=True)
            except Timeout:
                if names & set(claim.read_text().split()):
                    raise ScopeError(
                        f"Another process is doing these runs in {folder}. "
                        "To share the work, give each its own --shard i/n."
                    ) from None
        our_claim = claims / uuid.uuid4().hex
        held.enter_context(FileLock(our_claim.with_suffix(".lock")))
        our_claim.with_suffix(".txt").write_text("\n".join(names))


def start_early(study: Study, held: ExitStack) -> Runner | None:
    """Start the process that will do the runs, if it can spare this one from importing torch."""
    rows = [row.settings for row in study.rows]
    has_own_code = any(row.backbone or code_named_by(row.as_dict()) for row in rows)
    if "torch" in sys.modules or has_own_code or study.choose_by or sys.platform != "linux":
        return None
    return held.enter_context(Runner(rows, finds_facts=True))


def run_jobs(
    folder: Path,
    jobs: list[Job],
    catalog: Catalog,
    done: Done,
    on_poll: Callable[[Job], None] = lambda job: None,
    started: Runner | None = None,
) -> None:
    """Begin `jobs` in their order. A run that was cut short goes on from its checkpoint.

    Args:
        folder: The study's folder, which gets Flower's log.
        jobs: The runs that are not finished.
        catalog: The data set that they share.
        done: Called with each job as it finishes or fails.
        on_poll: Called several times a second with each job that is under way.
        started: What `start_early` gave.
    """
    if not jobs:
        return
    require_ray()
    by_folder = {job.folder: job for job in jobs}
    for job in jobs:
        if job.folder.result():  # it is only to be scored again
            reopen(job.folder, job.settings)
        job.folder.clear_error()
    nodes = max(1, *(count_clients(job.settings, catalog) for job in jobs))
    (folder / "logs").mkdir(exist_ok=True)
    log = folder / "logs" / f"{time.strftime('%Y%m%d-%H%M%S')}-{uuid.uuid4().hex[:4]}.log"
    runs = [job.settings for job in jobs]
    shares = share_study(runs[0], nodes, len(runs), find_machines(runs[0].device))
    simulations = Simulations(runs, shares, log)
    simulations.on_end = lambda ended: done(by_folder[ended])
    simulations.on_poll = lambda under_way: on_poll(by_folder[under_way])
    simulations.run(started)
