"""The head from the class names, alone and as the start of the closed-form one."""

import shutil

import numpy as np
import pytest
import torch

import scope_flwr
from scope_flwr.algorithms import ridge, text_prior
from scope_flwr.config import resolve
from scope_flwr.config.descriptions import sentences
from scope_flwr.errors import ScopeError
from scope_flwr.federation.plan import check_backbone
from scope_flwr.models.backbone import load_backbone
from scope_flwr.models.backbones import text_tower
from scope_flwr.simulation.run import simulate
from tests.helpers import tensors
from tests.methods.helpers import listen
from tests.models.helpers import tokenizer, transformers_model, write_with_text

NAMES = ["an image of an across.", "an image of a down.", "an image of a plain."]


@pytest.fixture(scope="module")
def siglip(tmp_path_factory):
    return str(write_with_text(tmp_path_factory.mktemp("text") / "siglip", "siglip"))


def padded(texts):
    rows = [tokenizer().encode(text).ids for text in texts]
    return torch.tensor([row + [1] * (12 - len(row)) for row in rows])


@pytest.mark.parametrize("kind", ["clip", "siglip", "siglip2"])
def test_the_tower_gives_transformers_embeddings(tmp_path, kind):
    tower = load_backbone(str(write_with_text(tmp_path / kind, kind)), 24).text
    model, texts = transformers_model(kind), ["flat", "an image of stripes"]
    with torch.no_grad():
        unit = torch.nn.functional.normalize(model.get_text_features(padded(texts)).pooler_output)
        expected = torch.cat([unit, unit.sum(0, keepdim=True) / unit.sum(0).norm()])
        expected *= model.logit_scale.exp()
    found = tower.class_weights([["Flat"], texts[1:], texts])
    np.testing.assert_allclose(found, expected, atol=1e-5)


def test_zero_shot_gives_the_models_own_answers_and_uploads_no_array(tiny, tmp_path, monkeypatch):
    folder, heard = write_with_text(tmp_path / "clip", "clip"), listen(monkeypatch)
    settings = {"method": "zero_shot", "model": str(folder), "image_size": 24}
    settings |= {key: tiny[key] for key in ("dataset", "test_domain", "device")}
    done = simulate(resolve(settings | {"output_dir": tmp_path / "run"}))
    assert heard and not any(reply.values for _, _, reply in heard)
    assert done.result()["validation"]

    (folder / "tokenizer.json").unlink()  # prediction needs no text
    images = np.random.default_rng(0).integers(0, 256, (4, 24, 24, 3), dtype=np.uint8)
    found = scope_flwr.load(done.path, adapt=False).predict(images)
    backbone = load_backbone(str(folder), 24)
    pixels = ((images / 255 - backbone.mean) / backbone.std).transpose(0, 3, 1, 2)
    with torch.no_grad():
        logits = transformers_model("clip")(padded(NAMES), torch.tensor(pixels).float())
    answers = [list(one.probabilities.values()) for one in found]
    np.testing.assert_allclose(answers, logits.logits_per_image.softmax(dim=1), atol=1e-4)


def head(tiny, folder, method, model, **changes):
    settings = {"method": method, "model": model, "output_dir": folder, "image_size": 24}
    settings |= {key: tiny[key] for key in ("dataset", "test_domain", "device")}
    return tensors(simulate(resolve(settings | changes)))["shared/head.weight"]


def test_a_description_replaces_a_name_and_is_kept_with_the_run(tiny, siglip, tmp_path):
    (file := tmp_path / "classes.yaml").write_text("down: [stripes, 'an image of stripes']\n")
    named = head(tiny, tmp_path / "named", "zero_shot", siglip)
    described = head(tiny, tmp_path / "described", "zero_shot", siglip, class_descriptions=file)
    assert np.isclose(named, described, atol=1e-6).all(axis=1).tolist() == [True, False, True]
    settings = resolve({"class_descriptions": file})
    file.unlink()
    assert resolve(settings.as_dict()) == settings
    assert sentences(settings.class_descriptions, ["Alarm_Clock", "down"]) == [
        ["an image of an alarm clock."],
        ["stripes", "an image of stripes"],
    ]


def test_the_closed_form_head_starts_from_the_names_unless_told_not_to(tiny, siglip, tmp_path):
    plain = head(tiny, tmp_path / "plain", "frozen", siglip, text_prior=False)
    # A random tower is borne out under one order of the words at least, as the orders cancel.
    words = ["stripes", "flat", "image"]
    orders = [
        dict(zip(("across", "down", "plain"), np.roll(words, n).tolist(), strict=True))
        for n in range(3)
    ]
    heads = (
        head(tiny, tmp_path / str(n), "frozen", siglip, class_descriptions=order)
        for n, order in enumerate(orders)
    )
    assert any(np.abs(one - plain).max() > 0.1 * np.abs(plain).max() for one in heads)


def test_training_goes_on_from_the_text_head(tiny, siglip, tmp_path):
    start = head(tiny, tmp_path / "start", "zero_shot", siglip)
    changes = {"head_init": "text", "comm": 1, "head_lr_scale": 0}
    assert np.array_equal(head(tiny, tmp_path / "on", "scope", siglip, **changes), start)


def problem(images):
    rng = np.random.default_rng(0)
    centres, labels = rng.normal(size=(4, 64)), np.arange(images) % 4
    features = 3 + centres[labels] + 2 * rng.normal(size=(images, 64))
    return centres, features, labels


def sums(features, labels):
    return [ridge.statistics(features[n::2], labels[n::2], np.ones(4)) for n in range(2)]


def test_the_prior_is_the_least_squares_fit_of_one_scale_and_the_biases():
    centres, features, labels = problem(20)
    scores = features @ (centres - centres.mean(axis=0)).T
    design = np.column_stack([scores.ravel(), np.tile(np.eye(4), (20, 1))])
    expected = design @ np.linalg.lstsq(design, np.eye(4)[labels].ravel())[0]
    prior = text_prior.fitted(sums(features, labels), centres)
    np.testing.assert_allclose((features @ prior[:-1] + prior[-1]).ravel(), expected, atol=1e-9)


def test_true_names_help_with_few_images_and_false_ones_do_no_harm():
    centres, features, labels = problem(2000)
    parts = sums(features[:4], labels[:4])

    def accuracy(weight, bias):
        return np.mean((features @ weight.T + bias).argmax(axis=1) == labels)

    plain = accuracy(*ridge.solve(parts))
    assert accuracy(*text_prior.solve(parts, centres)) > plain + 0.15
    for useless in (-centres, np.ones_like(centres)):
        assert accuracy(*text_prior.solve(parts, useless)) == pytest.approx(plain, abs=0.01)


@pytest.mark.parametrize(
    ("descriptions", "message"),
    [
        ({"dwon": "stripes"}, "Did you mean 'down'"),
        ({"down": "flat " * 20}, "has 22 tokens, and the text tower takes 12"),
        ({"down": "unheard", "plain": "unknown"}, "'down' and 'plain' as the same words"),
        ({"down": ""}, "give down a sentence"),
        ("absent.yaml", "Cannot read"),
    ],
)
def test_bad_descriptions_are_refused(tiny, siglip, tmp_path, descriptions, message):
    with pytest.raises(ScopeError, match=message):
        head(tiny, tmp_path, "zero_shot", siglip, class_descriptions=descriptions)


def test_what_is_missing_is_named_before_a_run(tiny, siglip, tmp_path, monkeypatch, caplog):
    def check(model, **changes):
        return check_backbone(resolve({"model": str(model), "image_size": 24} | changes))

    for changes in ({"method": "zero_shot"}, {"class_descriptions": {"down": "stripes"}}):
        with pytest.raises(ScopeError, match="has no text tower"):
            check(tiny["model"], **changes)
    with pytest.raises(ScopeError, match="has no text tower"):
        check(siglip, method="zero_shot", backbone_pooling="mean")
    bare = shutil.copytree(siglip, tmp_path / "bare", ignore=shutil.ignore_patterns("tokenizer*"))
    with pytest.raises(ScopeError, match=r"needs a tokenizer\.json"):
        check(bare, method="zero_shot")
    assert check(bare) and "does without the class names" in caplog.text
    half = shutil.copytree(siglip, tmp_path / "half", ignore=shutil.ignore_patterns("tokenizer_c*"))
    with pytest.raises(ScopeError, match=r"needs a tokenizer_config\.json"):
        check(half)
    monkeypatch.setattr(text_tower, "find_spec", lambda name: None)
    with pytest.raises(ScopeError, match=r"pip install .tokenizers"):
        check(siglip)
    assert check(siglip, text_prior=False)
