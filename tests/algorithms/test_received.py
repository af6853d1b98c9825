"""Choosing, teaching, checking and watching, on features that are drawn."""

import numpy as np
import pytest
from scipy.special import expit, softmax

from scope_flwr.algorithms.asking import most_teaching
from scope_flwr.algorithms.baseline import Baseline, Comparison
from scope_flwr.algorithms.teaching import taught_head
from scope_flwr.metrics import checking

WIDTH = 48
WEIGHT, BIAS = np.eye(4, WIDTH, dtype="f4"), np.zeros(4, "f4")


def draw(counts, seed=0, confused=False):
    """At a `confused` site, class 1 has a mark of its own but looks much like class 0."""
    rng, means = np.random.default_rng(seed), 5 * np.eye(len(counts), WIDTH)
    if confused:
        means[1, [0, 1, 10]] = 2.5, 2.5, 5
    labels = rng.permutation(np.repeat(np.arange(len(counts)), counts))
    return (3 + means[labels] + rng.normal(size=(len(labels), WIDTH))).astype("f4"), labels


def answers(features):
    return softmax(features @ WEIGHT.T, axis=1)


def teach(features, rows, targets, classes=4):
    return taught_head(WEIGHT, BIAS, features, rows, targets, classes, answers(features))


def recalls(head, classes=4, confused=False):
    features, labels = draw([200] * classes, 99, confused)
    named = (features @ head[0].T + head[1]).argmax(axis=1)
    return np.bincount(labels, named == labels) / 200


def test_the_choice_is_varied_and_prefers_doubt():
    features, labels = draw([100, 100, 100, 15], confused=True)
    chosen = most_teaching(features, answers(features), 20, 0)
    certain = most_teaching(features, np.eye(4)[labels], 4, 0)
    assert {0, 1} <= set(labels[chosen]) and {0, 1, 2} <= set(labels[certain])
    confidence = answers(features).max(axis=1)
    assert confidence[chosen].mean() < confidence.mean() - 0.1
    everything = most_teaching(features, answers(features), 1000, 0)
    assert sorted(everything) == list(range(315)) and (everything[:20] == chosen).all()


def test_copies_of_a_chosen_image_come_last():
    features = np.tile(draw([3] * 4)[0], (5, 1))
    assert len(set(most_teaching(features, answers(features), 12, 0) % 12)) == 12


@pytest.mark.parametrize("wrong", [0, 2])
def test_twenty_labels_mend_a_confusion(wrong):
    features, labels = draw([75] * 4, confused=True)
    rows = most_teaching(features, answers(features), 20, 0)
    targets = (labels[rows] + (np.arange(20) < wrong)) % 4
    assert recalls((WEIGHT, BIAS), confused=True)[1] < 0.6
    assert recalls(teach(features, rows, targets), confused=True).min() > 0.9


@pytest.mark.parametrize("counts", [[75] * 4, [150, 150, 0, 0], [20, 0, 0, 0]], ids=str)
def test_a_class_without_labels_is_kept(counts):
    features, labels = draw(counts)
    rows = np.flatnonzero(labels < 2)[:20]
    assert recalls(teach(features, rows, labels[rows])).min() > 0.95


def test_a_new_class_is_learnt_from_five_labels():
    features, labels = draw([60] * 5)
    rows = np.concatenate([np.flatnonzero(labels == label)[:5] for label in range(5)])
    assert recalls(teach(features, rows, labels[rows], 5), 5).min() > 0.85


def test_the_head_takes_over_what_the_correction_gained():
    features, labels = draw([75] * 4, confused=True)
    corrected, none = 0.8 * np.eye(4)[labels] + 0.05, np.arange(0)
    weight, bias = taught_head(WEIGHT, BIAS, features, none, none, 4, corrected)
    assert recalls((weight, bias), confused=True).min() > 0.9
    confidence = softmax(features @ weight.T + bias, axis=1).max(axis=1).mean()
    assert confidence == pytest.approx(0.85, abs=0.01)


def test_findings_are_taught_kept_and_added():
    features, labels = draw([60] * 5, confused=True)
    truth, rows, bias = np.eye(5, dtype=int)[labels], np.arange(40), BIAS - 5.5
    targets = np.where([True, True, False, True, True], truth[rows], -1)
    before = expit(features @ WEIGHT.T + bias)
    new_weight, new_bias = taught_head(WEIGHT, bias, features, rows, targets, 5, before)
    after = expit(features @ new_weight.T + new_bias)
    np.testing.assert_allclose(after[:, 2], before[:, 2], atol=1e-3)
    right = ((after > 0.5) == truth)[40:].mean(axis=0)
    assert right[1] > ((before > 0.5) == truth[:, :4])[40:, 1].mean() + 0.04 and right[4] > 0.85


def test_the_local_power_is_cautious_with_few_labels():
    rng = np.random.default_rng(0)
    logits = 2 * rng.normal(size=(2000, 3))
    labels = (logits + rng.gumbel(size=logits.shape)).argmax(axis=1)
    timid = softmax(logits / 2, axis=1)
    assert checking.local_power(timid, labels) == pytest.approx(2, rel=0.1)
    assert 1 <= checking.local_power(timid[:3], timid[:3].argmax(axis=1)) < 1.5
    assert checking.local_power(timid[:0], labels[:0]) == 1


def test_the_sure_confidence_by_hand():
    # 0.9 ** 29 = 0.047 is the first power that is under 0.05.
    confidences, are_right = np.linspace(1, 0.61, 40), np.arange(40) < 29
    assert checking.fewest_to_show(0.9) == 29
    assert checking.sure_from(confidences, are_right, 0.9) == pytest.approx(0.72)
    assert checking.sure_from(confidences[1:], are_right[1:], 0.9) is None
    assert checking.sure_from(np.ones(40), are_right, 0.9) is None
    assert checking.sure_from(confidences[:0], are_right[:0], 0.9) is None


def test_halving_an_interval_takes_about_four_times_the_labels():
    assert 3000 <= checking.labels_to_halve(1000, 800) <= 3020
    # Without a wrong answer the width is 3.84 / (n + 3.84), which halves at 2 n + 3.84.
    assert checking.labels_to_halve(20, 20) == 24


@pytest.mark.parametrize("has_classes", [True, False])
def test_a_baseline_tells_changed_images_from_another_mix(has_classes):
    features = draw([75] * 4)[0]
    baseline = Baseline.of(features, answers(features) if has_classes else None)

    def changes(recent):
        comparison = baseline.compared(recent, answers(recent) if has_classes else None)
        assert comparison.enough and comparison.images_changed == (comparison.score >= 1)
        return comparison.images_changed, comparison.mix_changed

    usual = draw([25] * 4, 1)[0]
    assert changes(usual) == (False, False)
    assert changes(draw([70, 10, 10, 10], 1)[0]) == (False, has_classes)
    assert changes(usual + 0.5 * (-1) ** np.arange(WIDTH)) == (True, False)
    assert not baseline.familiarity.flags(usual).any() and baseline.familiarity.flags(-usual).all()


def test_a_baseline_says_when_the_images_are_too_few():
    features = draw([10] * 4)[0]
    assert Baseline.of(features[:39], None) is None
    assert Baseline.of(features, None).compared(-features[:29]) == Comparison(
        False, False, 0, False
    )
