"""Real Flower processes and real Ray."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import tomli_w
import torch

from scope_flwr.flower.processes import free_port
from scope_flwr.store.folder import RunFolder
from tests.helpers import COMMAND, ROOT, arguments, command, running, same, tensors, wait_for
from tests.processes import family_once_training, kept, start

pytestmark = pytest.mark.flower
NOTING = """
import os
import numpy as np

def mean(round):
    with open("{notes}", "a") as notes:
        print(os.getppid(), file=notes)
    return {{
        name: np.average([model[name] for model in round.models], axis=0, weights=round.counts)
        for name in round.models[0]
    }}
"""


def settings_of(folder):
    return (folder / "settings.yaml").read_text()


@pytest.fixture(scope="module")
def plain_loop(run):
    """The tensors that `scope-flwr run` and `flwr run .` must both give, byte for byte."""
    return tensors(run(comm=3))


def test_the_demo_with_pretrained_weights_then_predict(tmp_path):
    done = command("run", "comm=2", "max_per_class=10", "output_dir=out", cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert "round 2: validation accuracy" in done.stdout
    result = RunFolder(tmp_path / "out").result()
    assert result["test_accuracy"] > 0.4 and f"{result['test_accuracy']:.1%}" in done.stdout
    assert len(result["clients"]) == 3

    printed = next(Path(os.environ["SCOPE_FLWR_CACHE"]).rglob("demo/printed"))
    done = command("predict", "out", printed, "--adapt", "--output", "labels.csv", cwd=tmp_path)
    assert float(re.search(r"Accuracy: (\S+)", done.stdout)[1]) == pytest.approx(
        result["test_accuracy"], abs=0.05
    )


def test_two_at_once_and_three_clients_on_one_actor_match_a_plain_loop(tiny, plain_loop, tmp_path):
    """The plain loop's private trunks are checked in test_simulation.py."""
    settings = tiny | {"comm": 3, "parallel_clients": 1}
    launchers = [
        start(settings, tmp_path / "good"),
        start(settings | {"lr": 1e30}, tmp_path / "bad"),
    ]
    family = family_once_training(launchers[0], tmp_path / "good")
    commands = {process: " ".join(process.cmdline()) for process in running(family)}
    (actor,) = (process for process, words in commands.items() if "ClientWorker" in words)
    if sys.platform == "linux":  # It is forked from the server, and Ray has none of its helpers.
        assert "run_queue" in commands[actor.parent()]
        assert not [
            words for words in commands.values() if re.search(r"(agent|monitor)\S*py", words)
        ]
    good, bad = (launcher.communicate(timeout=600)[0] for launcher in launchers)
    assert [launcher.returncode for launcher in launchers] == [0, 1], good + bad
    assert "Lower lr" in bad and "Traceback" not in bad
    assert not running(family)

    assert same(tensors(RunFolder(tmp_path / "good")), plain_loop)


@pytest.mark.parametrize(
    "number",
    [signal.SIGINT, pytest.param(signal.SIGKILL, marks=pytest.mark.slow)],
)
def test_a_signal_leaves_no_process_or_scratch_folder(tiny, tmp_path, number):
    # A shell's background jobs ignore SIGINT, and would pass that on.
    reset = lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)  # noqa: E731
    launcher = start(tiny | {"comm": 10000}, tmp_path, preexec_fn=reset)
    family = family_once_training(launcher, tmp_path)
    scratch = Path(family[0].cwd())
    os.killpg(launcher.pid, number)
    output = launcher.communicate(timeout=60)[0]
    assert launcher.returncode != 0 and "Traceback" not in output
    assert number == signal.SIGKILL or "scope-flwr resume" in output
    if number == signal.SIGKILL:  # nobody is left to wait for the tidying up
        wait_for(lambda: not running(family), 30)
    assert len(family) > 5 and not running(family) and not scratch.exists()


@pytest.mark.slow
def test_plain_flwr_run_gives_the_tensors_of_our_command(tiny, plain_loop, tmp_path):
    """Flower's default of two nodes serves the three clients."""
    given = tiny | {"comm": 3, "output_dir": str(tmp_path / "out")}
    (tmp_path / "config.toml").write_text(tomli_w.dumps(given))
    ports = {
        f"FLWR_LOCAL_{name}_API_PORT": str(free_port()) for name in ("SUPERLINK_HTTP", "CONTROL")
    }
    with kept(f'flwr run "{ROOT}" --stream -c {tmp_path}/config.toml', **ports) as output:
        assert "held-out accuracy" in output, output
    assert same(tensors(RunFolder(tmp_path / "out")), plain_loop)


@pytest.mark.slow
def test_an_existing_ray_cluster_of_two_nodes(tiny, run, tmp_path):
    address = f"127.0.0.1:{(port := free_port())}"
    cluster = f"""
import time
from ray.cluster_utils import Cluster
cluster = Cluster()
cluster.add_node(num_cpus=1, gcs_server_port={port}, include_dashboard=False)
cluster.add_node(num_cpus=1)
cluster.wait_for_nodes()
open("up", "w").close()
time.sleep(900)
"""
    (tmp_path / "cluster.py").write_text(cluster)
    script = f"python {tmp_path}/cluster.py & until [ -e up ]; do sleep 1; done"
    token = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": "the-clusters-own"}
    with kept(script, **token, https_proxy="http://127.0.0.1:9", http_proxy="http://127.0.0.1:9"):
        launcher = start(
            tiny | {"comm": 4}, tmp_path / "out", env=os.environ | token | {"RAY_ADDRESS": address}
        )
        family = family_once_training(launcher, tmp_path / "out")
        assert not any("raylet" in process.name() for process in running(family))
        actors = [
            process
            for process in running(psutil.Process().children(recursive=True))
            if "ClientWorker" in " ".join(process.cmdline())
        ]
        assert len({actor.ppid() for actor in actors}) == 2  # one under each node's raylet
        output = launcher.communicate(timeout=600)[0]
        assert launcher.returncode == 0, output
        (tmp_path / "noting.py").write_text(NOTING.format(notes=tmp_path / "raylets"))
        words = arguments(tiny | {"comm": 4, "seeds": "0,1", "aggregator": "noting.py:mean"})
        studied = command(
            *("benchmark", *words, "output_dir=study"),
            cwd=tmp_path,
            env=os.environ | token | {"RAY_ADDRESS": address},
        )
    found, expected = tensors(RunFolder(tmp_path / "out")), tensors(run(comm=4))
    torch.testing.assert_close(found, expected, atol=1e-3, rtol=1e-3)
    # A study gives each node a run of its own.
    assert studied.returncode == 0, studied.stderr
    assert len(set((tmp_path / "raylets").read_text().split())) == 2
    (first,) = (f for f in (tmp_path / "study").glob("runs/*") if "seed: 0" in settings_of(f))
    torch.testing.assert_close(tensors(RunFolder(first)), expected, atol=1e-3, rtol=1e-3)


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("strace"), reason="needs strace")
def test_a_run_connects_to_loopback_only(tiny, tmp_path):
    # None of the switches that the tests set: the launcher must set them itself.
    bare = {k: v for k, v in os.environ.items() if not k.startswith(("FLWR_", "RAY_"))}
    trace = ["strace", "-f", "--seccomp-bpf", "-e", "trace=connect,bind", "-o", tmp_path / "trace"]
    words = [*COMMAND, "run", *arguments(tiny), f"output_dir={tmp_path}/out"]
    subprocess.run([*trace, *words], env=bare, check=True, timeout=900)
    text = (tmp_path / "trace").read_text()
    addresses = set(re.findall(r'connect\(.*?(?:inet_addr\(|AF_INET6, )"([^"]+)"', text))
    assert "127.0.0.1" in addresses and addresses <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}


@pytest.mark.gpu
def test_ray_places_the_clients_on_a_gpu(tiny, tmp_path):
    done = command("run", *arguments(tiny | {"device": "cuda", "output_dir": tmp_path}))
    assert done.returncode == 0 and "GPU each" in done.stdout, done.stderr
    assert json.loads((tmp_path / "result.json").read_text())["test_accuracy"] > 0.9
