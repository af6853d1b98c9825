"""What importing the plug-in loads, and the wheel beside a user's own packages."""

import os
import shutil
import subprocess
import sys
import zipfile

import pytest

from tests.helpers import ROOT

LIGHT = """
import sys
import scope_flwr.clients, scope_flwr.strategies
assert not {"flwr", "numpy"} & set(sys.modules)
from scope_flwr.strategies import *
from scope_flwr.strategies.scope import ScopeStrategy
from scope_flwr.clients import drift_targets, reply_fields
ElmaDrift(expert_layers=[ExpertLayer("moe", "gate", {"gate": 0})])
assert not {"torch", "timm", "ray"} & set(sys.modules)
"""

ALONE = """
import importlib.util
import numpy as np
from flwr.common import Code, FitRes, Status, ndarrays_to_parameters, parameters_to_ndarrays
from flwr.server import Server, SimpleClientManager
from flwr.server.client_proxy import ClientProxy
from scope_flwr.clients import reply_fields
from scope_flwr.strategies import ElmaDrift, ExpertLayer, LegacyElmaDrift
assert not any(map(importlib.util.find_spec, ("torch", "ray")))

class Site(ClientProxy):
    get_properties = get_parameters = evaluate = reconnect = None
    def fit(self, ins, timeout, group_id):
        gate = np.eye(2, dtype=np.float32)[:: 1 if self.cid == "a" else -1]
        fields = reply_fields(self.cid, accuracy=0.5)
        return FitRes(Status(Code.OK, ""), ndarrays_to_parameters([gate]), 1, fields)

strategy = LegacyElmaDrift(
    initial_parameters=ndarrays_to_parameters([np.eye(2, dtype=np.float32)]),
    array_names=["gate"],
    expert_layers=[ExpertLayer("moe", "gate", {"gate": 0})],
    fraction_evaluate=0,
)
manager = SimpleClientManager()
assert all(manager.register(Site(name)) for name in "ab")
(server := Server(client_manager=manager, strategy=strategy)).fit(1, None)
assert (parameters_to_ndarrays(server.parameters)[0] == np.eye(2)).all()  # unmatched, all is 0.5
"""

BESIDE = """
import clients, conf, strategies
from scope_flwr.clients import *
from scope_flwr.config import resolve
resolve({})
assert clients.mine and conf.mine and strategies.mine
ours = [module.__file__ for name, module in sys.modules.items() if name.startswith("scope_flwr")]
assert all(file.startswith(sys.argv[1]) for file in ours), ours
"""


def test_the_strategies_load_neither_torch_nor_ray():
    subprocess.run([sys.executable, "-c", LIGHT], check=True, timeout=300)


@pytest.mark.slow
def test_the_wheel_collides_with_none_of_a_projects_packages(tmp_path):
    source, installed, project = tmp_path / "source", tmp_path / "installed", tmp_path / "project"
    for name in ("scope_flwr", "strategies", "clients", "conf"):
        shutil.copytree(ROOT / name, source / name, symlinks=True)
    for name in ("pyproject.toml", "README.md", "MANIFEST.in"):
        shutil.copy(ROOT / name, source)
    build = [sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path]
    subprocess.run([*build, source], check=True, capture_output=True, cwd=tmp_path)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(installed)
    assert [p.name for p in installed.iterdir() if p.suffix != ".dist-info"] == ["scope_flwr"]

    for name in ("strategies", "clients", "conf"):
        (project / name).mkdir(parents=True)
        (project / name / "__init__.py").write_text("mine = True\n")
    environment = os.environ | {"PYTHONPATH": str(installed)}
    script = [sys.executable, "-c", LIGHT + BESIDE, installed]
    subprocess.run(script, cwd=project, env=environment, check=True, timeout=300)


@pytest.mark.slow
def test_the_strategy_installs_without_torch_as_the_docs_say(tmp_path):
    subprocess.run([sys.executable, "-m", "venv", tmp_path], check=True)
    pip = [tmp_path / "bin/python", "-m", "pip", "install", "--quiet", "--no-compile"]
    subprocess.run([*pip, "flwr>=1.42,<1.43", "scipy", "safetensors"], check=True)
    subprocess.run([*pip, "--no-deps", f"git+file://{ROOT}"], check=True)
    environment = os.environ | {"PYTHONPATH": ""}
    subprocess.run([pip[0], "-c", ALONE], cwd=tmp_path, env=environment, check=True, timeout=300)
