"""Each way of installing gives a working command, away from the checkout."""

import json
import os
import re
import shutil
import subprocess
import sys
import zipfile

import pytest
from safetensors.numpy import load_file

from tests.helpers import ROOT, arguments

pytestmark = [pytest.mark.slow, pytest.mark.flower, pytest.mark.xdist_group("one environment")]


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


def install(scripts, *packages):
    pip = [scripts / "python", "-m", "pip", "--quiet"]
    subprocess.run([*pip, "uninstall", "--yes", "scope-flwr"], check=True)
    subprocess.run([*pip, "install", "--no-compile", *packages], check=True)


def test_the_wheel_adds_one_importable_name(sources):
    names = {name.partition("/")[0] for name in zipfile.ZipFile(sources["wheel"]).namelist()}
    assert {name for name in names if not name.endswith(".dist-info")} == {"scope_flwr"}


@pytest.mark.parametrize("kind", ["wheel", "sdist", "git"])
def test_the_demo_runs_from_outside_the_checkout(sources, scripts, tmp_path, kind):
    install(scripts, sources[kind])
    for name in ("strategies", "clients", "conf"):  # a user's own packages must not get in the way
        (tmp_path / name).mkdir()
        (tmp_path / name / "__init__.py").write_text("raise ImportError")
    run = [scripts / "scope-flwr", "run", "comm=1", "max_per_class=8", "output_dir=out"]
    subprocess.run(run, cwd=tmp_path, env=os.environ | {"PYTHONPATH": "."}, check=True)
    assert json.loads((tmp_path / "out" / "result.json").read_text())["test_accuracy"] > 0.3


def test_the_outside_components_run_against_the_wheel(sources, scripts, tiny, tmp_path):
    install(scripts, sources["wheel"])
    folder = shutil.copytree(ROOT / "examples/extensions", tmp_path / "mine")

    def scope_flwr(*words):
        variables = os.environ | {"PYTHONPATH": ""}
        subprocess.run([scripts / "scope-flwr", *words], cwd=folder, env=variables, check=True)

    named = {"adapter": "part", "augment": "augmentation", "adaptation": "adaptation"}
    named["aggregator"] = "aggregator"
    for key, name in named.items():
        source = (folder / f"{name}.py").read_text()
        assert len(source.splitlines()) < 40
        named[key] = re.search(rf"{key}=\S*?({name}\.py:\w+)", source)[1]
    scope_flwr("run", *arguments(tiny | named), "secure_aggregation=true", "output_dir=out")
    result = json.loads((folder / "out/result.json").read_text())
    assert result["privacy"]["secure_aggregation"] and result["test_accuracy"] > 0.6
    assert "Prototypes" in result["test_adaptation"]["parts"]
    code = ["--code", "part.py", "--code", "adaptation.py"]
    scope_flwr("adapt", "out", tiny["dataset"], "--output", "site", *code)
    assert (folder / "site/to_label.csv").is_file()


def test_the_example_method_and_its_notebook_run_against_the_wheel(sources, scripts, tmp_path):
    install(scripts, sources["wheel"], "ipykernel", "nbclient")
    folder = shutil.copytree(ROOT / "examples/new-method", tmp_path / "mine")
    own = {"PATH": f"{scripts}{os.pathsep}{os.environ['PATH']}", "IPYTHONDIR": str(tmp_path)}
    own |= {"JUPYTER_DATA_DIR": str(tmp_path), "PYTHONPATH": ""}
    execute = [scripts / "jupyter-execute", "--inplace", "--timeout=900", "compare.ipynb"]
    subprocess.run(execute, cwd=folder, env=os.environ | own, check=True)

    cells = json.loads((folder / "compare.ipynb").read_text())["cells"]
    table = "".join(cells[1]["outputs"][-1]["data"]["text/html"])
    (summary,) = folder.glob("studies/*/summary.json")
    rows = json.loads(summary.read_text())["rows"]
    assert [row["settings"].get("compact_weight") for row in rows] == [None, 0.1, 1.0]
    for row in rows:
        assert row["mean_accuracy"] > 0.25  # chance is a tenth
        assert f"<td>{row['label']}</td><td>{100 * row['mean_accuracy']:.1f}</td>" in table
    files = summary.parent.glob("runs/*/model.safetensors")
    models = {b"".join(own.tobytes() for own in load_file(file).values()) for file in files}
    assert len(models) == 3 and (summary.parent / "report.html").is_file()
