"""The phrases that we read are still in Flower's and Ray's source, and we read them right."""

import inspect
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace

import flwr
import pytest
import ray.exceptions

from scope_flwr.config import resolve
from scope_flwr.errors import ScopeError
from scope_flwr.flower import wording
from scope_flwr.simulation import simulations
from scope_flwr.simulation.resources import Shares

SOURCE = Path(inspect.getfile(flwr)).parent


@pytest.mark.parametrize(
    ("folder", "phrase"),
    [
        ("cli", "Successfully started run {"),
        ("clientapp", "Message: "),
        ("common", '"finished"'),
    ],
)
def test_flower_still_says_it(folder, phrase):
    assert any(phrase in path.read_text() for path in (SOURCE / folder).rglob("*.py"))


def test_what_we_read():
    assert wording.started_run("🎊 Successfully started run 1234\n") == "1234"
    assert wording.started_run("Loading project") is None
    assert wording.is_finished("finished:failed") and not wording.is_finished("running")
    wrapped = "<class 'ClientAppException'>:<'Exception ValueError occurred. Message: no luck'>"
    assert wording.client_error(wrapped) == "no luck"
    for name in ("ActorDiedError", "ActorUnavailableError", "OutOfMemoryError"):
        assert wording.worker_died(str(getattr(ray.exceptions, name)))
    assert not wording.worker_died(wrapped)


def test_a_slow_start_of_ray_is_tried_again_but_not_for_ever(tiny, tmp_path, monkeypatch):
    phrase = "The current node timed out during startup"
    assert phrase in (Path(inspect.getfile(ray)).parent / "_private/node.py").read_text()
    tries = []

    def run(runs, log, finished):
        tries.append(log.write_text(phrase * (len(tries) + 1)))
        raise ScopeError("Flower ended early")

    runner = SimpleNamespace(run=run, close=lambda: None, start_workers=lambda shares: None)
    monkeypatch.setattr(simulations, "Runner", lambda runs: nullcontext(runner))
    settings = resolve(tiny | {"output_dir": tmp_path / "out"})
    with pytest.raises(ScopeError, match="ended early"):
        simulations.Simulations([settings], Shares(1, 1, 0), tmp_path / "log").run()
    assert len(tries) == 3
