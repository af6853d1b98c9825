"""Each way of installing gives a working command, away from the checkout."""

import json
import os
import subprocess
import sys
import zipfile

import pytest

from tests.helpers import ROOT

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    """Built from the last commit, so that stray files in the checkout hide nothing."""
    folder = tmp_path_factory.mktemp("build")
    subprocess.run(["git", "clone", "-q", ROOT, folder / "clone"], check=True)
    build = [sys.executable, "-m", "build", "--sdist", "--wheel", "--outdir", folder]
    subprocess.run([*build, folder / "clone"], check=True)
    return {
        "wheel": next(folder.glob("*.whl")),
        "sdist": next(folder.glob("*.tar.gz")),
        "git": f"git+file://{ROOT}",
    }


@pytest.fixture(scope="module")
def scripts(tmp_path_factory):
    """One new environment: the first install brings the dependencies, and nothing else does."""
    folder = tmp_path_factory.mktemp("environment")
    subprocess.run([sys.executable, "-m", "venv", folder], check=True)
    yield folder / "bin"
    subprocess.run(["rm", "-rf", folder], check=True)  # several gigabytes


def test_the_wheel_adds_one_importable_name(sources):
    names = {name.partition("/")[0] for name in zipfile.ZipFile(sources["wheel"]).namelist()}
    assert {name for name in names if not name.endswith(".dist-info")} == {"scope_flwr"}


@pytest.mark.parametrize("kind", ["wheel", "sdist", "git"])
def test_the_demo_runs_from_outside_the_checkout(sources, scripts, tmp_path, kind):
    pip = [scripts / "python", "-m", "pip", "--quiet"]
    subprocess.run([*pip, "uninstall", "--yes", "scope-flwr"], check=True)
    subprocess.run([*pip, "install", "--no-compile", sources[kind]], check=True)
    for name in ("strategies", "clients", "conf"):  # a user's own packages must not get in the way
        (tmp_path / name).mkdir()
        (tmp_path / name / "__init__.py").write_text("raise ImportError")
    run = [scripts / "scope-flwr", "run", "comm=1", "output_dir=out"]
    subprocess.run(run, cwd=tmp_path, env=os.environ | {"PYTHONPATH": "."}, check=True)
    assert json.loads((tmp_path / "out" / "result.json").read_text())["test_accuracy"] > 0.3
