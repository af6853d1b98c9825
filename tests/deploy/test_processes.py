"""A real SuperLink and real nodes, with TLS and node keys, on loopback."""

import re
import shutil
import subprocess
from contextlib import suppress

import pytest
import yaml

import scope_flwr
from scope_flwr.errors import ScopeError
from scope_flwr.flower.environment import QUIET
from scope_flwr.flower.messages import failure
from scope_flwr.simulation import node
from scope_flwr.store.checkpoint import Checkpoints
from scope_flwr.store.folder import RunFolder
from tests.deploy import namespaces
from tests.deploy.helpers import Federation, deployed, simulated
from tests.helpers import ROOT, arguments, command, same, tensors, wait_for
from tests.methods.helpers import small

COMPOSE = ROOT / "docker/compose.yaml"


def rounds(folder):
    return [event for event in RunFolder(folder).events() if event["event"] == "train"]


def saved_round(folder):
    """A round is logged just before its checkpoint is written."""
    with suppress(ScopeError, OSError):  # it may be replaced while it is read
        return Checkpoints(RunFolder(folder).checkpoints).load().round


@pytest.mark.slow
@pytest.mark.flower
def test_the_compose_files_commands_give_the_simulations_tensors(tiny, tmp_path):
    services = yaml.safe_load(COMPOSE.read_text())["services"]
    with Federation(tmp_path, tiny, "abc") as federation:
        variables = {"FEDERATION": federation.folder, "IMAGES": federation.images}

        def local(service, words):
            """The words, with each mount point replaced by what is mounted there."""
            mounts = {}
            for volume in services[service]["volumes"]:
                text = re.sub(r"\$\{(\w+)[^}]*\}", lambda m: str(variables[m[1]]), volume)
                source, target = text.split(":")[:2]
                mounts[target] = tmp_path / "volumes" / source  # an absolute source stays as it is
                mounts[target].mkdir(parents=True, exist_ok=True)
            return [mounts.get(word, word) for word in words]

        def healthy(service):
            check = services[service]["healthcheck"]["test"]
            assert check[:2] == ["CMD", "scope-flwr"]
            return command(*local(service, check[2:])).returncode == 0

        assert not healthy("superlink")
        for service in ("superlink", "site-a", "site-b", "site-c"):
            federation.start(service, *local(service, services[service]["command"]))
            wait_for(lambda: "Ready at" in federation.said("superlink"))
        assert healthy("superlink")
        wait_for(lambda: healthy("site-c"))

        settings, (state,) = deployed(tiny, head_init="random"), local("train", ["/state"])
        train = local("train", services["train"]["entrypoint"][1:])
        done = command(*train, *arguments(settings), cwd=state)
        assert done.returncode == 0 and "a round needs 2 of them" in done.stdout, done.stderr

    expected = simulated(settings, federation.images, tmp_path / "simulated")
    (found,) = map(RunFolder, state.glob("runs/*"))
    assert not found.result()["warnings"]
    assert same(tensors(found), tensors(expected))
    own = RunFolder(tmp_path / "volumes/site-b/latest")
    assert same(tensors(own), tensors(RunFolder(expected.path / "sites/1-b")))


def test_the_compose_file_is_valid(monkeypatch):
    client = ["docker-compose"] if shutil.which("docker-compose") else ["docker", "compose"]
    if not shutil.which(client[0]) or subprocess.run([*client, "version"]).returncode:
        pytest.skip("needs Docker Compose's client")
    monkeypatch.setenv("FEDERATION", "/federation")
    monkeypatch.setenv("IMAGES", "/images")
    words = [
        *client,
        "-f",
        COMPOSE,
        "-f",
        COMPOSE.with_name("compose.gpu.yaml"),
        "--profile",
        "train",
        "config",
    ]
    services = yaml.safe_load(subprocess.check_output(words))["services"]
    assert len(services) == 5 and not any("ports" in own for own in services.values())


def test_the_images_switch_off_outbound_calls_and_leave_root():
    base, *images = (ROOT / "docker/Dockerfile").read_text().split("\nFROM base AS ")
    assert all(f"{key}={value}" in base for key, value in QUIET.items())
    assert [image.split()[0] for image in images] == ["cpu", "cuda"]
    assert all(image.strip().endswith("USER 1000") for image in images)


@pytest.fixture(scope="module")
def two_nodes(tiny, tmp_path_factory):
    """Its bundles are those that the first release wrote, with new keys."""
    with Federation(tmp_path_factory.mktemp("two"), tiny, "ab", released=True) as federation:
        federation.add_gate("b")
        federation.start_all()
        yield federation


@pytest.fixture
def federation(two_nodes):
    """The same processes for each test, with empty logs."""
    for log in two_nodes.folder.glob("sites/*/state/site.log"):
        log.unlink()
    yield two_nodes
    two_nodes.open_gates()


@pytest.mark.slow
@pytest.mark.flower
@pytest.mark.xdist_group("two nodes")
def test_a_node_serves_one_method_after_another(federation, tiny, tmp_path):
    """test_methods.py has every method's tensors. These two have the most unusual exchanges."""
    for method in ("fedpall", "dualadapt"):
        given = deployed(small(tiny, method, comm=1))
        given.pop("source_domain", None)
        given |= {"dataset": f"{tiny['dataset']}/grey"} if method == "dualadapt" else {}
        assert federation.train(given, tmp_path / method).wait(600) == 0, federation.said("run")
        result = RunFolder(tmp_path / method).result()
        assert result["selected_round"] == 1 and not result["warnings"]
        latest = federation.folder / "sites/b/state/latest"
        assert latest.resolve().name == result["run"]
        assert scope_flwr.load(latest).predict(federation.images / "b/down")


@pytest.mark.slow
@pytest.mark.flower
@pytest.mark.xdist_group("two nodes")
def test_a_killed_node_and_then_a_killed_superlink_cost_nothing(federation, tiny, tmp_path):
    settings, out = deployed(tiny, comm=3, head_init="random", private_dropout=0), tmp_path / "out"
    federation.close_gate(2)
    run = federation.train(settings, out)

    wait_for(lambda: federation.is_at_gate(2))
    federation.kill("b")
    federation.open_gates()
    federation.close_gate(3)
    federation.start_node("b")
    wait_for(lambda: len(rounds(out)) == 2 or run.poll() is not None, 600)
    log = (federation.folder / "sites/a/state/site.log").read_text()
    assert log.count("round 2: train done") == 1
    assert "still waiting" not in federation.said("run")  # its loss was noticed at once

    wait_for(lambda: saved_round(out) == 2)
    federation.kill("link")
    assert run.wait(120) == 1 and "scope-flwr resume" in federation.said("run")
    federation.open_gates()
    federation.start_link()
    done = command("resume", out)
    assert done.returncode == 0 and "going on after round 2" in done.stdout, done.stderr
    expected = simulated(settings, federation.images, tmp_path / "simulated")
    assert same(tensors(RunFolder(out)), tensors(expected))
    assert [event["round"] for event in rounds(out)] == [1, 2, 3]
    at_b = RunFolder(federation.folder / "sites/b/state/latest")
    assert same(tensors(at_b), tensors(RunFolder(expected.path / "sites/1-b")))


@pytest.mark.slow
@pytest.mark.flower
@pytest.mark.xdist_group("two nodes")
def test_a_stragglers_late_reply_is_in_no_round(federation, tiny, tmp_path, monkeypatch):
    settings = deployed(tiny, comm=3, head_init="random", quorum=0.5, round_timeout=25)
    federation.close_gate(2)
    run = federation.train(settings, out := tmp_path / "out")
    wait_for(lambda: len(rounds(out)) == 2)
    assert re.search(r"b: round 2", federation.said("run"))  # it was not silent meanwhile
    assert re.search(
        r"b .* connected .* round 2", command("deploy", "status", federation.coordinator).stdout
    )
    federation.open_gates()
    assert run.wait(600) == 0
    assert "round 2: train done" in (federation.folder / "sites/b/state/site.log").read_text()
    assert [list(event["sites"]) for event in rounds(out)] == [["a", "b"], ["a"], ["a", "b"]]
    assert "b was left out. No reply within round_timeout=25 s" in federation.said("run")

    answer = node.answer

    def without_b_in_round_2(ins):
        late = '"site": "b"' in ins.config["address"] and '["train", 2' in ins.config["fields"]
        return failure("Late.") if late else answer(ins)

    monkeypatch.setattr(node, "answer", without_b_in_round_2)
    expected = simulated(settings, federation.images, tmp_path / "simulated")
    assert same(tensors(RunFolder(out)), tensors(expected))


@pytest.mark.slow
@pytest.mark.flower
def test_three_namespaces_with_delay_and_a_cut_finish_a_secure_run(tiny, tmp_path):
    if not namespaces.can_make_namespaces():
        pytest.skip("needs the right to make network namespaces")
    settings, out = deployed(tiny, secure_aggregation=True), tmp_path / "out"
    with (
        namespaces.network("abc") as network,
        Federation(tmp_path, tiny, "abc", host=namespaces.HOST) as federation,
    ):
        federation.inside = network.inside
        federation.processes["relay"] = subprocess.Popen(network.delay(federation.port, 0.05))
        federation.add_gate("b")
        federation.close_gate(2)
        federation.start_all()
        run = federation.train(settings, out)
        wait_for(lambda: federation.is_at_gate(2) or run.poll() is not None)
        network.connect("b", up=False)
        federation.open_gates()
        # For so long that the coordinator gives it up, in the middle of a sum that needs it.
        wait_for(lambda: "waiting for b" in federation.said("run").partition("round 1: tr")[2])
        network.connect("b", up=True)
        assert run.wait(600) == 0
    log = (federation.folder / "sites/b/state/site.log").read_text()
    assert log.count("round 2: train done") == 1 and "is not repeated" in log
    expected = simulated(settings, federation.images, tmp_path / "simulated")
    assert same(tensors(RunFolder(out)), tensors(expected))
