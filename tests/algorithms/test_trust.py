"""Rankings, calibration, thresholds and familiarity, against scikit-learn or by simulation."""

import numpy as np
import pytest
from scipy.special import expit, softmax
from scipy.stats import binomtest
from sklearn import metrics

from scope_flwr.algorithms import familiarity
from scope_flwr.algorithms.averaging import summed
from scope_flwr.metrics import calibration, ranking
from scope_flwr.metrics.calibration import Calibration
from scope_flwr.metrics.predictions import Counts, Predictions, Scores, Share


def two_classes(rng, count, gap=2.0):
    labels = rng.random(count) < 0.3
    return expit(rng.normal(gap * (labels - 0.5))), labels


def test_rankings_agree_with_scikit_learn_ties_included():
    scores, labels = two_classes(np.random.default_rng(0), 500)
    for own in (scores, scores.round(1)):
        ranks = ranking.exact(own, labels)
        assert ranking.auroc(ranks) == pytest.approx(metrics.roc_auc_score(labels, own))
        wanted = metrics.average_precision_score(labels, own)
        assert ranking.average_precision(ranks) == pytest.approx(wanted)
    wanted = metrics.roc_auc_score(labels, scores)
    assert ranking.auroc(ranking.binned(scores, labels)) == pytest.approx(wanted, abs=1e-3)


def test_the_sites_counts_add_up_to_the_pooled_scores():
    rng = np.random.default_rng(0)
    labels = rng.integers(0, 3, 300)
    answers = softmax(rng.normal(np.eye(3)[labels]), axis=1)
    parts = [
        Counts.of(labels[own], answers[own], summable=True)
        for own in np.split(np.arange(300), [7, 90])
    ]
    added = Scores(list("abc"), Counts.from_arrays(summed([part.arrays() for part in parts])))
    pooled = Predictions(list("abc"), labels, answers)
    np.testing.assert_array_equal(
        added.confusion, metrics.confusion_matrix(labels, answers.argmax(1))
    )
    assert added.ece == pytest.approx(pooled.ece)
    wanted = metrics.roc_auc_score(labels, answers, multi_class="ovr")
    assert (pooled.mean_auroc, added.mean_auroc) == (
        pytest.approx(wanted),
        pytest.approx(wanted, abs=2e-3),
    )


def test_a_shares_interval_is_scipys_wilson_interval():
    wanted = binomtest(3, 20).proportion_ci(method="wilson")
    assert Share(3, 20).interval == pytest.approx((wanted.low, wanted.high))


@pytest.mark.parametrize("factor", [0.2, 3])
def test_calibration_undoes_a_wrong_temperature_from_the_sites_sums(factor):
    rng = np.random.default_rng(0)
    logits = rng.normal(0, 2, (4000, 5))
    labels = (logits + rng.gumbel(size=logits.shape)).argmax(axis=1)
    answers = softmax(factor * logits, axis=1)
    parts = [
        calibration.sums(answers[own], labels[own]) for own in np.split(np.arange(4000), [0, 50])
    ]
    fitted = Calibration.of(summed(parts))
    assert fitted.power[0] * factor == pytest.approx(1, abs=0.08)
    np.testing.assert_array_equal(fitted.apply(answers).argmax(1), answers.argmax(1))


@pytest.mark.parametrize(("classes", "images"), [(345, 690), (2, 8)])
def test_a_head_that_is_always_right_gets_the_confidence_that_its_images_bear_out(classes, images):
    labels = np.arange(images) % classes
    answers = softmax(1.7 * np.eye(classes)[labels], axis=1)
    confidence = Calibration.of(calibration.sums(answers, labels)).apply(answers).max(axis=1).mean()
    assert confidence == pytest.approx(1 - (1 - 1 / classes) / (images + 2), abs=0.01)


@pytest.mark.parametrize("positive", [0, 1])
def test_a_threshold_gives_the_sensitivity_asked_for(positive):
    rng, reached = np.random.default_rng(0), []
    new, truth = two_classes(rng, 20_000)
    for _ in range(60):
        scores, labels = two_classes(rng, 200)
        fitted = Calibration.of(
            calibration.sums(np.stack([1 - scores, scores], 1), labels.astype(int))
        )
        value, _ = fitted.threshold(positive, 0.9)
        answers = fitted.apply(np.stack([1 - new, new], 1))
        reached.append((answers[truth == positive, positive] >= value).mean())
    assert 0.895 <= np.mean(reached) < 0.93
    assert fitted.threshold(positive, 0.999) is None


@pytest.mark.parametrize("images", [20, 60, 2000])
def test_a_new_image_of_the_sites_is_at_distance_one_and_a_stranger_far(images):
    rng = np.random.default_rng(0)
    spread, middle = 1 / np.arange(1, 129), rng.normal(0, 0.3, 128)
    seen, new = (middle + spread * rng.normal(size=(count, 128)) for count in (images, 500))
    parts = [familiarity.sums(own) for own in np.split(seen, [5])]
    fitted = familiarity.Familiarity.of(summed(parts))
    assert fitted.distances(new).mean() == pytest.approx(1, abs=0.4)
    assert fitted.flags(new).mean() < 0.02 and fitted.flags(rng.normal(size=(50, 128))).all()
    assert familiarity.Familiarity.of(parts[0]) is None
