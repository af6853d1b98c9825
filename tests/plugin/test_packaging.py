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
