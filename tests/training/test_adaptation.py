import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy.special import softmax
from typer.testing import CliRunner

import scope_flwr
from scope_flwr.adaptation.blending import Blending, Library
from scope_flwr.adaptation.whole_site import adapted
from scope_flwr.algorithms.correction import accepted, evenness, fit_correction
from scope_flwr.cli.main import app
from scope_flwr.config import resolve
from scope_flwr.errors import ScopeError
from scope_flwr.inference.answers import SiteImages
from scope_flwr.inference.model import Model
from scope_flwr.metrics.predictions import Predictions
from scope_flwr.store.model_file import Source, load_model
from scope_flwr.training.batches import Images
from scope_flwr.training.runtime import backbone_of
from tests.helpers import picture, random_network

LONG_TAIL = [0.55, 0.25, 0.11, 0.06, 0.03]


def site_of(tiny, folder, **changes):
    backbone = backbone_of(resolve(tiny))
    trained = load_model(folder.model)[0]
    return Model(trained, list("abc"), resolve(tiny | changes), backbone)


def pictures(domain, count=24):
    rng = np.random.default_rng(1)
    pixels = np.stack([picture(domain, number % 3, rng) for number in range(count)])
    return Images(pixels, np.arange(count), np.arange(count) % 3)


@pytest.fixture(scope="module")
def tinted(run):
    """The domains differ in their tint alone, which the default policy would hide."""
    return run(augment="basic")


def test_a_blend_acts_only_if_a_share_passes_the_margin(tiny, tinted):
    blending, images = Blending(), SiteImages(pictures("blue"))
    blending.fit(site_of(tiny, tinted), images)
    lead = 3 * max(max(shares.values()) for shares in blending.weights.values()) - 1
    for margin, acts in ((0.9 * lead, True), (1.1 * lead, False)):
        model, blending = site_of(tiny, tinted, blend_margin=margin), Blending()
        assert (blending.fit(model, images) is not model) == acts and blending.weights


def test_released_trunks_are_blended_whatever_the_margin(tiny, run):
    both = {"ttablend_target": "both", "release_private_trunk": True, "blend_margin": 9}
    model = site_of(tiny, run(comm=1, **both), **both)
    assert Blending().fit(model, SiteImages(pictures("blue"))) is not model


@pytest.mark.parametrize("scope", ["batch", "target"])
@pytest.mark.parametrize("domain", ["blue", "green", "red"])
def test_the_source_that_a_batch_comes_from_weighs_most(tiny, tinted, domain, scope):
    blending = Blending()
    blending.fit(site_of(tiny, tinted, tta_scope=scope), SiteImages(pictures(domain)))
    blend = blending.weights
    assert list(blend) == [3, 5]
    for weights in blend.values():
        assert max(weights, key=weights.get) == domain and sum(weights.values()) == pytest.approx(1)


def test_a_sharp_blend_is_that_sources_own_model(tiny, tinted):
    sharp, plain = (site_of(tiny, tinted, **own) for own in ({"inv_temp": 1e5}, {"inv_temp": 0}))
    images = pictures("red")
    site = SiteImages(images)
    found, averaged = (site.features(Blending().fit(model, site)) for model in (sharp, plain))
    red = plain.with_arrays(next(s.adapters for s in plain.trained.library if s.name == "red"))
    np.testing.assert_allclose(found, red.features(images), atol=1e-5)
    assert np.abs(found - averaged).max() > 1e-3


def test_the_blending_weights_by_hand(tiny):
    settings = resolve(tiny | {"adapter_blocks": "none"})
    moments = [([1, 0], [1, 4]), ([0, 1], [1, 1])]
    sources = [
        Source("", 1, {}, {"mean": np.float32([mean]), "var": np.float32([var])})
        for mean, var in moments
    ]
    layout, batch = random_network(settings).vit.layout, torch.tensor([[[6.0, 0], [0, 16]]])
    for changes, cosines in [
        ({}, [3 / 5, 8 / 73**0.5]),
        ({"normalize_features": False}, [3 / 73**0.5, 8 / 73**0.5]),
        ({"batch_agg_type": "post_similarity"}, [0.5, 0.5]),
    ]:
        library = Library(sources, layout, settings.replace(**changes), batch.device)
        torch.testing.assert_close(library.weights(batch), (2 * torch.tensor([cosines])).softmax(1))


@pytest.mark.parametrize("scope", ["batch", "target"])
def test_the_blocks_below_the_first_shared_adapter_run_once(tiny, finished, scope):
    site, calls = site_of(tiny, finished, tta_scope=scope), []
    hooks = [
        block.norm1.register_forward_hook(lambda *_, number=number: calls.append(number))
        for number, block in enumerate(site.backbone.vit.blocks, 1)
    ]
    adapted(site, SiteImages(pictures("grey"))).all()
    for hook in hooks:
        hook.remove()
    assert calls == [1, 2, 3, 4, 5, 3, 4, 5, 6]


def shifted_site(mix, tilt=1.0, seed=0):
    """Clustered features, and noisy logits that are tilted towards class 0."""
    rng = np.random.default_rng(seed)
    labels = rng.choice(len(mix), 600, p=mix)
    features = np.eye(len(mix), 16)[labels] + rng.normal(0, 0.3, (600, 16))
    logits = 2 * np.eye(len(mix))[labels] + rng.normal(0, 1, (600, len(mix)))
    logits[:, 0] += tilt
    return features, logits, labels


@pytest.mark.parametrize(
    "mix",
    [[0.2] * 5, [0.03, 0.45, 0.45, 0.04, 0.03], [0, 1, 0, 0, 0], [0.97, 0.03]],
    ids=["even", "two classes", "one class", "97 to 3"],
)
def test_the_correction_helps_whatever_the_class_mix(mix):
    features, logits, labels = shifted_site(mix)
    answers = fit_correction(features[:300], logits[:300]).apply(features, logits)
    np.testing.assert_allclose(answers.sum(axis=1), 1, atol=1e-5)
    for part in (np.s_[:300], np.s_[300:]):  # the images that it saw, and new ones
        before, after = ((own.argmax(1) == labels)[part].mean() for own in (logits, answers))
        assert after >= before


@pytest.mark.parametrize("tilt", [-0.5, 0, 0.5])
@pytest.mark.parametrize(
    "mix",
    [[0.97, 0.03], [0.9, 0.1], [0.8, 0.2], [0.03, 0.97], [0.1, 0.9], [0.2, 0.8], LONG_TAIL],
    ids=str,
)
def test_the_correction_spares_the_rare_class(mix, tilt):
    changes = []
    for seed in range(4):
        features, logits, labels = shifted_site(mix, tilt, seed)
        before = Predictions([""] * len(mix), labels, softmax(logits, axis=1))
        answers = fit_correction(features, logits).apply(features, logits)
        after = Predictions(before.classes, labels, answers)
        rare = int(np.argmin(mix))
        changes.append(
            [
                after.recalls[rare].value - before.recalls[rare].value,
                after.balanced_accuracy - before.balanced_accuracy,
            ]
        )
    recall, balanced = np.mean(changes, axis=0)
    assert recall >= -0.02 and balanced >= -0.005


def test_an_answer_never_moves_to_a_much_commoner_class():
    plain = np.array([[0.4, 0.6, 0], [0.6, 0.4, 0], [0, 0.4, 0.6], [0, 0.4, 0.6]])
    proposed = np.array([[1, 0, 0], [0.2, 0.8, 0], [0, 0.7, 0.3], [0, 0.9, 0.1]])
    # Class 1 is twice as common as class 2, so it must be proposed four times as strongly.
    found = accepted(plain, proposed, np.array([99, 19, 9]))
    np.testing.assert_array_equal(found, [plain[0], [0.4, 0.6, 0], plain[2], [0, 0.6, 0.4]])


def test_the_offset_is_found_only_where_the_classes_are_even():
    offset = fit_correction(*shifted_site([0.2] * 5)[:2]).offset
    assert offset[0] - offset[1:].mean() == pytest.approx(0.7, abs=0.3)  # of a tilt of 1
    assert not fit_correction(*shifted_site([0, 1, 0, 0, 0])[:2]).offset.any()
    assert [evenness(np.array(counts)) for counts in ([9, 0, 0], [4, 4, 0], [2, 2, 2])] == [
        0,
        0.5,
        1,
    ]


def test_neighbours_count_only_where_they_agree():
    features, logits, _ = shifted_site([0.2] * 5, tilt=0)
    unrelated = np.random.default_rng(1).permutation(features)
    assert fit_correction(features, logits).share > 0.5
    assert fit_correction(unrelated, logits).share == 0


def test_the_correction_is_on_by_default_and_leaves_a_few_images_alone(tiny, finished):
    on, off = (site_of(tiny, finished, tta_correction=own) for own in (True, False))
    for count, differs in [(1, False), (39, False), (60, True)]:
        answers = [
            adapted(model, SiteImages(pictures("grey", count))).all()[1] for model in (on, off)
        ]
        assert np.array_equal(*answers) != differs


def exported(*words):
    CliRunner().invoke(app, ["export", *map(str, words)], catch_exceptions=False)


def table(predictor, images):
    return np.array([list(own.probabilities.values()) for own in predictor.predict(images)])


def test_an_export_stands_alone(run, tiny, tmp_path):
    model = shutil.copytree(tiny["model"], tmp_path / "vit")
    folder, images = run(model=str(model), comm=1), pictures("grey", 60).pixels
    expected = table(scope_flwr.load(folder.path), images)
    exported(folder.path, tmp_path / "whole")
    exported(folder.path, tmp_path / "lean", "--no-library")
    with pytest.raises(ScopeError, match="never overwrites"):
        exported(folder.path, tmp_path / "whole")
    shutil.rmtree(model)
    shutil.rmtree(folder.path)
    moved = shutil.move(tmp_path / "whole", tmp_path / "moved")
    np.testing.assert_array_equal(table(scope_flwr.load(moved), images), expected)
    assert load_model(tmp_path / "lean/model.safetensors")[0].library == []
    np.testing.assert_allclose(
        table(scope_flwr.load(tmp_path / "lean"), images), expected, atol=0.1
    )
    assert str(tmp_path).encode() not in Path(moved, "model.safetensors").read_bytes()


@pytest.mark.parametrize(
    "changes", [{}, {"ttablend_target": "both", "release_private_trunk": True}]
)
def test_a_model_adapted_once_no_longer_depends_on_the_batch(run, tiny, tmp_path, changes):
    folder, site = run(**changes), Path(tiny["dataset"])
    exported(folder.path, tmp_path / "out", "--adapt", site)
    frozen, live = scope_flwr.load(tmp_path / "out"), scope_flwr.load(folder.path, adapt=True)
    np.testing.assert_allclose(table(frozen, site), table(live, site), atol=1e-5)
    new = pictures("grey", 50).pixels
    alone = np.concatenate([table(frozen, image) for image in new[:9]])
    np.testing.assert_allclose(alone, table(frozen, new)[:9], rtol=1e-3)
    assert not np.allclose(table(live, new[0]), table(live, new)[:1], rtol=1e-3, atol=0)
