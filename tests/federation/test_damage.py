"""Nothing damaged passes for whole."""

import csv
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import load_file, save_file
from typer.testing import CliRunner

import scope_flwr
from scope_flwr.cli.main import app
from scope_flwr.config import resolve
from scope_flwr.errors import ScopeError
from scope_flwr.federation.plan import catalog_of, make_plan
from scope_flwr.store.folder import RunFolder
from scope_flwr.store.resume import is_complete, resumed_settings
from tests.helpers import resume, same, tensors


@pytest.fixture
def folder(finished, tmp_path):
    return RunFolder(shutil.copytree(finished.path, tmp_path / "run"))


def flip_last_bit(path):
    content = bytearray(path.read_bytes())
    content[-4] ^= 1
    path.write_bytes(content)


def contents(folder):
    return {path: path.read_bytes() for path in folder.path.rglob("*") if path.is_file()}


def rewrite(path, arrays, edit):
    with safe_open(path, "numpy") as file:
        header = json.loads(file.metadata()["scope_flwr"])
    edit(header)
    save_file(load_file(path) | arrays, path, {"scope_flwr": json.dumps(header)})


def as_version_1(header):
    header["format_version"] = 1
    del header["sha256"], header["method"]


@pytest.mark.parametrize(
    ("arrays", "edit", "message"),
    [
        ({"shared/head.bias": np.ones(3, "f")}, lambda header: None, "checksum"),
        ({}, lambda header: header["classes"].reverse(), "checksum"),
        ({}, lambda header: header.pop("sha256"), "checksum"),
        ({"shared/head.bias": np.full(3, np.nan, "f")}, as_version_1, "NaN"),
        ({"shared/head.bias": np.ones(1, "f")}, as_version_1, "damaged.*has shape"),
    ],
)
def test_a_changed_model_is_refused(folder, arrays, edit, message):
    rewrite(folder.model, arrays, edit)
    with pytest.raises(ScopeError, match=message):
        scope_flwr.load(folder.path)


@pytest.mark.parametrize(
    "name", ["checkpoint/server.*", "checkpoint/round-2.*", "sites/0*/round-2.*"]
)
def test_one_wrong_bit_stops_a_resumed_run(folder, name):
    flip_last_bit(next(folder.path.glob(name)))
    with pytest.raises(ScopeError, match="damaged"):
        resume(folder, comm=3)


def test_one_wrong_bit_in_the_predictions_stops_the_report(folder):
    flip_last_bit(folder.held_out)
    with pytest.raises(ScopeError, match="checksum"):
        scope_flwr.report(folder.path)


def test_damaged_cached_pixels_are_decoded_again(tiny, tmp_path):
    settings = resolve(tiny | {"cache_dir": tmp_path})

    def pixels():
        with make_plan(settings, catalog_of(settings)) as plan:
            return plan.dataset.images_path, np.load(plan.dataset.images_path)

    path, clean = pixels()
    flip_last_bit(path)
    np.testing.assert_array_equal(pixels()[1], clean)


def test_a_truncated_result_is_named_and_can_be_written_again(folder, finished):
    folder.result_file.write_bytes(folder.result_file.read_bytes()[:100])
    for attempt in (
        scope_flwr.report,
        scope_flwr.resume,
        lambda at: scope_flwr.load(at, site="red"),
    ):
        with pytest.raises(ScopeError, match=r"result\.json is damaged.*scope-flwr resume"):
            attempt(folder.path)
    folder.result_file.write_text("{}")
    with pytest.raises(ScopeError, match=r"result\.json is damaged: it lacks"):
        scope_flwr.resume(folder.path)
    folder.result_file.unlink()
    assert resume(folder).result()["test_accuracy"] == finished.result()["test_accuracy"]


@pytest.mark.parametrize(
    "cut", [lambda t: t[:150], lambda t: t[: t.index(b"\n") + 1], lambda t: t[9:]]
)
def test_a_truncated_history_is_named(folder, cut):
    folder.metrics.write_bytes(cut(folder.metrics.read_bytes()))
    before = contents(folder)
    for attempt in (scope_flwr.report, scope_flwr.resume, lambda _: resume(folder, comm=3)):
        with pytest.raises(ScopeError, match=r"metrics\.jsonl is damaged"):
            attempt(folder.path)
    assert contents(folder) == before


def test_a_run_goes_on_without_its_history_and_says_so(folder):
    folder.metrics.unlink()
    assert (
        "figures of the earlier rounds are missing"
        in resume(folder, comm=3).result()["warnings"][0]
    )


@pytest.mark.parametrize("lose", [Path.unlink, flip_last_bit])
def test_resume_rebuilds_a_lost_model_without_the_data(run, tiny, tmp_path, lose):
    folder = run(comm=1, dataset=shutil.copytree(tiny["dataset"], tmp_path / "data"))
    before = contents(folder)
    shutil.rmtree(tmp_path / "data")
    lose(folder.model)
    with pytest.raises(ScopeError, match=r"resume|damaged"):
        scope_flwr.load(folder.path)
    assert scope_flwr.resume(folder.path).result == folder.result()
    assert contents(folder) == before


def test_a_model_with_released_trunks_is_rebuilt_with_the_sites(run):
    folder = run(comm=1, ttablend_target="both", release_private_trunk=True)
    before = tensors(folder)
    folder.model.unlink()
    assert same(tensors(resume(folder)), before)


@pytest.mark.parametrize("also_lost", [[], ["result.json", "model.safetensors", "metrics.jsonl"]])
def test_without_its_checkpoint_a_run_is_refused_and_left_alone(folder, also_lost):
    shutil.rmtree(folder.checkpoints)
    for name in also_lost:
        (folder.path / name).unlink()
    before = contents(folder)
    with pytest.raises(ScopeError, match=r"checkpoint .* is gone"):
        resume(folder, comm=3)
    assert contents(folder) == before


def test_a_sites_lost_model_is_rebuilt(folder, finished):
    folder.site("red").model.unlink()
    assert not is_complete(folder, resumed_settings(folder, {}))
    assert same(tensors(resume(folder).site("red")), tensors(finished.site("red")))


@pytest.mark.parametrize(
    "cut", [lambda text: text[:-3], lambda text: text[: text.index("\nlr:") + 1]]
)
def test_truncated_settings_are_not_filled_up_with_defaults(folder, cut):
    folder.settings.write_text(cut(folder.settings.read_text()))
    with pytest.raises(ScopeError, match=r"settings\.yaml is damaged"):
        scope_flwr.resume(folder.path, comm=3)


def relabelled(rows):
    rows[1][1] = "plain" if rows[1][1] != "plain" else "down"
    return rows


@pytest.mark.parametrize(
    ("edit", "marked"),
    [
        (relabelled, True),
        (lambda rows: rows[:-1], True),
        (lambda rows: rows[:-1], False),
        (relabelled, False),  # as the first release left it
        (lambda rows: [[*row, "checked"] for row in rows], False),
    ],
)
def test_predict_replaces_its_output_only_until_someone_edits_it(
    tiny, finished, tmp_path, edit, marked
):
    output = tmp_path / "labels.csv"

    def predict(domain):
        words = ["predict", finished.path, f"{tiny['dataset']}/{domain}", "--output", output]
        CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False)
        if not marked:
            (tmp_path / ".labels.csv.sha256").unlink()

    predict("red" if marked else "grey")
    predict("grey")
    rows = list(csv.reader(output.read_text().splitlines()))
    assert "/grey/" in rows[1][0]
    output.write_text(edited := "".join(",".join(row) + "\n" for row in edit(rows)))
    with pytest.raises(ScopeError, match="has been edited"):
        predict("grey")
    assert output.read_text() == edited
