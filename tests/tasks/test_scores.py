"""The tasks' scores, losses and heads, against scikit-learn, torch and dense forms."""

import numpy as np
import pytest
import torch
from sklearn import metrics
from torch.nn import functional as F

from scope_flwr.metrics.scores import scores
from scope_flwr.tasks import TASKS
from scope_flwr.tasks.multilabel import FindingCounts, FindingScores
from scope_flwr.tasks.segmentation import PixelCounts, PixelScores, mask_at
from scope_flwr.training.augment import Augmentation, augment, moved
from scope_flwr.training.losses import finding_losses, mask_losses


@pytest.mark.parametrize("classes", [2, 5])
def test_pixel_scores_are_scikit_learns_and_add_up_over_sites(classes):
    rng = np.random.default_rng(0)
    truths = [rng.choice([*range(classes), 255], (n, 9)).astype(np.uint8) for n in (4, 7, 5, 8)]
    masks = [np.where(rng.random(t.shape) < 0.7, t % classes, 0).astype(np.uint8) for t in truths]
    each = [PixelCounts.of(*pair, classes) for pair in zip(truths, masks, strict=True)]
    sites = [PixelCounts.total(each[:1]), PixelCounts.total(each[1:])]
    found = PixelScores(list("abcde")[:classes], PixelCounts.total(sites)).figures()
    pairs = [(t[t != 255], m[t != 255]) for t, m in zip(truths, masks, strict=True)]
    pooled = list(map(np.concatenate, zip(*pairs, strict=True)))
    assert found["miou"]["value"] == pytest.approx(metrics.jaccard_score(*pooled, average="macro"))
    by_class = metrics.f1_score(*pooled, average=None)
    assert [own["dice"]["value"] for own in found["classes"].values()] == pytest.approx(by_class)
    dice = np.mean([metrics.f1_score(*pair) for pair in pairs] if classes == 2 else by_class)
    assert found["dice"]["value"] == pytest.approx(dice)
    answers = [np.eye(classes)[mask].transpose(2, 0, 1)[None] for mask in masks]
    tally = sum(
        TASKS["segmentation"].tally(t[None], a) for t, a in zip(truths, answers, strict=True)
    )
    assert TASKS["segmentation"].named(scores(tally)) == {
        "miou": pytest.approx(found["miou"]["value"])
    }


def test_two_empty_masks_agree_and_an_enlarged_mask_is_torchs():
    empty = np.zeros((3, 3), np.uint8)
    assert (
        PixelCounts.of(empty, empty, 2).dice[1] == 1
        and PixelCounts.of(empty, empty + 1, 2).dice[1] == 0
    )
    answers = np.random.default_rng(0).random((3, 8, 8), np.float32)
    wanted = F.interpolate(torch.tensor(answers)[None], (20, 31), mode="bilinear")[0].argmax(dim=0)
    np.testing.assert_array_equal(mask_at(answers, (31, 20)), wanted)


def test_finding_scores_are_scikit_learns_on_the_known_cells_and_add_up_over_sites():
    rng = np.random.default_rng(0)
    targets = rng.choice([-1, 0, 0, 1], (400, 3))
    answers = 1 / (1 + np.exp(-rng.normal(targets, 1)))

    def counts(rows, summable):
        return FindingCounts.of(targets[rows], answers[rows], answers[rows] > 0.6, summable)

    added = FindingCounts.total([counts(rows, True) for rows in np.split(np.arange(400), [30])])
    for own, error in ((counts(slice(None), False), 1e-9), (added, 1e-2)):
        found = FindingScores(list("abc"), own).figures()["classes"]
        for name, truth, scored in zip("abc", targets.T, answers.T, strict=True):
            pair = (truth[truth >= 0], scored[truth >= 0])
            wanted = {
                "auroc": metrics.roc_auc_score(*pair),
                "average_precision": metrics.average_precision_score(*pair),
                "sensitivity": metrics.recall_score(pair[0], pair[1] > 0.6),
            }
            assert {key: found[name][key]["value"] for key in wanted} == pytest.approx(
                wanted, abs=error
            )
    tally = TASKS["multilabel"].tally(targets, answers)
    assert tally[0, 2] / tally[1, 2] == pytest.approx(wanted["auroc"])


def test_a_crop_or_a_flip_moves_image_and_mask_alike():
    rng = np.random.default_rng(0)
    masks = torch.tensor(
        np.kron(rng.integers(0, 3, (16, 4, 4)), np.ones((16, 16))).astype(np.uint8)
    )
    raw = (masks * 100)[..., None].expand(-1, -1, -1, 3)
    draws = torch.tensor(Augmentation(0.3, 0.5, 0, 0).draw(16, rng))
    shown, found = augment(raw, draws)[:, 0] * 2.55, moved(masks, draws)
    assert ((shown - found).abs() < 0.01).float().mean() > 0.9  # all but the blurred edges
    assert (shown - found).abs().max() < 1.51 and (found != masks).float().mean() > 0.2
    assert set(found.unique().tolist()) == {0, 1, 2}


def test_what_is_unknown_or_ignored_has_no_gradient():
    logits = torch.tensor([[0.0, 2.0], [1.0, -1.0]], requires_grad=True)
    loss = finding_losses(logits, torch.tensor([[1, -1], [0, -1]]))["cross_entropy"]
    assert loss.item() == pytest.approx((np.log(2) + np.log1p(np.e)) / 2)
    assert not torch.autograd.grad(loss, logits)[0][:, 1].any()

    logits, masks = torch.zeros(1, 2, 2, 2, requires_grad=True), torch.tensor([[[0, 1], [1, 255]]])
    losses = mask_losses(logits, masks)
    # With ½ everywhere, class 0 has 2 · ½ / (1½ + 1 + 1), and class 1 has 2 · 1 / (1½ + 2 + 1).
    assert losses["dice"].item() == pytest.approx(1 - (1 / 3.5 + 2 / 4.5) / 2)
    assert losses["cross_entropy"].item() == pytest.approx(np.log(2))
    assert not torch.autograd.grad(sum(losses.values()), logits)[0][..., 1, 1].any()


def test_the_patch_heads_sums_are_those_of_a_weighted_regression():
    rng = np.random.default_rng(0)
    features, masks = (
        rng.normal(size=(3, 2, 2, 5)),
        rng.choice([0, 0, 1, 255], (3, 8, 8)).astype(np.uint8),
    )
    found = TASKS["segmentation"].head_sums(features, masks, weights := np.array([1.0, 3.0]))
    gram, cross = np.zeros((6, 6)), np.zeros((6, 2))
    for n, y, x in np.ndindex(3, 2, 2):
        pixels = np.array(
            [(masks[n, 4 * y : 4 * y + 4, 4 * x : 4 * x + 4] == c).sum() for c in (0, 1)]
        )
        z, weight = np.append(features[n, y, x], 1), pixels @ weights / 64
        gram += weight * np.outer(z, z)
        cross += weight * np.outer(z, pixels / pixels.sum())
    np.testing.assert_allclose(found["gram"], gram)
    np.testing.assert_allclose(found["cross"], cross)
