"""Scans go the way of images: through training, prediction, a deployment and a site's own use."""

import csv
import io
import shutil
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from fastapi.testclient import TestClient
from PIL import Image
from typer.testing import CliRunner

import scope_flwr
from scope_flwr.cli.main import app
from scope_flwr.config import resolve
from scope_flwr.deploy import server
from scope_flwr.errors import ScopeError
from scope_flwr.models.pooling import ViewPooling
from scope_flwr.serving.app import make_app
from scope_flwr.simulation.run import simulate
from scope_flwr.training.batches import Images
from tests.data.scan_files import SECRET, write_enhanced, write_series
from tests.deploy.conftest import Sites
from tests.helpers import tensors
from tests.scans.conftest import CLASSES, volume


def said(*words):
    result = CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def test_attention_starts_as_the_mean_and_follows_its_formula():
    features, pooling = torch.tensor([[[0.0, 4], [np.log(3), 8]]]).float(), ViewPooling(2, True)
    assert torch.equal(pooling(features), ViewPooling(2, False)(features))
    assert pooling(features)[0, 1] == 6
    pooling.weight.data[0] = 1  # The shares become 1/4 and 3/4.
    assert pooling(features)[0, 1].item() == pytest.approx(7)


def test_a_step_draws_one_view_from_each_stretch():
    pixels = np.arange(18).reshape(1, 18, 1, 1, 1)
    scans = Images(pixels, np.zeros(50, int), np.zeros(50))
    drawn = scans.drawn(np.arange(50), 3, np.random.default_rng(0)).reshape(50, 3)
    assert (drawn // 6 == [0, 1, 2]).all()
    assert len(np.unique(drawn)) == 18


def test_a_model_of_volumes_answers_alike_for_every_format(of_volumes, volumes, tmp_path):
    assert of_volumes.result()["test_accuracy"] > 0.9
    values = volume(1, 301)
    given = [volumes / "d/lesion/1.nii", write_series(tmp_path / "series", values)]
    given += [write_enhanced(tmp_path / "one.dcm", values).read_bytes()]
    first, *others = scope_flwr.load(of_volumes.path).predict(given)
    assert (first.label, len(first.views), len(others)) == ("lesion", 3, 2)
    for other in others:
        assert other.probabilities == pytest.approx(first.probabilities, abs=1e-5)
        assert other.views == first.views

    table = said("predict", of_volumes.path, *given[:2], "--heatmaps", tmp_path / "maps")
    rows = list(csv.DictReader(io.StringIO(table)))
    assert [row["views"] for row in rows] == ["|".join(first.views)] * 2
    assert len(list((tmp_path / "maps").rglob("*.png"))) == 2
    assert "28" in said("evaluate", of_volumes.path, volumes / "d")


def test_models_refuse_the_other_kind_of_sample(of_volumes, finished, volumes, tiny, run):
    with pytest.raises(ScopeError, match="these are single images"):
        run(view_pooling="attention")
    with pytest.raises(ScopeError, match="a model of scans"):
        scope_flwr.load(finished.path).predict(volumes / "d")
    with pytest.raises(ScopeError, match="layout=class/scan"):
        scope_flwr.load(of_volumes.path).predict(f"{tiny['dataset']}/grey")
    with pytest.raises(ScopeError, match="masks of single images"):
        resolve({"task": "segmentation", "views": 6})
    with pytest.raises(ScopeError, match="adapter_blocks=none"):
        resolve({"method": "frozen", "view_pooling": "attention"})


def test_an_answer_names_the_one_tile_that_tells(run, tmp_path):
    rng = np.random.default_rng(0)
    for site, label, number in np.ndindex(3, 2, 20):
        (folder := tmp_path / "abc"[site] / CLASSES[label] / f"n{number}").mkdir(parents=True)
        for tile in range(8):
            pixels = rng.integers(0, 100, (16, 16, 3)) + rng.integers(0, 150, 3)
            if label and tile == number % 8:
                pixels[::2] = 255
            Image.fromarray(pixels.astype(np.uint8)).save(folder / f"{tile}.png")
    given = {"dataset": str(tmp_path), "test_domain": "c", "layout": "domain/class/scan"}
    given |= {"method": "fedavg", "adapter_blocks": "none", "private_blocks_count": 0}
    trained = run(**given, views=8, view_pooling="attention", comm=2, select_by="last")
    answers = scope_flwr.load(trained.path).predict(tmp_path / "c/lesion", layout="scan")
    found = [one.views[0] == f"{int(one.path.rpartition('n')[2]) % 8}.png" for one in answers]
    assert len(found) == 20
    assert np.mean(found) >= 0.8


def test_findings_with_attention_and_adapters_export_to_onnx(run, volumes, tmp_path):
    table, scan = str(volumes.parent / "findings.csv"), volumes / "d/lesion/1.nii"
    given = {"task": "multilabel", "view_pooling": "attention", "views": 3, "select_by": "last"}
    trained = run(dataset=table, test_domain="d", comm=1, **given)
    assert any(array.any() for name, array in tensors(trained).items() if "pooling" in name)
    model = scope_flwr.load(exported := scope_flwr.export(trained.path, tmp_path / "m", onnx=True))
    (answer,) = model.predict(scan)
    session = onnxruntime.InferenceSession(str(exported / "model.onnx"))
    (shares,) = session.run(["probabilities"], {"images": model.decode(scan).pixels[None]})
    assert shares[0] == pytest.approx(list(answer.probabilities.values()), abs=1e-3)
    assert len(answer.views) == 3


@pytest.mark.parametrize(
    "given",
    [
        {"dp_epsilon": 8, "local_epochs": None, "local_steps": 1},
        {"network": "cnn", "method": "fedavg", "network_width": 4, "view_pooling": "attention"},
        {"view_pooling": "attention", "tta_scope": "batch"},
    ],
)
def test_other_ways_to_train_take_scans(tiny, volumes, tmp_path, given):
    of_the_vit = ("private_blocks_count", "adapter_blocks", "model") if "network" in given else ()
    settings = {key: value for key, value in tiny.items() if key not in of_the_vit}
    settings |= {"dataset": str(volumes), "test_domain": "d", "views": 3, "comm": 1} | given
    folder = simulate(resolve(settings | {"output_dir": str(tmp_path)}))
    assert folder.result()["test_images"] == 28
    assert len(scope_flwr.load(folder.path).predict(volumes / "d/lesion/1.nii")[0].views) == 3


def test_sites_agree_on_scans_and_a_new_one_adapts_and_serves(tiny, volumes, tmp_path, monkeypatch):
    images = tmp_path / "images"
    for name in "ab":
        shutil.copytree(volumes / name, images / name)
    for number in range(14):
        write_series(images / "c" / CLASSES[number % 2] / f"k{number}", volume(number % 2, number))
        write_series(tmp_path / "new" / f"m{number}", volume(number % 2, 50 + number))
    sites = Sites(tmp_path, tiny, images, policy={})
    monkeypatch.setattr(server, "Mailbox", lambda grid, pause: sites)
    sites.configs[0]["layout"] = "class/scan"  # c's
    result = sites.train(comm=1, train_views=3).result()
    assert (result["views"], sum(result["clients"]["c"].values())) == (18, 14)
    assert result["privacy"]["secure_aggregation"]
    assert sites.evaluate().overall.by_image.confusion.sum() > 5

    site = scope_flwr.adapt(sites.folder.path, tmp_path / "new", tmp_path / "site")
    client = TestClient(make_app(site.folder, device="cpu"), base_url="http://localhost")
    upload = shutil.make_archive(tmp_path / "upload", "zip", tmp_path / "new/m1")
    reply = client.post("/predict", content=Path(upload).read_bytes())
    assert reply.status_code == 200, reply.text
    assert " of 16" in reply.text
    entry = site.entries()[0]
    assert Image.open(io.BytesIO(site.picture(entry.id))).size == (6 * 341, 3 * 341)
    shutil.copytree(tmp_path / "new/m1", tmp_path / "labels/lesion/m1")
    with pytest.raises(ScopeError, match="none of the site's scans"):
        site.add_labels(tmp_path / "labels")
    (tmp_path / "labels.csv").write_text(f"path,label\n{tmp_path}/new/m1,lesion\nm2,clear\n")
    assert site.add_labels(tmp_path / "labels.csv") == 2

    written = [path for name in ("state", "out", "site") for path in (tmp_path / name).rglob("*")]
    assert not [p for p in written if p.is_file() and SECRET.encode() in p.read_bytes()]
