"""What release 0.2.0 stored still opens, predicts, reports, exports and resumes."""

import shutil
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from PIL import Image

import scope_flwr
from scope_flwr.config import load_settings
from scope_flwr.config.registry import our_settings
from scope_flwr.deploy import node, server
from scope_flwr.deploy.bundles import Bundle, write_bundles
from scope_flwr.deploy.logs import read_audit
from scope_flwr.deploy.node_config import NodeConfig
from scope_flwr.migrations import ADDED_SETTINGS
from scope_flwr.privacy.ledger import Ledger
from scope_flwr.report import read_study, write_report
from scope_flwr.simulation.run import simulate
from scope_flwr.store.evaluation_file import Evaluation
from scope_flwr.store.folder import RunFolder
from scope_flwr.store.held_out_file import SCORING_VERSION
from tests.deploy.conftest import Sites
from tests.experiments.test_study import planned
from tests.helpers import arguments, as_then, resume, same, tensors
from tests.release.test_stored import assert_same_models, invoke
from tests.report.helpers import undrawn  # noqa: F401

pytestmark = pytest.mark.usefixtures("stored")

RELEASE = "0.2.0"
REPEATABLE = ["scope", "fedavg", "secure", "segmentation", "multilabel"]
REPEATABLE += ["dicom", "high_bit", "high_bit_colour", "own_method"]
RUNS = [*REPEATABLE, "private"]  # whose noise no seed fixes
ADAPTED = ["exports/adapted", "exports/adapted_onnx"]
EXPORTS = [f"exports/{name}" for name in ("plain", "onnx", "threshold")]
EXPORTS += ["exports/segmentation", "exports/multilabel", *ADAPTED]
DEPLOYED = [
    f"deployed/{kind}/finished/{model}"
    for kind in ("clear", "private")
    for model in ("run", "sites/red/state/latest")
]
SITES = ["blue", "green", "red"]


def moved(expected, name):
    given = expected["runs"][name]
    own_method = {"method": given["method"]} if name == "own_method" else {}
    return {"dataset": given["dataset"], "model": "vit", "cache_dir": "cache"} | own_method


def assert_answers(model, then, kind):
    found = model.predict(then["images"])
    if model.task == "segmentation":
        masks = np.array([one.mask.ravel() for one in found])
        assert (masks != then[kind]).mean() < 0.002  # a pixel on an edge can be a close call
    else:
        found = [list(one.probabilities.values()) for one in found]
        np.testing.assert_allclose(found, then[kind], atol=2e-4)


def events(folder, kind):
    return [event["round"] for event in folder.events() if event["event"] == kind]


@pytest.mark.parametrize("folder", [*(f"finished/{name}" for name in RUNS), *EXPORTS, *DEPLOYED])
def test_a_model_gives_the_answers_that_it_gave(expected, folder):
    backbone = None if folder in EXPORTS else "vit"
    model = scope_flwr.load(folder, model=backbone, adapt=False)
    assert_answers(model, expected["predictions"][folder], "unadapted")


@pytest.mark.parametrize("folder", ADAPTED)
def test_an_adapted_export_stays_adapted_as_it_was(expected, folder):
    assert_answers(scope_flwr.load(folder), expected["predictions"][folder], "default")


@pytest.mark.parametrize("folder", ["exports/onnx", "exports/adapted_onnx"])
def test_an_onnx_file_agrees_with_the_model_beside_it(folder):
    session = onnxruntime.InferenceSession(f"{folder}/model.onnx")
    model, pixels = scope_flwr.load(folder), np.array(Image.open("data/grey/down/0.png"))
    (found,) = session.run(None, {session.get_inputs()[0].name: pixels[None]})
    (wanted,) = model.predict(pixels)
    np.testing.assert_allclose(found[0], list(wanted.probabilities.values()), atol=2e-4)


@pytest.mark.parametrize(
    "folder", [*(f"finished/{name}" for name in RUNS), DEPLOYED[0], DEPLOYED[2]]
)
def test_a_run_has_a_report_and_can_be_exported_again(expected, folder):
    assert "has not finished" not in write_report(folder)[0].read_text()
    again = scope_flwr.export(folder, "again", model="vit")
    assert "# again" in (again / "model_card.md").read_text()
    model = scope_flwr.load(again, adapt=False)
    assert_answers(model, expected["predictions"][folder], "unadapted")


@pytest.mark.parametrize("name", REPEATABLE)
def test_an_interrupted_run_ends_as_the_unbroken_one_did(expected, name):
    folder = resume(RunFolder(Path("interrupted", name).absolute()), **moved(expected, name))
    assert events(folder, "resumed") == [2]
    assert_same_models(folder.path, f"finished/{name}")
    now, then = folder.result(), RunFolder(Path("finished", name)).result()
    for key in ("clients", "classes", "selected_round", "data_fingerprint"):
        assert now[key] == then[key], key


def test_an_interrupted_private_run_ends(expected):
    folder = RunFolder(Path("interrupted/private").absolute())
    assert events(resume(folder, **moved(expected, "private")), "train") == [1, 2, 3]
    assert folder.result()["clients"] == RunFolder(Path("finished/private")).result()["clients"]


@pytest.mark.parametrize("name", ["scope", "fedavg", "dicom"])
def test_a_runs_own_settings_file_repeats_it_whatever_the_defaults_have_become(expected, name):
    words = [f"finished/{name}/settings.yaml", *arguments(moved(expected, name))]
    simulate(load_settings([*words, "output_dir=again"]))
    assert_same_models("again", f"finished/{name}")


def test_a_finished_run_is_known_to_be_finished(expected):
    for name in RUNS:
        folder, method = Path("finished", name), expected["runs"][name].get("method", "scope")
        assert scope_flwr.resume(folder, method=method).result == RunFolder(folder).result()


@pytest.mark.parametrize("name", ["scope", "segmentation", "multilabel"])
def test_an_evaluation_opens_and_comes_out_the_same_again(expected, name):
    then = Evaluation.read(Path("evaluations", name, "evaluation.json"))
    assert write_report(f"evaluations/{name}")[0].is_file()
    images = f"{expected['runs'][name]['dataset']}/grey"
    scope_flwr.evaluate(f"finished/{name}", images, model="vit", adapt=False, output="now")
    now = Evaluation.read(Path("now/evaluation.json"))
    assert now.classes == then.classes
    assert now.overall.by_image.size == then.overall.by_image.size


def test_a_study_has_its_report():
    page = write_report("study")[0].read_text()
    assert read_study("study").side_by_side()
    assert all(f"<td>{name}" in page for name in ("SCOPE", "FedAvg", "Frozen"))


@pytest.mark.parametrize(("centring", "found"), [(True, ["scope"]), (False, ["fedavg", "frozen"])])
def test_a_study_finds_its_runs_with_that_releases_defaults(expected, centring, found):
    then = {"method": "scope,fedavg,frozen", "select_by": "accuracy", "site_centring": centring}
    jobs = planned(as_then(expected["study"] | then))[1]
    assert [job.settings.method for job in jobs if job.folder.result()] == found


def test_a_study_takes_up_an_interrupted_run(expected):
    shutil.copytree("interrupted/scope", "cut-short/runs/scope")
    given = expected["runs"]["scope"] | {"select_by": "accuracy", "output_dir": "cut-short"}
    (job,) = planned(as_then(given))[1]
    assert job.folder.path.name == "scope" and job.status == "missing"


@pytest.mark.flower
def test_a_study_scores_its_runs_again_without_training_them(expected):
    (folder,) = map(RunFolder, Path("study/runs").glob("scope-*"))
    rounds, model = [e for e in folder.events() if e["event"] == "train"], tensors(folder)
    words = arguments(as_then(expected["study"] | {"method": "scope", "select_by": "accuracy"}))
    invoke("benchmark", *words)
    assert [e for e in folder.events() if e["event"] == "train"] == rounds
    assert same(model, tensors(folder)) and folder.result()["scoring_version"] == SCORING_VERSION
    assert list(folder.path.glob("earlier/*/result.json"))
    assert "1 run, 1 of them done" in invoke("benchmark", *words)


class StoredSites(Sites):
    """The sites of a stored deployment. Its private keys were not kept, so they get new ones."""

    def __init__(self, root):
        super().__init__(root := Path(root).absolute(), {"model": "vit"}, images=Path("data"))
        self.folder = RunFolder(root / "run")
        write_bundles(fresh := Path("fresh"), SITES, "127.0.0.1", 8000)
        for key in [*fresh.rglob("node.key"), *fresh.rglob("*.pub")]:
            shutil.copy(key, root / key.relative_to(fresh))
        self.bundles = [Bundle.open(root / "sites" / name, "site") for name in SITES]
        self.configs = {number: {"name": name} for number, name in enumerate(SITES)}

    def answer(self, number, ins):
        bundle, data = self.bundles[number], Path("data", SITES[number]).absolute()
        config = NodeConfig.read(bundle.path / "node.toml", {"data": str(data)})
        return node.answer_as(ins, config, bundle)


def stored_sites(monkeypatch, root):
    sites = StoredSites(root)
    monkeypatch.setattr(server, "Mailbox", lambda grid, pause: sites)
    return sites


def test_a_clear_deployment_goes_on_once_its_sites_allow_that(monkeypatch):
    sites = stored_sites(monkeypatch, "deployed/clear/interrupted")
    for bundle in sites.bundles:
        with (bundle.path / "node.toml").open("a") as file:
            file.write("require_secure_aggregation = false\n")
            file.write("report_small_classes = true\n")  # Otherwise the centre leaves those out.
    assert not sites.resume(model="vit", cache_dir="cache").result()["warnings"]
    for model in ("run", "sites/red/state/latest"):
        assert_same_models(sites.root / model, f"deployed/clear/finished/{model}")


def test_a_secure_private_deployment_goes_on_and_is_charged_nothing_twice(monkeypatch):
    sites = stored_sites(monkeypatch, "deployed/private/interrupted")
    state = sites.root / "sites/red/state"
    charges, entries = Ledger(state).charges(), list(read_audit(state))
    assert [charge["step"][:2] for charge in charges][-3:] == [["train", n] for n in (1, 2, 3)]
    assert events(sites.resume(model="vit", cache_dir="cache"), "train") == [1, 2, 3]
    assert Ledger(state).charges() == charges
    assert (now := list(read_audit(state)))[: len(entries)] == entries and None not in now
    assert scope_flwr.load(state / "latest", model="vit").classes == ["across", "down", "plain"]


@pytest.mark.parametrize("kind", ["clear", "private"])
def test_a_finished_deployments_files_open(kind):
    root = Path("deployed", kind, "finished")
    assert Bundle.open(root / "coordinator", "coordinator").sites() == SITES
    assert None not in (entries := list(read_audit(root / "sites/red/state")))
    assert entries[0]["run"][:8] in invoke("deploy", "audit", root / "sites/red")
    if kind == "private":
        assert Ledger(root / "sites/red/state").spent() >= 3.9
    else:
        assert list(Evaluation.read(root / "run/evaluation.json").sites) == SITES


def test_a_later_setting_says_what_a_stored_run_without_it_means(expected):
    then = expected["interface"]["settings"]["scope tuned"]
    later = [one for key, one in our_settings().items() if key not in then]
    assert [one.name for one in later if one.name not in ADDED_SETTINGS] == []
