import numpy as np
import pytest

from scope_flwr.metrics.predictions import Predictions, Share, pool
from scope_flwr.report.experts import aligned_use
from scope_flwr.report.words import without_paths
from tests.report.helpers import LABELS, PROBABILITIES

TWO = Predictions(["healthy", "ill"], LABELS, PROBABILITIES)


def test_two_classes_worked_by_hand():
    assert TWO.confusion.tolist() == [[4, 2], [1, 3]]
    assert TWO.recalls == [Share(4, 6), Share(3, 4)]
    assert TWO.accuracy.value == 0.7
    assert TWO.balanced_accuracy == pytest.approx(17 / 24)
    assert TWO.auroc == pytest.approx(20 / 24)


def test_ece_worked_by_hand():
    # Right answers less summed confidence, in the bins around 0.55, 0.65, 0.75, 0.85 and 0.95.
    gaps = [0 - 0.55, 2 - 1.3, 0 - 1.5, 2 - 1.7, 3 - 2.85]
    assert TWO.ece == pytest.approx(np.abs(gaps).sum() / 10)


def test_a_confidence_on_an_edge_falls_in_the_lower_bin():
    edges = Predictions(["a", "b"], np.array([0, 0]), np.float32([[1, 0], [0.6, 0.4]]))
    assert [own.start for own in edges.bins] == [0.5, 0.9]


def test_wilson_interval():
    assert Share(7, 10).interval == pytest.approx((0.3968, 0.8922), abs=1e-4)
    assert Share(10, 10).interval == pytest.approx((0.7225, 1), abs=1e-4)


def test_a_class_without_images_has_no_score():
    only = Predictions(TWO.classes, LABELS[:4], PROBABILITIES[:4])
    assert (only.auroc, only.recalls[0].value, only.balanced_accuracy) == (None, None, 0.75)


def test_pooling_joins_only_equal_classes():
    other = Predictions(["x", "y"], LABELS, PROBABILITIES)
    assert pool([None, TWO, other, TWO]).accuracy == Share(14, 20)
    assert pool([None]) is None


def test_expert_use_follows_a_three_cycle():
    site = {"expert_use": {"a": [0.5, 0.3, 0.2]}}
    assert aligned_use(site) == {"a": [0.5, 0.3, 0.2]}
    assert aligned_use(site | {"expert_order": {"a": [1, 2, 0]}}) == {"a": [0.3, 0.2, 0.5]}


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Cannot read /home/ann/my data/a.png.", "Cannot read …/a.png."),
        ("OSError('/srv/a/b') in /srv/c", "OSError('…/b') in …/c"),
        ("model=/srv/vit, lr=1", "model=…/vit, lr=1"),
        ("photo/dog/1.png and facebook/dinov2-small", "photo/dog/1.png and facebook/dinov2-small"),
    ],
)
def test_absolute_paths_keep_only_their_last_name(text, expected):
    assert without_paths(text) == expected
