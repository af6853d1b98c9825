import numpy as np
import pytest
from sklearn.linear_model import Ridge

from scope_flwr.algorithms import drift, ridge
from scope_flwr.algorithms.averaging import weighted_mean
from scope_flwr.algorithms.layout import Layout
from scope_flwr.algorithms.start import starting_values
from scope_flwr.config import resolve
from scope_flwr.metrics.scores import scores, tally


def test_the_mean_is_weighted_and_counters_stay_whole():
    models = [{"w": np.float32([w]), "steps": np.array([n])} for w, n in ((1, 3), (5, 4))]
    mean = weighted_mean(models, [3, 1])
    assert mean["w"].tolist() == [2] and mean["w"].dtype == np.float32
    assert mean["steps"].tolist() == [3] and mean["steps"].dtype.kind == "i"


def test_drift_targets_and_distance():
    moments = [
        {"mean": np.array([[m]]), "var": np.array([[v]])} for m, v in ((0.0, 1.0), (4.0, 13.0))
    ]
    target = drift.targets(moments, [3, 1])
    assert (target["mean"].item(), target["var"].item()) == (1, 4)
    expected = (0.75 * (1 + 1) + 0.25 * (9 + (13**0.5 - 2) ** 2)) / 4
    assert drift.distance(moments, [3, 1]) == pytest.approx(expected)


def test_the_federated_head_is_ridge_regression_on_the_pooled_data():
    rng = np.random.default_rng(0)
    z, labels = rng.normal(size=(90, 5)), rng.choice(3, 90, p=[0.6, 0.3, 0.1])
    weights = ridge.class_weights(np.bincount(labels))
    parts = [ridge.statistics(z[p], labels[p], weights) for p in (np.s_[:20], np.s_[20:])]
    weight, bias = ridge.solve(parts)

    padded = np.hstack([z, np.ones((90, 1))])
    penalty = 20 / 30 * (weights[labels] @ padded**2).mean()  # with 30 images a class
    pooled = Ridge(penalty, fit_intercept=False).fit(padded, np.eye(3)[labels], weights[labels])
    np.testing.assert_allclose(np.column_stack([weight, bias]), 8 * pooled.coef_, atol=1e-5)


def test_class_weights_rescue_a_class_of_three_percent():
    rng = np.random.default_rng(0)
    labels = (np.arange(2000) % 100 < 3).astype(int)
    z = rng.normal(size=(2000, 8)) + labels[:, None]

    def sensitivity(weights):
        weight, bias = ridge.solve([ridge.statistics(z, labels, weights)])
        return (z @ weight.T + bias).argmax(axis=1)[labels == 1].mean()

    assert sensitivity(np.ones(2)) < 0.2
    assert sensitivity(ridge.class_weights(np.bincount(labels))) > 0.85


def test_balanced_accuracy_averages_the_classes_present():
    counts = tally(np.array([0, 0, 0, 2]), np.array([0, 0, 0, 1]), classes=3)
    assert scores(counts) == {"accuracy": 0.75, "balanced_accuracy": 0.5}


def start(recipe, owner=""):
    return starting_values(Layout.of(resolve({"recipe": recipe}), 768, 12, 7), 0, owner)


def test_the_tuned_start_is_the_bare_backbone_with_an_orthogonal_rule():
    values = start("tuned")
    assert not values["block5_qkv.b"].any() and not values["block5_qkv.bias"].any()
    np.testing.assert_allclose(values["rule.u"] @ values["rule.u"].T, np.eye(64), atol=1e-6)


def test_the_published_start():
    values = start("paper", "a")
    assert np.abs(values["block6_qkv.a"]).max() == pytest.approx((2 * 6 / (12 + 8)) ** 0.5, 1e-3)
    assert np.abs(values["block6_qkv.b"]).max() == pytest.approx((2 * 6 / (8 + 36)) ** 0.5, 1e-3)
    assert np.abs(values["rule.v"]).max() == pytest.approx(0.01, 1e-2)
    assert values["block6_qkv.signatures"].std() == pytest.approx(0.01, 0.1)
    assert np.exp(values["block6_qkv.temperature"]) == pytest.approx(2)
    assert not np.array_equal(values["block6_qkv.a"], start("paper", "b")["block6_qkv.a"])
