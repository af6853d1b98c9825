"""An answer is not spoiled by the other images of its call, and the user is told what adapted."""

import json
import re
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image
from rich.console import Console
from typer.testing import CliRunner

import scope_flwr
from scope_flwr.adaptation.whole_site import adapted
from scope_flwr.algorithms import centring
from scope_flwr.algorithms.correction import Correction, odds_to_leave, spared
from scope_flwr.api.progress import show_result
from scope_flwr.cli.main import app
from scope_flwr.config import resolve
from scope_flwr.inference.answers import SiteImages
from scope_flwr.inference.model import Model
from scope_flwr.inference.onnx_graph import _Correction
from scope_flwr.report import write_report
from scope_flwr.store.model_file import load_model
from scope_flwr.training.batches import Images
from scope_flwr.training.runtime import backbone_of

WIDTH, DRAWS = 128, 6  # the width is the tiny ViT's
STRONG, WEAK = 2.5, 1.0  # how far a class's mean lies from the middle, in deviations


def draw(counts, style, apart, seed):
    """A style moves all features alike, and towards class 0 if it is positive."""
    labels = np.repeat(np.arange(len(counts)), counts)
    shift = np.r_[2.5 * style, np.zeros(7), np.full(WIDTH - 8, abs(style))]
    noise = np.random.default_rng(seed).normal(size=(len(labels), WIDTH))
    return (apart * np.eye(len(counts), WIDTH)[labels] + noise + shift).astype("f4"), labels


@pytest.fixture(scope="module")
def model_of(tiny, finished):
    """A classifier whose head and centre are those of the drawn features at their source."""
    settings, trained = resolve(tiny), load_model(finished.model)[0]

    def model_of(classes, apart):
        sums = centring.class_sums(*draw([300] * classes, 0, apart, 99), classes)
        centre = centring.Centre.of([centring.centred_sums(sums, np.zeros(WIDTH))], 1)[0]
        weight = (apart * np.eye(classes, WIDTH)).astype("f4")
        shared = trained.shared | {"head.weight": weight, "head.bias": np.zeros(classes, "f4")}
        model = replace(trained, shared=shared, centre=centre, calibration=None, library=[])
        return Model(model, list(map(str, range(classes))), settings, backbone_of(settings))

    return model_of


def adapted_to(model, features):
    site = SiteImages(Images(None, *[np.arange(len(features))] * 2))
    site.keep(model, features)
    return adapted(model, site).model


def gain(model, given, features, labels):
    """The change in accuracy on `features`, from the head alone, after adapting to `given`."""
    fitted = model if given is None else adapted_to(model, given)
    answers, alone = fitted.probabilities(features).argmax(axis=1), model.logits(features).argmax(1)
    return np.mean(answers == labels) - np.mean(alone == labels)


@pytest.mark.parametrize("apart", [STRONG, WEAK])
def test_no_ordinary_call_changes_an_answer(model_of, apart):
    default, gains = model_of(4, apart), []
    kinds = [*(60 * np.eye(4, dtype=int)), [30, 30, 0, 0], [3, 40, 40, 40], [2, 1, 1, 1], [15] * 4]
    for counts in kinds:
        for styles in ([1], [-1], [0], [1, -1, 0]):
            sites = [draw(counts, style, apart, n) for n, style in enumerate(styles)]
            features, labels = map(np.concatenate, zip(*sites, strict=True))
            assert gain(default, None, features, labels) == 0
            gains.append(gain(default, features, features, labels))
    assert min(gains) < -0.02  # so these calls are ones that adapting would spoil


@pytest.mark.parametrize(("classes", "apart"), [(2, STRONG), (2, WEAK), (4, STRONG)])
@pytest.mark.parametrize("style", [1, 0.3, 0, -1])
def test_a_whole_sites_rare_class_keeps_its_recall(model_of, classes, apart, style):
    site = model_of(classes, apart)
    rare = draw([300] + [0] * (classes - 1), style, apart, 50)
    calls = (draw([5] + [100] * (classes - 1), style, apart, seed)[0] for seed in range(DRAWS))
    assert np.mean([gain(site, given, *rare) for given in calls]) >= -0.02


@pytest.mark.parametrize("classes", [2, 4])
def test_a_whole_site_gains(model_of, classes):
    features, labels = draw([100] * classes, 1, STRONG, 0)
    site = model_of(classes, STRONG)
    assert gain(site, features, features, labels) > 0.1


def test_an_answer_leaves_a_rare_class_only_at_long_odds():
    assert odds_to_leave(np.array([10, 35, 55]), kappa=0.6).tolist() == [10, 0, 0]
    assert odds_to_leave(np.array([10, 35, 55]), kappa=0.1).tolist() == [10, 10, 0]
    assert odds_to_leave(np.array([52, 48]), kappa=0.6).tolist() == [4, 4]
    answers = np.array([[0.1, 0.9, 0], [0.05, 0.95, 0], [0.55, 0.45, 0]])
    found = spared(answers, answers, np.array([0, 0, 1]), np.array([10, 0, 0]))
    np.testing.assert_array_equal(found, [[0.9, 0.1, 0], answers[1], answers[2]])


def test_the_onnx_graph_spares_the_same_answers(model_of):
    site, (features, _) = (
        model_of(4, WEAK),
        draw([5, 90, 90, 90], 1, WEAK, 0),
    )
    fitted = adapted_to(site, features)
    logits = fitted.logits(features)
    guarded = replace(fitted.trained.correction, odds=np.float32([10, 0, 4, 0]))
    stored = Correction(
        guarded.offset, guarded.centre, guarded.bank, guarded.answers, guarded.share
    )
    wanted = [correction.apply(features, logits) for correction in (guarded, stored)]
    assert (wanted[0].argmax(axis=1) != wanted[1].argmax(axis=1)).sum() > 10
    for correction, answers in zip((guarded, stored), wanted, strict=True):
        found = _Correction(correction)(torch.tensor(features), torch.tensor(logits))
        np.testing.assert_allclose(found.softmax(dim=1), answers, atol=1e-4)


def test_an_image_gets_the_same_answer_in_any_call(finished, tiny):
    model, site = scope_flwr.load(finished.path), scope_flwr.load(finished.path, adapt=True)
    together, as_site = model.predict(tiny["dataset"]), site.predict(tiny["dataset"])
    for answer in together[::25]:
        (alone,) = model.predict(answer.path)
        assert alone.probabilities == pytest.approx(answer.probabilities, abs=1e-5)
    assert not together[0].adapted and "adapt=True" in together[0].adaptation
    assert as_site[0].adapted and "whole site" in as_site[0].adaptation
    assert as_site[0].probabilities != together[0].probabilities


@pytest.mark.parametrize("command", ["predict", "evaluate"])
def test_the_commands_say_whether_they_adapted(finished, tiny, command):
    words = [command, str(finished.path), f"{tiny['dataset']}/grey"]
    for options, said in [([], "Not adapted"), (["--adapt"], "Adapted by the blend")]:
        assert said in CliRunner().invoke(app, words + options, catch_exceptions=False).output


@pytest.fixture(scope="module")
def striped(run, tiny, tmp_path_factory):
    """A run whose held-out images all have faint stripes, which look like one class."""
    data = shutil.copytree(tiny["dataset"], tmp_path_factory.mktemp("striped") / "data")
    for path in (data / "grey").rglob("*.png"):
        pixels = np.array(Image.open(path))
        pixels[::2] += 60
        Image.fromarray(pixels).save(path)
    return run(dataset=str(data), comm=1), data / "grey"


def test_a_held_out_score_is_shown_with_and_without_adapting(striped):
    folder, images = striped
    result = folder.result()
    adapted, alone = result["test_accuracy"], result["test_accuracy_unadapted"]
    assert adapted > alone and result["test_adaptation"]["adapted"]
    plain, both = (scope_flwr.evaluate(folder.path, images, adapt=own) for own in (False, True))
    assert plain["by_image"]["accuracy"]["value"] == alone and plain["unadapted"] is None
    assert both["by_image"]["accuracy"]["value"] == adapted
    assert both["counts"]["unadapted"]["confusion"] == plain["counts"]["by_image"]["confusion"]
    assert both["adaptation"]["adapted"] and not plain["adaptation"]["adapted"]
    show_result(folder, result, out := Console(record=True, width=120))
    for shown in (out.export_text(), write_report(folder.path)[0].read_text()):
        assert f"{alone:.1%} without adapting" in shown and f"{adapted:.1%}" in shown


def test_a_card_leads_with_the_score_of_what_it_holds(striped, tmp_path):
    folder, images = striped
    result = folder.result()
    adapted, alone = (f"{result[key]:.1%}" for key in ("test_accuracy", "test_accuracy_unadapted"))

    def card(model, name, **options):
        return (scope_flwr.export(model, tmp_path / name, **options) / "model_card.md").read_text()

    def first_score(text):
        return re.search(r"[\d.]+%", text.partition("##")[0])

    plain = card(folder.path, "plain")
    assert first_score(plain)[0] == alone and f"whole site | {adapted}" in plain
    assert first_score(card(folder.path, "adapted", adapt=images))[0] == adapted
    unlabelled = shutil.copytree(images / "down", tmp_path / "images")
    assert not first_score(card(folder.path, "unlabelled", adapt=unlabelled))
    # An earlier release recorded only the adapted score.
    old = shutil.copytree(folder.path, tmp_path / "old")
    kept = {key: value for key, value in result.items() if "adapt" not in key}
    (old / "result.json").write_text(json.dumps(kept))
    assert not first_score(card(old, "of old"))
