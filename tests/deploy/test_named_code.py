"""A node runs the components that it has installed, and never code that a coordinator names."""

import json
import sys
import time

import pytest
from flwr.app import Context, Metadata, RecordDict
from flwr.app.message import make_message
from flwr.common import FitIns, Parameters

import scope_flwr
from scope_flwr import client_app, wire
from scope_flwr.config import resolve
from scope_flwr.config.extensions import SEAMS
from scope_flwr.deploy import node
from scope_flwr.errors import ScopeError
from scope_flwr.flower import messages
from scope_flwr.protocol.evaluation import GREETING, SCORING
from tests.deploy.helpers import deployed, simulated
from tests.helpers import same, tensors

HELLO = wire.Step(wire.HELLO, 0)
REFUSAL = "It runs only what it has installed"
DIMMING = """
import dataclasses

factors = set()

@dataclasses.dataclass
class Dim:
    dim_factor: float = 1.0

    def __call__(self, images, *rest):
        factors.add(self.dim_factor)
        return images * self.dim_factor
"""


@pytest.fixture
def named(tmp_path, monkeypatch):
    """A module on this machine that leaves a mark when it runs. No test here may leave one."""
    code = f"open({str(tmp_path / 'mark')!r}, 'w').close()\ndef thing(*given): ...\n"
    (tmp_path / "marking.py").write_text(code)
    (tmp_path / "marking.yaml").write_text("extends: fedavg\nclient: marking:thing\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.chdir(tmp_path)
    yield ["marking:thing", "marking.py:thing", f"{tmp_path}/marking.py:thing"]
    assert not (tmp_path / "mark").exists()


def request(step, **changes):
    address = {"run": "0" * 32, "site": "", "version": scope_flwr.__version__}
    address["settings"] = resolve({"sites": "a+b+c"}).without_places().as_dict() | changes
    header = {"address": json.dumps(address), "fields": json.dumps({"step": step})}
    return FitIns(Parameters([], ""), header)


def node_config(name):
    return {"name": name, "data": "images", "state": "state"}


@pytest.mark.parametrize(
    ("name", "sites"),
    # The last four name the site, and yet mean that the run is no deployment.
    [("a", "a+b+c"), ("a", ""), ("None", None), ("none", "none"), ("0", 0), ("False", False)],
)
def test_a_node_imports_nothing_that_a_request_names(named, name, sites):
    changes = [{seam.key: reference} for seam in SEAMS for reference in named]
    changes += [{key: "marking.yaml"} for key in ("method", "recipe_of")]
    for change in changes:
        for step in (HELLO, wire.Step(wire.TRAIN, 1), GREETING, SCORING):
            reply = node.answer(request(step, sites=sites, **change), node_config(name))
            assert reply.status.message.startswith(REFUSAL), change


def test_a_node_takes_no_request_of_a_run_without_sites(named):
    reply = node.answer(request(HELLO, sites="none", dataset="demo"), node_config("none"))
    assert reply.status.message == "It is not one of this run's sites."


def test_flowers_partition_keys_do_not_make_a_node_a_simulated_one(named):
    ins = request(HELLO, sites=None, augment=named[0], backbone=named[0])
    content = messages._content(ins.parameters, ins.config)
    message = make_message(Metadata(1, "id", 1, 2, "", "", time.time(), 60, "train"), content)
    config = node_config("a") | {"partition-id": 0, "num-partitions": 2}
    reply = client_app.app(message, Context(1, 2, config, RecordDict(), {}))
    assert messages.result_of(reply, 60).status.message.startswith(REFUSAL)


def test_allow_models_holds_for_an_installed_backbone(installed, tmp_path):
    config = node_config("a") | {"state": str(tmp_path), "allow_models": [resolve({}).model]}
    reply = node.answer(request(HELLO, backbone="dim"), config)
    assert reply.status.message.endswith("not dim.")


@pytest.fixture
def installed(tmp_path, monkeypatch):
    """A package that is installed with entry points, as pip would leave it."""
    (info := tmp_path / "packages/dimming-1.0.dist-info").mkdir(parents=True)
    (info / "METADATA").write_text("Name: dimming\nVersion: 1.0\n")
    groups = (
        f"[scope_flwr.{group}]\ndim = dimming:Dim\n" for group in ("augmentations", "backbones")
    )
    (info / "entry_points.txt").write_text("".join(groups))
    (info.parent / "dimming.py").write_text(DIMMING)
    monkeypatch.syspath_prepend(info.parent)


def test_an_installed_component_and_its_settings_serve_a_deployment(installed, sites, tmp_path):
    given = {"augment": "dim", "dim_factor": 0.5, "select_by": "last"}
    sites.train(**given, comm=1)
    assert sys.modules["dimming"].factors == {0.5}
    expected = simulated(deployed(sites.tiny, **given, comm=1), sites.images, tmp_path / "alone")
    assert same(tensors(sites.folder), tensors(expected))
    assert list(sites.evaluate().sites) == ["a", "b", "c"]
    assert sites.resume(comm=2).result()["selected_round"] == 2
    with pytest.raises(ScopeError, match="Install it on every machine"):
        sites.train(augment="dimming:Dim")
