import json
import random
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

from scope_flwr.data.catalog import Catalog, Sample
from scope_flwr.data.dataset import Dataset
from scope_flwr.data.splits import split_dataset
from scope_flwr.errors import ScopeError

DEFAULTS = {
    "test_domain": None,
    "source_domains": None,
    "clients_per_domain": 1,
    "val_fraction": 0.1,
    "max_per_class": None,
    "max_test_images": None,
    "seed": 0,
}


def images(domain, counts, split="", per_group=0):
    """Make samples whose names stand in for their pixels."""
    return [
        Sample(
            f"{domain}{split}{c}-{n}", domain, c, split, f"g{n // per_group}" if per_group else ""
        )
        for c, count in enumerate(counts)
        for n in range(count)
    ]


def divide(samples, **options):
    catalog = Catalog(sorted({s.domain for s in samples}), ["cat", "dog", "fox"], samples)
    labels = np.array([sample.label for sample in samples])
    dataset = Dataset(catalog, Path(), np.arange(len(samples)), labels, names(samples), "")
    return split_dataset(dataset, **DEFAULTS | options)


def names(samples, indices=None):
    return [samples[i].name for i in (range(len(samples)) if indices is None else indices)]


def counts(samples, indices):
    found = Counter(samples[index].label for index in indices)
    return [found[label] for label in range(3)]


def test_rare_classes_reach_both_splits():
    samples = images("a", [97, 3, 1])
    (client,) = divide(samples).clients
    assert counts(samples, client.train) == [87, 2, 1]
    assert counts(samples, client.val) == [10, 1, 0]
    (client,) = divide(samples, val_fraction=0.99).clients
    assert counts(samples, client.train) == [1, 1, 1]


def test_a_tiny_client_trains_without_validation():
    split = divide(images("a", [1, 1]))
    assert (len(split.clients[0].train), len(split.clients[0].val)) == (2, 0)
    assert split.clients[0].val.dtype == np.int64
    assert "too few" in split.warnings[0]


def test_given_splits_are_used_and_recorded():
    samples = [s for name in ("train", "val", "test") for d in "ab" for s in images(d, [4], name)]
    samples += images("c", [10], "test")
    split = divide(samples, test_domain="B")
    a, c = split.clients
    assert {samples[i].split for i in a.train} == {"train"}
    assert {samples[i].split for i in a.val} == {"val"}
    assert (len(c.train), len(c.val), len(split.test)) == (9, 1, 12)
    assert json.loads(json.dumps(split.used)) == {
        "a": {"train": ["train"], "val": ["val"], "unused": ["test"]},
        "b": {"test": ["test", "train", "val"]},
        "c": {"train": ["test"], "val": [], "unused": [], "val_fraction": 0.1},
    }


@pytest.mark.parametrize("val", [[], [20, 1]])
def test_the_cap_covers_train_and_val(val):
    samples = images("a", [80, 4 - len(val) // 2], "train") + images("a", val, "val")
    (client,) = divide(samples, max_per_class=10, val_fraction=0.2).clients
    assert counts(samples, client.train) == [8, 3, 0]
    assert counts(samples, client.val) == [2, 1, 0]


@pytest.mark.parametrize("cap", [None, 20])
def test_groups_and_copies_stay_together(cap):
    samples = images("a", [40, 30], per_group=3) + images("b", [20, 20]) * 2
    split = divide(samples, clients_per_domain=2, val_fraction=0.3, max_per_class=cap)
    assert [client.name for client in split.clients] == ["a-1", "a-2", "b-1", "b-2"]
    parts = [part for client in split.clients for part in (client.train, client.val)]
    ties = [{samples[i].group or samples[i].name for i in part} for part in parts]
    assert all(ties)
    assert sum(map(len, ties)) == len(set().union(*ties))
    assert sum(map(len, parts)) == (80 if cap else len(samples))


def test_a_group_in_both_given_splits_moves_to_training():
    samples = images("a", [2], "train", per_group=2) + images("a", [4], "val", per_group=2)
    split = divide(samples)
    assert {samples[i].group for i in split.clients[0].val} == {"g1"}
    assert "2 validation images" in split.warnings[0]


def test_held_out_labels_and_listing_order_affect_nothing():
    def outcome(samples, **options):
        split = divide(samples, test_domain="t", max_per_class=9, max_test_images=7, **options)
        a = split.clients[0]
        return [names(samples, part) for part in (a.train, a.val, split.test)]

    source, held = images("a", [20, 20]), images("t", [10, 10])
    changed = source + images("b", [5, 5]) + [Sample(s.name, "t", 1 - s.label) for s in held] * 2
    random.Random(0).shuffle(changed)
    assert outcome(changed) == outcome(source + held)
    assert outcome(changed, seed=1) != outcome(changed)


@pytest.mark.parametrize(
    ("other", "options", "message"),
    [
        ([2, 2, 2], {"test_domain": "b"}, r"Only the held-out domain b .*: fox\."),
        ([0, 0, 2], {}, "a has cat, dog; b has fox"),
        ([], {"test_domain": "a"}, "only domain"),
        ([2], {"test_domain": "b", "source_domains": ["B"]}, "both"),
        ([2], {"source_domains": ["aa"]}, "Did you mean 'a'"),
        ([2], {"clients_per_domain": 3}, "clients_per_domain=3"),
    ],
)
def test_impossible_splits_say_why(other, options, message):
    with pytest.raises(ScopeError, match=message):
        divide(images("a", [4, 4]) + images("b", other), **options)
