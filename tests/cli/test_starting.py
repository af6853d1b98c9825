"""What the commands do without torch."""

import subprocess
import sys

import pytest

from scope_flwr.config import resolve
from scope_flwr.experiments.scope_traffic import worked_out
from scope_flwr.experiments.traffic import count_uploads
from tests.helpers import arguments, write_domains


def main(words, before='import atexit; atexit.register(lambda: print("torch" in sys.modules))'):
    code = f"import sys; from scope_flwr.cli.main import main; {before}; main()"
    return subprocess.run(
        [sys.executable, "-c", code, *words.split()], capture_output=True, text=True
    )


@pytest.mark.parametrize(
    ("words", "said"),
    [
        ("--help", "benchmark"),
        ("cost num_classes=7", "GFLOPs"),
        ("run lrr=1", "Did you mean 'lr'"),
        ("benchmark lr=1,-1", "must be above 0"),
        ("run model=./nowhere.safetensors", "no such file"),
    ],
)
def test_it_needs_no_torch(words, said):
    done = main(words)
    assert said in done.stdout + done.stderr and done.stdout.endswith("False\n")


def test_a_name_is_shown_in_any_locale(tmp_path, monkeypatch):
    data = write_domains(tmp_path / "data", {"café": 2, "tea": 2})
    monkeypatch.setenv("PYTHONIOENCODING", "ascii")
    assert "café" in main(f"data {data}").stdout


def test_windows_gets_a_sentence():
    done = main("deploy ping x", 'sys.platform = "win32"')
    assert done.returncode == 1 and "WSL 2" in done.stderr and "Traceback" not in done.stderr


@pytest.mark.parametrize(
    "given",
    [
        {"image_size": 112},
        {
            "image_size": 112,
            "task": "multilabel",
            "secure_aggregation": True,
            "adapter_blocks": "4+12",
            "where": "every",
        },
        {"recipe": "paper", "image_size": 96},
    ],
    ids=str,
)
def test_the_worked_out_cost_is_the_counted_one(given):
    settings = resolve(given)
    found, counted = worked_out(settings, 7), count_uploads(settings, 7)
    assert vars(found) == vars(counted) | {"flops": pytest.approx(counted.flops, rel=0.03)}


@pytest.mark.parametrize("collecting", [True, False])
def test_importing_torch_leaves_the_collector_as_it_was(collecting):
    code = f"""
import gc, sys
from scope_flwr.imports import load_torch
{"" if collecting else "gc.disable()"}
load_torch()
print(gc.isenabled(), gc.get_freeze_count() > 100_000)
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.stdout == f"{collecting} {collecting}\n"


@pytest.mark.flower
def test_a_studys_launcher_needs_no_torch_and_names_the_runs_as_if_it_had(tiny, tmp_path):
    given = {key: tiny[key] for key in ("model", "dataset", "image_size", "test_domain")}
    given |= {"method": "frozen", "output_dir": tmp_path}
    words = " ".join(["benchmark", *arguments(given)])
    first, again = main(words), main(words, "import torch")
    assert first.returncode == 0 and first.stdout.endswith("False\n")
    assert "1 run, 1 of them done" in again.stdout


@pytest.mark.flower
def test_a_study_names_a_backbone_that_its_runner_cannot_open(tiny, tmp_path):
    (damaged := tmp_path / "vit.safetensors").write_text("no weights")
    done = main(f"benchmark dataset={tiny['dataset']} model={damaged} output_dir={tmp_path}/out")
    assert done.returncode == 1 and "cannot be used" in done.stderr
    assert "Traceback" not in done.stderr
