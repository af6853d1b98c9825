import json

import numpy as np
import pytest

import scope_flwr
from scope_flwr.config import load_settings, resolve
from scope_flwr.config.library import names
from scope_flwr.config.unread import unread_warnings
from scope_flwr.errors import ScopeError
from scope_flwr.experiments.traffic import count_uploads
from scope_flwr.federation.exchanges import Exchanges
from scope_flwr.federation.plan import catalog_of, make_plan
from scope_flwr.report import write_report
from scope_flwr.simulation.run import simulate
from scope_flwr.store.folder import RunFolder
from scope_flwr.store.held_out_file import load_held_out
from tests.helpers import arguments, command, load_study, resume, same, tensors
from tests.methods.helpers import small, train

ON_VIT = {"network": "vit_adapters"}
CASES = [(name, {}) for name in names("methods")]
CASES += [(name, ON_VIT) for name in ("fedpall", "dualadapt", "arith")]
CASES += [("scope", {"protocol": "per_site"}), ("fedavg", {"recipe_of": "transfed"})]
CASES += [("transfed", {"late_sites": "1", "join_rounds": 2, "client_fraction": 0.5})]
CASES += [("arith", {"outer_optimizer": "adam", "outer_lr": 0.01})]
# These share their exchanges with another case, which is interrupted after every one of them.
ON_OTHERS_CLASSES = ("centralized", "fedbn", "fedper", "fedprox", "fish", "lora", "vanilla_t")
ON_OTHERS_CLASSES += ("dualadapt_oracle", "fedavg", "local")


class PowerCut(BaseException):
    pass


def every_model(folder):
    files = sorted(folder.path.glob("sites/*/model.safetensors"))
    return [tensors(folder), *(tensors(RunFolder(file.parent)) for file in files)]


@pytest.mark.parametrize(("method", "changes"), CASES, ids=str)
def test_run_resume_predict_export_and_cost(tiny, tmp_path, monkeypatch, method, changes):
    if resolve({"method": method} | changes).plans_steps:
        changes = changes | {"local_epochs": 1}  # Planned steps would take three times as long.
    unbroken = train(tiny, tmp_path / "unbroken", method, **changes)
    result = unbroken.result()

    do, fatal = Exchanges.do, set()
    is_cut_everywhere = method not in ON_OTHERS_CLASSES and not {"network", "protocol"} & {*changes}

    def once_after_each(self, index):
        do(self, index)
        is_cut = is_cut_everywhere or self._strategy.steps[index] == ("train", 2, 0)
        if is_cut and index not in fatal:  # The work is done, and then lost.
            fatal.add(index)
            raise PowerCut

    monkeypatch.setattr(Exchanges, "do", once_after_each)
    broken = RunFolder(tmp_path / "broken")
    with pytest.raises(PowerCut):
        train(tiny, broken.path, method, **changes)
    while broken.result() is None:
        try:
            resume(broken)
        except PowerCut:
            continue
    assert all(map(same, every_model(broken), every_model(unbroken)))
    assert broken.result()["test_accuracy"] == result["test_accuracy"]

    settings = resolve(small(tiny, method, **changes))
    with make_plan(settings, catalog_of(settings)) as plan:
        first = plan.split.clients[0]
        site = None if settings.protocol == "unseen" else first.name
        images = plan.images(first.test if site else plan.split.test)
        pixels = images.read(np.arange(len(images)))
    scope_flwr.export(unbroken.path, tmp_path / "export", site=site)
    found = scope_flwr.load(tmp_path / "export", adapt=True).predict(pixels)
    expected = load_held_out(unbroken.held_out).probabilities[: len(images)]
    np.testing.assert_allclose([list(p.probabilities.values()) for p in found], expected, atol=1e-4)

    uploads = count_uploads(settings, 3)
    largest = max(client["train"] for client in result["clients"].values())
    counted = sum(uploads.each_round.values()) + uploads.each_image * largest
    assert (
        counted >= result["upload_values"]
        if method.startswith("dualadapt")
        else counted == result["upload_values"]
    )


@pytest.mark.parametrize("method", ["fedpall", "dualadapt", "arith", "transfed"])
def test_it_learns_and_has_a_report(tiny, tmp_path, method):
    folder = train(tiny, tmp_path, method, comm=8, local_steps=10, color_jitter=0, crop_min_area=1)
    result = folder.result()
    assert max(result["test_accuracy"], result["validation"]["accuracy"]) > 0.85
    page = write_report(tmp_path)[0].read_text()
    assert "ELMA" not in page and ("Held-out accuracy" in page) == (method == "arith")


def test_sampled_rounds_give_every_site_a_turn(tiny, tmp_path):
    folder = train(tiny, tmp_path, "fedper", num_clients=7, client_fraction=0.3, comm=4)
    drawn = [list(event["sites"]) for event in folder.events() if event["event"] == "train"]
    assert list(map(len, drawn)) == [2] * 4 and len({s for own in drawn for s in own}) == 7
    assert folder.result()["selected_round"] == 4


def test_a_setting_that_nothing_reads_is_named():
    given = {"method": "fedpall", "elma_temp": 1, "num_clients": 5, "kl_weight": 1, "inv_temp": 2}
    (warning,) = unread_warnings(given, resolve(given))
    assert warning.endswith("nothing reads elma_temp, num_clients.")


def test_a_method_with_no_global_model_asks_for_a_site(tiny, tmp_path):
    train(tiny, tmp_path, "fedbn", comm=1)
    with pytest.raises(ScopeError, match="--site"):
        scope_flwr.load(tmp_path)
    with pytest.raises(ScopeError, match="Did you mean 'grey'"):
        scope_flwr.load(tmp_path, site="gray")


def test_a_pretrained_resnet_predicts_without_its_download(tiny, tmp_path, monkeypatch):
    changes = {"network": "resnet", "model": "timm/resnet18.a1_in1k", "lr": 1e-3, "comm": 1}
    folder = train(tiny, tmp_path, "arith", local_steps=1, **changes)
    assert len(folder.result()["backbone_fingerprint"]) == 64
    monkeypatch.setattr("scope_flwr.models.encoders.find_weights", None)
    assert len(scope_flwr.load(tmp_path).predict(f"{tiny['dataset']}/grey/plain")) == 6


def test_a_studys_baselines_follow_its_method_and_protocols_do_not_mix():
    rows = load_study(["method=fedavg,fedpall,fedbn", "kl_weight=0,1"]).rows
    assert [row.settings.method for row in rows] == ["fedavg", "fedpall", "fedpall", "fedbn"]
    assert {(r.settings.network, r.settings.protocol, r.settings.lr) for r in rows} == {
        ("cnn", "per_site", rows[1].settings.lr)
    }
    equal = load_study(["method=scope,fedpall", "protocol=per_site"]).rows
    assert {(row.settings.network, row.settings.comm) for row in equal} == {("vit_adapters", 6)}
    with pytest.raises(ScopeError, match="two protocols"):
        load_study(["method=scope,fedpall"])
    with pytest.raises(ScopeError, match="takes network=focalnet"):
        resolve({"method": "transfed", "network": "cnn"})


@pytest.mark.parametrize("method", names("methods"))
def test_both_recipes_resolve_and_survive_being_stored(method):
    for recipe in ("tuned", "paper"):
        settings = resolve({"method": method, "recipe": recipe})
        assert resolve(settings.as_dict()) == settings


@pytest.mark.slow
@pytest.mark.flower
@pytest.mark.parametrize(
    ("methods", "columns"),
    [("fedpall,transfed", 4), ("dualadapt,source_only", 3), ("arith,fish,fedga", 1)],
)
def test_a_study_on_flower_gives_the_plain_loops_tensors(tiny, tmp_path, methods, columns):
    words = {"method": methods, "comm": 2, "network": "focalnet", "network_width": 8}
    words |= {"dataset": tiny["dataset"], "image_size": 16, "output_dir": tmp_path / "study"}
    words |= {1: {"test_domain": "grey"}, 3: {"source_domain": "grey"}}.get(columns, {})
    done = command("benchmark", *arguments(words))
    assert done.returncode == 0, done.stdout + done.stderr
    summary = json.loads((tmp_path / "study/summary.json").read_text())
    assert len(summary["domains"]) == columns and len(summary["rows"]) == methods.count(",") + 1
    for row in summary["rows"]:
        found = RunFolder(tmp_path / "study" / row["runs"][0]["folder"])
        place = f"output_dir={tmp_path / found.path.name}"
        expected = simulate(load_settings([str(found.settings), place]))
        assert all(map(same, every_model(found), every_model(expected)))
        assert row["complete"]
        assert row["mean_accuracy"] == pytest.approx(expected.result()["test_accuracy"])
    assert methods.rpartition(",")[2] in write_report(tmp_path / "study")[0].read_text()
