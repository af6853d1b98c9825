"""What release 0.1.0 stored still opens, predicts, reports and resumes."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
from typer.testing import CliRunner

import scope_flwr
from scope_flwr.cli.main import app
from scope_flwr.config import load_settings, resolve
from scope_flwr.deploy import server
from scope_flwr.report import figures, read_run, read_study, save_figure, write_report
from scope_flwr.simulation.run import simulate
from scope_flwr.store.folder import RunFolder
from tests.deploy.conftest import Sites
from tests.helpers import FIRST_DEFAULTS, arguments, as_then, resume, tensors
from tests.report.helpers import undrawn  # noqa: F401

pytestmark = pytest.mark.usefixtures("stored")

RELEASE = "0.1.0"
ON_VIT = ["scope", "scope_paper", "fedavg", "arith_on_vit"]
RUNS = [*ON_VIT, "fedpall", "dualadapt", "arith", "transfed"]
MODELS = [f"finished/{name}" for name in RUNS]
MODELS += ["export", "export_adapted", "deployed/finished/red/latest"]
FEW_IMAGES = json.loads(Path(__file__).with_name("few_images.json").read_text())


def moved(name):
    return {"dataset": "data", "cache_dir": "cache"} | ({"model": "vit"} if name in ON_VIT else {})


def invoke(*words):
    return CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False).stdout


def assert_same_models(found, wanted):
    """To rounding: another processor sums in another order, and training carries that on."""
    files = [path.relative_to(wanted) for path in Path(wanted).rglob("model.safetensors")]
    assert files
    for file in files:
        ours, theirs = (tensors(RunFolder(Path(root, file).parent)) for root in (found, wanted))
        assert ours.keys() == theirs.keys()
        for name, array in theirs.items():
            if name == "familiarity/whitening":
                # Where the features hardly vary, it magnifies rounding. Its variances do not.
                variances = (
                    np.linalg.matrix_power(one.astype(float), -2) for one in (ours[name], array)
                )
                np.testing.assert_allclose(*variances, rtol=0.02, atol=2e-5)
                continue
            difference = ours[name] - array
            if re.search("qkv.bias$", name):
                # A bias on the keys changes no output, so Adam moves it by rounding errors alone.
                difference.reshape(3, -1)[1] = 0
            gap = np.linalg.norm(difference)
            assert gap <= 2e-3 * np.linalg.norm(array) + 1e-4, (file, name)


def answers(model, images):
    return np.array([list(one.probabilities.values()) for one in model.predict(images)])


@pytest.mark.parametrize("folder", MODELS)
def test_a_model_gives_the_answers_that_it_gave(expected, folder):
    """Where the correction acts, only the labels: the release's wore a rare class away."""
    then = expected["predictions"][folder]
    backbone = None if folder.startswith("export") else "vit"
    model = scope_flwr.load(folder, site=then["site"], model=backbone, adapt=True)
    found, few = answers(model, "data/grey"), answers(model, "data/grey/down")
    assert found.argmax(axis=1).tolist() == np.argmax(then["answers"], axis=1).tolist()
    if then["site"]:
        np.testing.assert_allclose(found, then["answers"], atol=2e-4)
    if folder != "export_adapted":  # which corrects even one image
        np.testing.assert_allclose(few, FEW_IMAGES[folder], atol=2e-4)


def test_a_run_can_be_exported_again():
    invoke("export", "finished/scope", "again", "--model", "vit")
    found = answers(scope_flwr.load("again", adapt=True), "data/grey/down")
    np.testing.assert_allclose(found, FEW_IMAGES["export"], atol=2e-4)


@pytest.mark.parametrize("name", RUNS)
def test_the_same_settings_give_the_same_tensors_and_result(expected, name):
    folder = simulate(
        resolve(as_then(expected["runs"][name]) | FIRST_DEFAULTS | {"output_dir": "now"})
    )
    assert_same_models("now", f"finished/{name}")
    now, then = folder.result(), RunFolder(Path("finished", name)).result()
    assert now.keys() >= then.keys()
    for key in then.keys() - {"run", "seconds", "blend_weights"}:
        assert now[key] == then[key], key


def test_a_runs_own_settings_file_repeats_it_whatever_the_defaults_have_become():
    words = ["finished/scope/settings.yaml", *arguments(moved("scope")), "output_dir=again"]
    simulate(load_settings(words))
    assert_same_models("again", "finished/scope")


@pytest.mark.parametrize("name", RUNS)
def test_an_interrupted_run_ends_as_the_unbroken_one_did(name):
    folder = resume(RunFolder(Path("interrupted", name).absolute()), **moved(name))
    assert [e["round"] for e in folder.events() if e["event"] == "resumed"] == [2]
    assert_same_models(folder.path, f"finished/{name}")


@pytest.mark.parametrize("name", RUNS)
def test_a_finished_run_is_known_to_be_finished(name):
    folder = Path("finished", name)
    assert scope_flwr.resume(folder).result == RunFolder(folder).result()


@pytest.mark.parametrize("name", ["scope", "transfed"])
def test_a_finished_run_trains_on(name):
    folder = resume(RunFolder(Path("finished", name).absolute()), comm=4, **moved(name))
    assert [e["round"] for e in folder.events() if e["event"] == "train"] == [1, 2, 3, 4]
    assert (folder.path / "earlier/comm-3/model.safetensors").is_file()


def test_a_deployment_goes_on_with_its_sites_state(monkeypatch):
    root = Path("deployed/interrupted").absolute()
    sites = Sites(root, {"model": "vit"}, images=Path("data"))
    names = dict(enumerate(["blue", "red"]))
    sites.configs = {n: sites.config(s) | {"state": str(root / s)} for n, s in names.items()}
    sites.folder = RunFolder(root / "run")
    monkeypatch.setattr(server, "Mailbox", lambda grid, pause: sites)
    assert not sites.resume(model="vit", cache_dir="cache").result()["warnings"]
    assert_same_models(root / "run", "deployed/finished/run")
    assert_same_models(root / "red/latest", "deployed/finished/red/latest")


@pytest.mark.parametrize("folder", ["finished/scope", "finished/fedpall", "interrupted/arith"])
def test_a_run_has_a_report(folder):
    page = write_report(folder)[0].read_text()
    result = RunFolder(Path(folder)).result()
    assert ("has not finished" in page) == (result is None)
    assert result is None or f"{result['validation']['accuracy']:.1%}" in page


def test_the_python_of_the_report_page():
    """As docs/report.md gave it."""
    save_figure(figures.accuracy_by_round(read_run("finished/scope")), "rounds.png")
    save_figure(figures.tsne(read_study("study").side_by_side()), "tsne.png")
    assert all(Path(name).read_bytes()[:4] == b"\x89PNG" for name in ("rounds.png", "tsne.png"))
    run, study = read_run("finished/scope"), read_study("study")
    for name in ("class_accuracy", "confusion", "calibration"):
        assert getattr(figures, name)(run.predictions).axes
    assert figures.roc(run.predictions) is None  # there are three classes
    assert figures.accuracy_by_domain(study).axes and figures.study_rounds(study).axes
    for name in ("expert_use", "drift_distance", "blend_weights", "traffic"):
        assert getattr(figures, name)(run).axes
    assert re.search("<td>Frozen", write_report("study", output="study.html")[0].read_text())


def test_a_studys_run_trains_on_by_itself():
    (path,) = Path("study/runs").glob("scope-*")
    rounds = RunFolder(path).result()["rounds"] + 1
    folder = resume(RunFolder(path.absolute()), comm=rounds, **moved("scope"))
    assert folder.result()["rounds"] == rounds and write_report(path)[0].is_file()
