import numpy as np
import pytest
import torch
from scipy.special import softmax

import scope_flwr
from scope_flwr.algorithms import centring, ridge
from scope_flwr.algorithms.correction import fit_correction
from scope_flwr.config import resolve
from scope_flwr.federation.plan import catalog_of, make_plan
from scope_flwr.metrics.predictions import Predictions
from scope_flwr.store.model_file import load_model
from scope_flwr.strategies.selection import Selection, Snapshot
from scope_flwr.training.batches import Images
from scope_flwr.training.centring import SiteCentring
from scope_flwr.training.learner import Learner
from scope_flwr.training.runtime import backbone_of
from tests.helpers import same, tensors

WIDTH = 32


def draw(mix, style, seed, count=600):
    """Classes 3.5 deviations apart. A style moves all features alike, and towards class 0."""
    rng = np.random.default_rng(seed)
    labels = rng.choice(len(mix), count, p=mix)
    shift = style * np.r_[2.5, np.zeros(7), np.ones(WIDTH - 8)]
    return 2.5 * np.eye(len(mix), WIDTH)[labels] + rng.normal(size=(count, WIDTH)) + shift, labels


def source(classes):
    """A centre, and the head that is best at the source."""
    features, labels = draw([1 / classes] * classes, 0, seed=99, count=2000)
    sums = centring.centred_sums(centring.class_sums(features, labels, classes), np.zeros(WIDTH))
    return centring.Centre.of([sums], 1)[0], 2.5 * np.eye(classes, WIDTH)


def before_and_after(mix, style, seed):
    (centre, head), (features, labels) = source(len(mix)), draw(mix, style, seed)
    taken = head @ centre.shift(features, head)
    logits = features @ head.T - taken
    answers = (
        softmax(features @ head.T, 1),
        fit_correction(features, logits, uncentre=taken).apply(features, logits),
    )
    return [Predictions([""] * len(mix), labels, own) for own in answers]


def test_a_labelled_sites_shift_by_hand():
    means = np.array([[0.0, 0], [10, 0]])
    features, labels = np.array([[1.0, 2], [1, 4], [1, 3], [13, 1]]), np.array([0, 0, 0, 1])
    sums = centring.class_sums(features, labels, 2)
    np.testing.assert_allclose(centring.site_shift(sums, means), [2, 2])  # of (1, 3) and (3, 1)
    np.testing.assert_allclose(centring.shifts_from_others(features, labels, means)[3], [1, 3])
    one_class = centring.class_sums(features[:3], labels[:3], 2)
    assert not centring.site_shift(one_class, means).any()


def test_the_centre_is_that_of_the_average_site():
    sites = [draw([0.7, 0.3], 1, 0), draw([0.2, 0.8], -1, 1)]
    sums = [centring.class_sums(*site, 2) for site in sites]
    shifts = [centring.site_shift(own, centring.class_means(sums)) for own in sums]
    centre, mean_shift = centring.Centre.of(list(map(centring.centred_sums, sums, shifts)), 2)
    means = [np.stack([z[y == label].mean(axis=0) for label in (0, 1)]) for z, y in sites]
    np.testing.assert_allclose(centre.means, np.mean(means, axis=0), atol=1e-5)
    scatter = sum(np.square(z - own[y]).sum() for (z, y), own in zip(sites, means, strict=True))
    assert centre.variance[0] == pytest.approx(scatter / 1196)
    assert centre.variance[0] == pytest.approx(WIDTH, rel=0.05)  # so the styles are gone
    np.testing.assert_allclose(mean_shift, np.mean(shifts, axis=0), atol=1e-6)


def test_the_heads_sums_give_the_frozen_features_centre():
    features, labels = draw([0.8, 0.2], 1, 0)
    sums = ridge.statistics(features, labels, ridge.class_weights(np.bincount(labels)))
    centre, shift = centring.Centre.of([centring.from_head_sums([sums])], 1)
    own = [features[labels == label] for label in (0, 1)]
    np.testing.assert_allclose(centre.means, [z.mean(axis=0) for z in own], atol=1e-5)
    assert centre.variance[0] == pytest.approx(np.mean([z.var(axis=0).sum() for z in own]), 0.01)
    assert not shift.any()


@pytest.mark.parametrize("classes", [2, 4])
def test_a_new_style_is_removed(classes):
    before, after = before_and_after([1 / classes] * classes, 1, 0)
    assert after.balanced_accuracy > before.balanced_accuracy + 0.1 and after.ece < before.ece


@pytest.mark.parametrize("style", [0, 0.2, 1])
@pytest.mark.parametrize(
    "mix",
    [*([p, 1 - p] for p in (0.03, 0.1, 0.2, 0.8, 0.9, 0.97)), [0.55, 0.25, 0.11, 0.06, 0.03]],
    ids=str,
)
def test_adaptation_does_no_harm(mix, style):
    rare, changes = int(np.argmin(mix)), []
    for seed in range(4):
        # Half the styles favour the common class, and half disfavour it.
        before, after = before_and_after(mix, style * (-1) ** seed, seed)
        recall = after.recalls[rare].value - before.recalls[rare].value
        balanced = after.balanced_accuracy - before.balanced_accuracy
        changes.append([recall, balanced, after.ece - before.ece])
    recall, balanced, calibration = np.mean(changes, axis=0)
    assert recall >= -0.02 and balanced >= -0.005
    # Under a strong style a skewed site gains accuracy, but its answers lean to the rare class.
    assert calibration <= 0.002 or (style == 1 and balanced > 0.05)


def test_a_mix_of_classes_is_not_taken_for_a_style():
    centre, head = source(4)
    for mix in ([1, 0, 0, 0], [0.5, 0.5, 0, 0], [0.7, 0.1, 0.1, 0.1]):
        assert centre.trust(draw(mix, 0, 0)[0], head) == 0


def test_a_common_class_does_not_pull_the_sites_mean_to_itself():
    head, corners = 2.5 * np.eye(4, WIDTH), 10 * np.eye(4, WIDTH)
    features = np.repeat(corners, [700, 100, 100, 100], axis=0)
    # The mean squared distance is 0.48 of two classes', so those count exp(−1 / 0.24) as alike.
    alike = np.exp(-1 / 0.24)
    common, rare = 700 / (700 + 300 * alike), 100 / (100 + 900 * alike)
    wanted = 10 * np.array([common, rare, rare, rare]) / (common + 3 * rare)
    np.testing.assert_allclose(centring.even_mean(features + 7, head)[:4], wanted + 7)


def test_trust_grows_with_the_images():
    (centre, head), (features, _) = source(4), draw([0.25] * 4, 1, 0)
    trust = [centre.trust(features[:count], head) for count in (1, 4, 10, 20, 40)]
    assert trust[:2] == [0, 0] and 0 < trust[2] < trust[3] < trust[4] == 1


def test_training_cannot_see_a_shift(tiny):
    settings, labels = resolve(tiny), torch.tensor([0, 0, 0, 1, 2, 2])
    learner, rng = Learner(settings, 3, backbone_of(settings)), np.random.default_rng(0)
    means, features = rng.normal(size=(3, 128)).astype("f4"), rng.normal(size=(6, 128)).astype("f4")
    site = SiteCentring(learner, Images(np.zeros(6), np.arange(6), labels.numpy()), means)
    shift = torch.ones(128, requires_grad=True)
    centred = site.in_batch(torch.tensor(features) + shift, labels)
    expected = features - centring.site_shift(centring.class_sums(features, labels, 3), means)
    np.testing.assert_allclose(centred.detach(), expected, atol=1e-5)
    assert torch.autograd.grad(centred.square().sum(), shift)[0].abs().max() < 1e-4


def test_the_closed_form_head_is_that_of_the_centred_features(run, tiny):
    settings = resolve(tiny)
    learner = Learner(settings, 3, backbone_of(settings))
    with make_plan(settings, catalog_of(settings)) as plan:
        sites = [plan.images(client.train) for client in plan.split.clients]
        z, y = [learner.features(own).numpy() for own in sites], [own.labels for own in sites]
    centres = [np.mean([a[b == c].mean(0) for c in range(3)], 0) for a, b in zip(z, y, strict=True)]
    centred = np.concatenate([a - own for a, own in zip(z, centres, strict=True)])
    labels = np.concatenate(y)
    weights = ridge.class_weights(np.bincount(labels))
    weight, bias = ridge.solve([ridge.statistics(centred + np.mean(centres, 0), labels, weights)])
    model = load_model(run(comm=0).model)[0]
    np.testing.assert_allclose(model.shared["head.weight"], weight, atol=1e-3)
    np.testing.assert_allclose(model.shared["head.bias"], bias, atol=1e-3)
    np.testing.assert_allclose(model.centre.means.mean(0), np.mean(centres, 0), atol=1e-4)


def test_fedavg_can_have_it_and_then_is_scope_without_its_other_parts(run):
    off = {"private_blocks_count": 0, "do_drift": False, "agg_strategy": "fedavg"}
    off["ttablend_target"] = "none"
    assert same(tensors(run(**off)), tensors(run(method="fedavg", **off)))


def test_a_sites_own_model_has_its_shift_built_in(run, tiny):
    folder = run(comm=3, lr=0.03)
    for site in ("red", "blue"):
        answers = scope_flwr.load(folder.path, site=site).predict(f"{tiny['dataset']}/{site}")
        assert np.mean([own.label in own.path for own in answers]) > 0.9


@pytest.mark.parametrize(
    ("right", "allowed", "chosen"), [(9, True, 0), (9, False, 1), (8, True, 1), (2, True, 1)]
)
def test_round_0_is_kept_only_if_it_is_the_best(right, allowed, chosen):
    settings = resolve({"select_start": allowed, "select_margin": 0})
    selection = Selection(settings, lambda event: None, {})
    selection.latest.sections["model"] = {}
    for number, correct in enumerate([right, 8, 7]):
        selection.latest.tallies["a"] = [[correct], [10]]
        selection.advance(Snapshot(number + 1))
    assert selection.chosen.round == chosen


@pytest.mark.parametrize(
    "changes", [{}, {"ttablend_target": "both", "release_private_trunk": True}]
)
def test_training_that_spoils_the_start_is_dropped(run, tiny, changes):
    spoilt = run(lr=30, weight_decay=1, lr_policy="constant", comm=1, **changes)
    assert spoilt.result()["selected_round"] == 0
    assert same(tensors(spoilt), tensors(run(comm=0)))
    assert len(scope_flwr.load(spoilt.path, site="red").predict(f"{tiny['dataset']}/red")) == 26


def test_the_penalty_falls_as_the_images_grow():
    for count, penalty in [(12, 2), (80, 0.5), (1000, 0.1)]:
        sums = [ridge.statistics(*draw([0.5, 0.5], 0, 0, count), np.ones(2))]
        np.testing.assert_allclose(ridge.solve(sums)[0], ridge.solve(sums, penalty)[0], atol=1e-6)
