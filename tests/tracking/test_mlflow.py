"""Against a real store in an SQLite file."""

import os
import shutil
import subprocess
import sys
from importlib.util import find_spec

import pytest

import scope_flwr
from scope_flwr.errors import ScopeError
from scope_flwr.store.folder import RunFolder
from scope_flwr.tracking import MlflowLogger
from tests.helpers import ROOT

pytestmark = pytest.mark.skipif(not find_spec("mlflow"), reason="needs the mlflow extra")

# It records, and refuses, any attempt to reach the network.
WITHOUT_NETWORK = """
import sys

def refuse(event, arguments):
    if event in ("socket.connect", "socket.getaddrinfo", "socket.gethostbyname"):
        print("network", arguments, flush=True)
        raise OSError

sys.addaudithook(refuse)
from scope_flwr.cli.main import app
app(sys.argv[1:], standalone_mode=False)
from mlflow.telemetry import get_telemetry_client
assert get_telemetry_client() is None
"""


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    return tmp_path_factory.mktemp("mlflow") / "mlflow.db"


@pytest.fixture
def logger(store, request, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return MlflowLogger(store, experiment=request.node.name)


@pytest.fixture
def client(store, logger):
    from mlflow import MlflowClient

    return MlflowClient(f"sqlite:///{store}")


@pytest.fixture
def logged(client, request):
    """The MLflow runs of this test's experiment."""
    experiment = client.get_experiment_by_name(request.node.name).experiment_id
    return lambda: client.search_runs([experiment])


def curve(client, run, name):
    return sorted((m.step, m.value) for m in client.get_metric_history(run.info.run_id, name))


def losses(folder):
    return [(e["round"], e["loss"]) for e in RunFolder(folder).events() if e["event"] == "train"]


@pytest.mark.usefixtures("in_process")
def test_a_resumed_run_goes_on_in_its_mlflow_run(quick, logger, client, logged, tmp_path):
    done = scope_flwr.run(**quick, callbacks=[logger], quiet=True)
    (run,) = logged()
    assert (run.info.status, run.info.run_name, run.data.params["comm"]) == ("FINISHED", "out", "1")
    assert run.data.metrics["result/test_accuracy"] == done.result["test_accuracy"]
    assert "train/red/loss" in run.data.metrics

    scope_flwr.resume(done, comm=2, quiet=True)  # The store misses this round at first.
    moved = shutil.move(done.folder, tmp_path / "moved")
    for _ in range(2):
        scope_flwr.resume(moved, comm=3, callbacks=[logger], quiet=True)
    (run,) = logged()
    assert curve(client, run, "train/loss") == losses(moved) and len(losses(moved)) == 3
    assert (run.info.status, run.data.tags["resumed.comm"]) == ("FINISHED", "3")
    assert [path.name for path in tmp_path.iterdir()] == ["moved"]


@pytest.mark.usefixtures("in_process")
def test_a_study_is_a_parent_and_repeating_it_adds_only_new_runs(quick, logger, client, logged):
    given = quick | {"comm": 0, "callbacks": [logger], "quiet": True}
    scope_flwr.study(**given, head_penalty=[0.1, 7])
    table = scope_flwr.study(**given, head_penalty=[0.1, 7, 0.2])
    runs = {run.data.tags.get("scope_flwr.row"): run for run in logged()}
    assert len(logged()) == 4
    parent = runs.pop(None)
    assert {run.data.tags["mlflow.parentRunId"] for run in runs.values()} == {parent.info.run_id}
    assert parent.data.metrics["mean_accuracy/head_penalty_0.2"] == table[2]["mean_accuracy"]
    failed = runs["head_penalty=7"]
    assert (failed.info.status, failed.data.tags["scope_flwr.error"]) == ("FAILED", "no luck")
    for name in ("validation/accuracy", "result/test_accuracy"):
        assert len(curve(client, runs["head_penalty=0.1"], name)) == 1


@pytest.mark.usefixtures("in_process")
def test_what_the_store_fails_to_take_is_sent_later(quick, logger, client, logged, monkeypatch):
    log_batch = type(client).log_batch

    def out_of_reach(*arguments, **options):
        raise ConnectionError

    def switch(event):
        is_down = event["event"] in ("start", "train")
        monkeypatch.setattr(type(client), "log_batch", out_of_reach if is_down else log_batch)

    done = scope_flwr.run(**quick, callbacks=[switch, logger], quiet=True)
    (run,) = logged()
    assert curve(client, run, "train/loss") == losses(done.folder)
    assert run.data.params["test_domain"] == "grey"


def test_the_command_logs_a_finished_run_and_reaches_no_network(finished, store, logged, request):
    folder = shutil.copytree(finished.path, "run")
    # Without the variables that tell MLflow that it is under test, which also silence it.
    variables = {key: os.environ[key] for key in ("PATH", "HOME") if key in os.environ}
    variables |= {"PYTHONPATH": str(ROOT), "MLFLOW_EXPERIMENT_NAME": request.node.name}
    words = [sys.executable, "-c", WITHOUT_NETWORK, "resume", folder, "--mlflow", store]
    done = subprocess.run(words, env=variables, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0 and "network" not in done.stdout.split(), done.stderr
    (run,) = logged()
    assert run.data.metrics["train/loss"] == losses(finished.path)[-1][1]


def test_a_store_that_cannot_be_used_is_refused_at_once(tmp_path, monkeypatch):
    (tmp_path / "text.db").write_text("This is no database. " * 20)
    for store, message in [
        ("", "must be a URI"),
        (tmp_path / "gone/mlflow.db", "folder that exists"),
        ("nonsense://store", "cannot be opened"),
        (tmp_path / "text.db", "not a database"),
    ]:
        with pytest.raises(ScopeError, match=message):
            MlflowLogger(store)
    monkeypatch.setitem(sys.modules, "mlflow", None)
    with pytest.raises(ScopeError, match=r"scope-flwr\[mlflow\]"):
        MlflowLogger(tmp_path / "mlflow.db")
