"""Each 95% interval that the product shows holds the truth about that often, or more often.

The truth is known from the distribution that the samples are drawn from. Every case also has a
limit on the mean width, which an interval from 0 to 1 would fail.
"""

import numpy as np
import pytest
from scipy import special, stats

from scope_flwr.experiments.summary import paired_difference
from scope_flwr.metrics import ranking
from scope_flwr.metrics.predictions import Counts, Scores, Share
from scope_flwr.tasks.multilabel import FindingCounts, FindingScores
from scope_flwr.tasks.segmentation import PixelCounts, PixelScores

DRAWS = 300
FEWEST_HELD = 0.92  # 2.4 standard errors below 95%, for so many draws


def assert_covers(interval_of, truth, widest, draws=DRAWS):
    """`interval_of` draws a sample with the generator that it is given."""
    rng = np.random.default_rng(0)
    low, high = np.transpose([interval_of(rng) for _ in range(draws)])
    held, width = np.mean((low <= truth) & (truth <= high)), np.mean(high - low)
    print(f"It held the truth in {held:.1%} of draws, and was {width:.3f} wide.")
    assert held >= FEWEST_HELD and width <= widest


@pytest.mark.parametrize("images", [1, 2, 4, 7, 10, 15, 50, 51, 300])
def test_a_share_at_every_true_value(images):
    """Accuracy, sensitivity and specificity. The chance of each count is known exactly."""
    truths, hits = np.linspace(0.001, 0.999, 999), np.arange(images + 1)
    low, high = np.transpose([Share(own, images).interval for own in hits])[:, :, None]
    chances = stats.binom.pmf(hits[:, None], images, truths)
    held = (chances * ((low <= truths) & (truths <= high))).sum(axis=0)
    assert held.min() > 0.91 and held.mean() > 0.95
    assert np.max(high - low) < 2 / np.sqrt(images)


@pytest.mark.parametrize(
    ("images", "recalls", "widest"),
    [
        ([10, 500], [0.95, 0.8], 0.27),
        ([10, 500], [0.98, 0.99], 0.23),
        ([10, 10], [0.95, 0.95], 0.3),
        ([3, 10, 100, 1000], [0.6, 0.9, 0.9, 0.99], 0.33),
        ([2] * 50, [0.5] * 50, 0.22),
        ([1] * 30, [0.9] * 30, 0.33),
        ([200] * 7, [0.8] * 7, 0.05),
    ],
)
def test_balanced_accuracy(images, recalls, widest):
    def interval(rng):
        right = rng.binomial(images, recalls)
        confusion = np.diag(right) + np.roll(np.diag(images - right), 1, axis=1)
        return Scores([], Counts(confusion, [], np.empty(0))).balanced_interval

    assert_covers(interval, np.mean(recalls), widest)


def two_kinds(rng, positives, negatives, gap, spread=1, missed=0):
    """Log-odds and truths. A `missed` share of the positives looks like the negatives."""
    found = rng.random(positives) >= missed
    odds = np.where(found, rng.normal(gap, spread, positives), rng.normal(size=positives))
    return np.append(odds, rng.normal(size=negatives)), np.arange(positives + negatives) < positives


def true_area(gap, spread=1, missed=0):
    return (1 - missed) * stats.norm.cdf(gap / np.hypot(1, spread)) + missed / 2


@pytest.mark.parametrize("shape", [(1,), (2,), (3,), (4, 3), (6, 1, 0.2)], ids=str)
@pytest.mark.parametrize(
    ("positives", "negatives", "widest"),
    [(3, 50, 0.75), (10, 200, 0.4), (200, 10, 0.4), (10, 10, 0.55), (300, 500, 0.08)],
)
def test_auroc_of_two_classes(shape, positives, negatives, widest):
    def interval(rng):
        return ranking.auroc_interval(ranking.exact(*two_kinds(rng, positives, negatives, *shape)))

    assert_covers(interval, true_area(*shape), widest)


@pytest.mark.parametrize(
    ("positives", "scale", "widest"),
    [(10, 1, 0.35), (300, 1, 0.06), (300, 0.03, 0.35), (300, 12, 0.15)],
)
def test_auroc_from_the_sites_bins_also_of_a_timid_or_a_saturated_model(positives, scale, widest):
    def interval(rng):
        odds, truths = two_kinds(rng, positives, 500, 2)
        return ranking.auroc_interval(ranking.binned(special.expit(scale * odds), truths))

    assert_covers(interval, true_area(2), widest)


@pytest.mark.parametrize(("images", "widest"), [([3, 10, 100], 0.45), ([100, 100, 100], 0.13)])
def test_auroc_of_several_classes(images, widest):
    labels = np.repeat(np.arange(3), images)

    def interval(rng):
        answers = special.expit(rng.normal(2 * np.eye(3)[labels]))
        return Scores(list("abc"), Counts.of(labels, answers)).auroc_interval

    assert_covers(interval, true_area(2), widest)


def true_precision(prevalence, gap, spread=1):
    """The mean over the positives of the precision at their score."""
    recall = (np.arange(100_000) + 0.5) / 100_000
    alarms = stats.norm.sf(stats.norm.isf(recall, gap, spread))
    return np.mean(prevalence * recall / (prevalence * recall + (1 - prevalence) * alarms))


@pytest.mark.parametrize("shape", [(1,), (2,), (2, 0.2), (3, 0.2)], ids=str)
@pytest.mark.parametrize(
    ("positives", "negatives", "widest"), [(10, 200, 0.62), (60, 60, 0.27), (100, 2000, 0.23)]
)
def test_average_precision(shape, positives, negatives, widest):
    def interval(rng):
        ranks = ranking.exact(*two_kinds(rng, positives, negatives, *shape))
        return ranking.precision_interval(ranks)

    assert_covers(interval, true_precision(positives / (positives + negatives), *shape), widest)


@pytest.mark.parametrize("summable", [False, True])
def test_the_means_over_findings(summable):
    positives = np.array([5, 20, 100])
    targets, rng = (np.arange(200)[:, None] < positives).astype(int), np.random.default_rng(0)
    truths = {"auroc": true_area(2), "sensitivity": stats.norm.cdf(1)}
    truths["specificity"] = stats.norm.cdf(1)
    truths["average_precision"] = np.mean([true_precision(own / 200, 2) for own in positives])

    def figures():
        odds = rng.normal(2 * targets)
        counts = FindingCounts.of(targets, special.expit(odds), odds > 1, summable)
        return FindingScores(list("abc"), counts).figures()

    drawn = [figures() for _ in range(150)]
    for name, truth in truths.items():
        intervals = (own[name]["interval"] for own in drawn)
        assert_covers(lambda _, own=intervals: next(own), truth, 0.5, len(drawn))


def answered(rng, images, classes, scale, sharpness):
    """The labels follow the probabilities exactly where `sharpness` is 1."""
    logits = rng.normal(0, scale, (images, classes))
    labels = (logits + rng.gumbel(size=logits.shape)).argmax(axis=1)
    return Scores([], Counts.of(labels, special.softmax(sharpness * logits, axis=1)))


@pytest.mark.parametrize(
    "model", [(2, 2, 1), (5, 2, 1), (5, 2, 1.3), (5, 2, 0.5), (2, 5, 30)], ids=str
)
@pytest.mark.parametrize(("images", "widest"), [(15, 0.55), (500, 0.12)])
def test_the_calibration_error_at_0_and_above(model, images, widest):
    truth = 0 if model[2] == 1 else answered(np.random.default_rng(1), 100_000, *model).ece
    assert_covers(lambda rng: answered(rng, images, *model).ece_interval, truth, widest, 120)


def test_a_clear_miscalibration_is_told_from_none():
    assert answered(np.random.default_rng(0), 500, 5, 2, 3).ece_interval[0] > 0.1


@pytest.mark.parametrize(("shape", "missed"), [((8, 2), 0), ((30, 3), 0.1), ((0.2, 2), 0)])
@pytest.mark.parametrize(("images", "widest"), [(3, 0.75), (10, 0.42), (200, 0.09)])
def test_dice_also_where_some_masks_are_missed_altogether(shape, missed, images, widest):
    def interval(rng):
        dice = rng.beta(*shape, images) * (rng.random(images) >= missed)
        counts = PixelCounts(np.eye(2), np.array([images, dice.sum(), dice @ dice]))
        return PixelScores(["background", "polyp"], counts).figures()["dice"]["interval"]

    assert_covers(interval, (1 - missed) * shape[0] / sum(shape), widest)


@pytest.mark.parametrize(("seeds", "widest"), [(2, 0.35), (3, 0.08), (10, 0.025)])
@pytest.mark.parametrize("images", [50, 5000])
def test_a_studys_paired_difference_also_where_seeds_tie(seeds, images, widest):
    """With 50 held-out images a gap moves in steps of 2 points, and most pairs of seeds agree."""
    rng = np.random.default_rng(0)
    gaps = np.round(rng.normal(0.01, 0.01, (4 * DRAWS, seeds)) * images) / images
    shown = (found["interval"] for own in gaps if (found := paired_difference(list(own))))
    assert_covers(lambda _: next(shown), 0.01, widest)
