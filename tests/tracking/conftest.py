import functools

import pytest

from scope_flwr.api import runs, studies
from scope_flwr.errors import ScopeError
from scope_flwr.simulation.run import simulate
from scope_flwr.store.folder import RunFolder
from scope_flwr.store.metrics import EventWriter
from scope_flwr.store.resume import reopen


@pytest.fixture
def in_process(monkeypatch):
    """Do runs and studies without Flower, and poll after each event. head_penalty=7 fails."""
    record, polls = EventWriter.record, []

    def record_and_poll(writer, event):
        record(writer, event)
        polls[-1]()

    def simulate_one(settings, out, on_poll, resumed):
        polls.append(on_poll)
        if resumed:
            reopen(RunFolder.of(settings), settings)
        simulate(settings, begun=resumed)

    def run_jobs(folder, jobs, catalog, done, on_poll, started):
        for job in jobs:
            if job.settings.head_penalty != 7:
                simulate_one(job.settings, None, functools.partial(on_poll, job), resumed=False)
            elif not job.folder.path.exists():
                job.folder.begin(job.settings)
                job.folder.fail(ScopeError("no luck"))
            done(job)

    monkeypatch.setattr(EventWriter, "record", record_and_poll)
    monkeypatch.setattr(runs, "_simulate", simulate_one)
    monkeypatch.setattr(studies, "run_jobs", run_jobs)


@pytest.fixture
def quick(tiny, tmp_path):
    """One round at two sites."""
    return tiny | {"comm": 1, "source_domains": "red+blue", "output_dir": tmp_path / "out"}
