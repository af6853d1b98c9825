import numpy as np
import pytest

from scope_flwr.data.partitions import dirichlet, pathological
from scope_flwr.errors import ScopeError

LABELS = np.repeat(np.arange(10), np.arange(400, 500, 10))


@pytest.mark.parametrize(
    ("split", "option"), [(pathological, 3), (dirichlet, 0.3), (dirichlet, 1e-3)]
)
def test_parts_are_disjoint_cover_the_set_and_follow_the_seed(split, option):
    first, again, other = (split(LABELS, 100, option, np.random.default_rng(s)) for s in (0, 0, 1))
    assert sorted(np.concatenate(first)) == list(range(len(LABELS)))
    assert all(map(np.array_equal, first, again)) and not all(map(np.array_equal, first, other))
    assert min(map(len, first)) >= 20


def test_a_pathological_client_has_its_number_of_classes():
    held = [set(LABELS[part]) for part in pathological(LABELS, 20, 3, np.random.default_rng(0))]
    assert {len(own) for own in held} == {3}
    assert {sum(label in own for own in held) for label in range(10)} == {6}


def test_a_lower_beta_skews_more():
    def largest_share(beta):
        parts = dirichlet(LABELS, 50, beta, np.random.default_rng(0))
        return np.mean([np.bincount(LABELS[part]).max() / len(part) for part in parts])

    assert largest_share(100) < 0.2 < 0.35 < largest_share(0.3) < largest_share(0.03)


@pytest.mark.parametrize(
    ("split", "labels", "clients", "message"),
    [
        (pathological, LABELS % 2, 10, "4 classes or more"),
        (pathological, LABELS, 7, "multiple of the 10 classes"),
        (pathological, LABELS, 2000, "too small"),
        (dirichlet, LABELS, 2000, "too small"),
    ],
)
def test_a_partition_that_cannot_be(split, labels, clients, message):
    with pytest.raises(ScopeError, match=message):
        split(labels, clients, 2, np.random.default_rng(0))
