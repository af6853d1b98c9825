"""Real simulations that are killed, and go on."""

import json
import os
import random
import signal
import subprocess
import time
from contextlib import suppress

import psutil
import pytest

from scope_flwr.store.folder import RunFolder
from tests.helpers import COMMAND, arguments, command, resume, running, same, tensors, wait_for
from tests.processes import family_once_training, start

pytestmark = [pytest.mark.slow, pytest.mark.flower]
ROUNDS = 14


@pytest.fixture(scope="module")
def unbroken(run):
    return tensors(run(comm=ROUNDS))


@pytest.fixture
def settings(tiny):
    return tiny | {"comm": ROUNDS, "parallel_clients": 1}


def trained(folder):
    return sum(event["event"] == "train" for event in RunFolder(folder).events())


def kill_everything(launcher, once):
    """The processes are frozen first, so that none of them can tidy up."""
    family = [psutil.Process(launcher.pid), *psutil.Process(launcher.pid).children(recursive=True)]
    wait = time.monotonic() + 60
    while not once():
        assert time.monotonic() < wait and launcher.poll() is None
    for act in (psutil.Process.suspend, psutil.Process.kill):
        for process in sorted(family, key=lambda p: -p.pid):
            with suppress(psutil.NoSuchProcess):
                act(process)
    launcher.communicate()


def test_kill_9_at_odd_moments_and_inside_a_write(settings, unbroken, tmp_path):
    launcher, delay = start(settings, tmp_path), random.Random(0)

    def at_random():
        time.sleep(delay.uniform(0, 0.3))
        return True

    def writing():
        return any(name.endswith(".partial") for name in os.listdir(tmp_path / "checkpoint"))  # noqa: PTH208

    for moment in (writing, at_random):
        done = trained(tmp_path)
        wait_for(lambda done=done: trained(tmp_path) > done + 1)
        kill_everything(launcher, moment)
        assert RunFolder(tmp_path).result() is None
        launcher = subprocess.Popen([*COMMAND, "resume", tmp_path], stdout=subprocess.PIPE)
    assert b"going on after round" in launcher.communicate(timeout=600)[0]
    assert launcher.returncode == 0 and same(tensors(RunFolder(tmp_path)), unbroken)
    assert trained(tmp_path) == ROUNDS and not list(tmp_path.rglob("*.partial"))


def test_a_worker_that_dies_costs_one_round_at_most(settings, unbroken, tmp_path):
    launcher = start(settings, tmp_path)
    for process in running(family_once_training(launcher, tmp_path)):
        if "ClientWorker" in " ".join(process.cmdline()):
            process.kill()
    output = launcher.communicate(timeout=600)[0]
    assert launcher.returncode == 0 and "A Ray worker died. Going on" in output, output
    assert same(tensors(RunFolder(tmp_path)), unbroken)


def test_an_interrupted_studys_run_goes_on(settings, unbroken, tmp_path):
    words = ["benchmark", *arguments(settings), f"output_dir={tmp_path}"]
    launcher = subprocess.Popen([*COMMAND, *words])
    wait_for(lambda: any(trained(folder) > 1 for folder in tmp_path.glob("runs/*")))
    family = psutil.Process(launcher.pid).children(recursive=True)
    launcher.send_signal(signal.SIGTERM)
    assert launcher.wait(60) == 128 + signal.SIGTERM and not running(family)
    assert command(*words).returncode == 0
    (folder,) = map(RunFolder, tmp_path.glob("runs/*"))
    assert any(event["event"] == "resumed" and event["round"] for event in folder.events())
    assert same(tensors(folder), unbroken)


MISHAPS = """
import os, time
from pathlib import Path
from scope_flwr.clients import ScopeClient

class Client(ScopeClient):
    def work(self, step, request, reply):
        seed, died = self.settings.seed, Path(__file__).with_name("died")
        if step.round == 2 and (seed == 1 or (seed == 0 and not died.exists())):
            died.touch()
            os._exit(9)
        if seed == 2:
            time.sleep(600)
        super().work(step, request, reply)
"""


def test_runs_side_by_side_outlast_a_death_and_are_not_held_up_by_others(tiny, run, tmp_path):
    """Seed 0's worker dies once and seed 1's always. Seed 2 has a site that hangs."""
    (tmp_path / "mishaps.py").write_text(MISHAPS)
    (tmp_path / "mishaps.yaml").write_text("extends: scope\nclient: mishaps:Client")
    given = tiny | {"method": "mishaps.yaml", "seeds": "0,1,2,3", "round_timeout": 20}
    done = command("benchmark", *arguments(given), "output_dir=out", cwd=tmp_path)
    assert done.returncode == 1 and "2 of 4 runs failed" in done.stderr, done.stderr
    (row,) = json.loads((tmp_path / "out/summary.json").read_text())["rows"]
    once, always, slow, plain = (RunFolder(tmp_path / "out" / one["folder"]) for one in row["runs"])
    assert same(tensors(once), tensors(run())) and same(tensors(plain), tensors(run(seed=3)))
    assert "worker died" in always.error() and "round_timeout=20" in slow.error()


def test_a_disk_that_really_fills_up(settings, unbroken, tmp_path):
    unshare = ["unshare", "--map-root-user", "--mount", "sh", "-c"]
    small, copy = tmp_path / "small", tmp_path / "copy"
    small.mkdir()
    mount = f"mount -t tmpfs -o size=2m none {small}"
    if subprocess.run(["sh", "-c", '"$@"', "-", *unshare, mount]).returncode:
        pytest.skip("needs to mount a small file system")
    words = " ".join([*COMMAND, "run", *arguments(settings), f"output_dir={small}/out"])
    script = f"{mount}; {words}; status=$?; cp -r {small}/out {copy}; exit $status"
    done = subprocess.run([*unshare, script], capture_output=True, text=True, timeout=600)
    assert done.returncode == 1 and "No space left" in done.stderr and trained(copy), done.stderr
    assert same(tensors(resume(RunFolder(copy))), unbroken)
