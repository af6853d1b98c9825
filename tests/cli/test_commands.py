import csv
import io
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from typer.testing import CliRunner

import scope_flwr
from scope_flwr.cli.main import app
from scope_flwr.errors import ScopeError
from scope_flwr.store import model_file
from tests.helpers import arguments, command, write_domains, write_tiny_vit


def invoke(*words):
    return CliRunner().invoke(app, [str(word) for word in words], catch_exceptions=False)


def counted(output):
    rows = re.findall(r"^(\S.*?)  +([\d,]+)  ", output, re.MULTILINE)
    return {name: int(values.replace(",", "")) for name, values in rows}


def test_cost_gives_the_papers_figure_with_no_weights(tmp_path):
    offline = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path)}
    rows = counted(command("cost", "recipe=paper", "num_classes=7", env=offline).stdout)
    assert rows["A round, as the paper counts it"] == 1_211_659
    assert (rows["Rule (u, v)"], rows["Total a round"]) == (8_192, 1_219_851)


def test_cost_agrees_with_what_a_run_measures(tiny, finished):
    rows, result = (
        counted(invoke("cost", *arguments(tiny), "num_classes=3").stdout),
        finished.result(),
    )
    assert rows["Total a round"] == result["upload_values"]
    assert rows["Once, at set-up"] == result["setup_upload_values"]


@pytest.mark.slow
def test_after_fetch_no_hub_is_needed_and_before_it_the_gap_is_named(tmp_path):
    online = os.environ | {"HF_HUB_CACHE": str(tmp_path / "hub")}
    offline = online | {"HF_HUB_OFFLINE": "1"}
    refused = command("run", env=offline, cwd=tmp_path)
    assert refused.returncode == 1 and "Traceback" not in refused.stderr
    assert "facebook/dinov2-small" in refused.stderr and "scope-flwr fetch" in refused.stderr
    assert not (tmp_path / "runs").exists()
    assert command("fetch", env=online).returncode == 0
    assert command("fetch", env=offline).returncode == 0


def test_predict_writes_a_row_an_image_and_the_accuracy(tiny, finished):
    done = invoke("predict", finished.path, Path(tiny["dataset"], "grey"))
    rows = list(csv.DictReader(io.StringIO(done.stdout)))
    assert list(rows[0]) == ["path", "label", "confidence", "across", "down", "plain", "unfamiliar"]
    assert len(rows) == 26 and all(row["confidence"] == row[row["label"]] for row in rows)
    right = np.mean([Path(row["path"]).parent.name == row["label"] for row in rows])
    assert f"Accuracy: {right:.4f}" in done.stderr and right > 0.9


def test_predict_needs_neither_ray_nor_flower_nor_the_data(run, tiny, tmp_path):
    data = shutil.copytree(tiny["dataset"], tmp_path / "data")
    folder = shutil.move(run(dataset=str(data), comm=1).path, tmp_path / "moved")
    image = shutil.copy(data / "grey/down/down0.png", tmp_path)
    shutil.rmtree(data)
    code = f"""import sys; sys.modules["ray"] = sys.modules["flwr"] = None
from scope_flwr.cli.main import main; sys.argv[1:] = ["predict", "{folder}", "{image}"]; main()"""
    assert ",down," in subprocess.check_output([sys.executable, "-c", code], text=True)


def test_names_stay_text_in_a_spreadsheet(run, tmp_path, monkeypatch):
    data = write_domains(tmp_path / "data", {"=1+1": 4, "label": 4})
    folder = run(dataset=str(data), comm=1)
    monkeypatch.chdir(data / "grey")
    invoke("predict", folder.path, "=1+1", "--output", tmp_path / "out.csv")
    header, *rows = csv.reader((tmp_path / "out.csv").read_text().splitlines())
    assert sorted(header[3:5]) == ["'=1+1", "p(label)"]
    assert rows and not any(cell.startswith("=") for row in rows for cell in row)


def test_unreadable_images_are_all_named_or_skipped_on_request(tiny, finished, tmp_path):
    shutil.copy(Path(tiny["dataset"], "grey/down/down0.png"), tmp_path)
    (tmp_path / "a.jpg").write_bytes(b"")
    (tmp_path / "b.jpg").write_bytes(b"text")
    with pytest.raises(ScopeError, match=r"(?s)a\.jpg.*b\.jpg"):
        invoke("predict", finished.path, tmp_path)
    done = invoke("predict", finished.path, tmp_path, "--skip-bad-images")
    assert len(done.stdout.splitlines()) == 2 and done.stderr.count("Skipped") == 2


def test_predict_overwrites_only_its_own_output(tiny, finished, tmp_path):
    (tmp_path / "labels.csv").write_text("path,label,domain\n")
    with pytest.raises(ScopeError, match="something else"):
        invoke("predict", finished.path, tiny["dataset"], "--output", tmp_path / "labels.csv")


def test_python_takes_paths_images_and_arrays_in_any_order(tiny, finished):
    predictor = scope_flwr.load(finished.path)
    paths = sorted(Path(tiny["dataset"]).glob("*/*/*0.png")) * 3
    expected = predictor.predict(paths)
    assert [own.path for own in expected] == [str(path) for path in paths]
    images = [Image.open(path) for path in paths]
    for given, step in [(images[::-1], -1), (np.stack(images), 1)]:
        found = predictor.predict(given)[::step]
        assert [own.label for own in found] == [own.label for own in expected]
        assert sum(o.confidence for o in found) == pytest.approx(
            sum(o.confidence for o in expected)
        )
    assert len(predictor.predict(images[0])) == 1 and predictor.predict([]) == []


def test_a_model_refuses_other_weights_a_newer_format_and_damage(finished, tmp_path, monkeypatch):
    with pytest.raises(ScopeError, match="not those that this model was trained on"):
        scope_flwr.load(finished.path, model=write_tiny_vit(tmp_path / "other", seed=1))
    with pytest.raises(ScopeError, match="not the folder of a finished run"):
        scope_flwr.load(tmp_path)
    (tmp_path / "model.safetensors").write_bytes(finished.model.read_bytes()[:-9])
    with pytest.raises(ScopeError, match="damaged"):
        scope_flwr.load(tmp_path)
    stored = model_file.load_model(finished.model)
    with monkeypatch.context() as patch:
        patch.setattr(model_file, "FORMAT_VERSION", 99)
        model_file.save_model(tmp_path / "model.safetensors", *stored)
    with pytest.raises(ScopeError, match="Upgrade scope-flwr"):
        scope_flwr.load(tmp_path)
