import itertools

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from scope_flwr.algorithms import elma
from scope_flwr.algorithms.averaging import weighted_mean
from scope_flwr.config import resolve
from tests.helpers import random_network, random_values, same

LAYER = elma.ExpertAxes("layer", "s", {"s": 1, "w": 0})
CYCLE = np.array([1, 2, 0, 3])  # unlike a swap, it differs from its inverse


def toy(seed):
    rng = np.random.default_rng(seed)
    return {"s": rng.normal(size=(6, 4)), "w": rng.normal(size=(4, 2))}


@pytest.fixture(scope="module")
def model(tiny):
    return random_network(resolve(tiny | {"where": "every"}))


def output(model, values):
    model.load(values)
    pixels = torch.rand(5, 3, 16, 16, generator=torch.Generator().manual_seed(0))
    with torch.no_grad():
        return model.encoder(pixels).blocks


@pytest.mark.parametrize("order", [CYCLE, [1, 0, 2, 3], [3, 2, 0, 1]])
def test_permuting_a_client_changes_plain_averaging_but_not_elma(model, order):
    layers = model.vit.layout.expert_layers(model.vit.layout.slots)
    first, second = random_values(model.vit.layout, 1), random_values(model.vit.layout, 2)
    permuted = elma.permute(second, layers, {layer.name: np.array(order) for layer in layers})
    assert not same(second, permuted)
    torch.testing.assert_close(output(model, permuted), output(model, second))

    for anchor in (0, 1):
        before, after = (elma.merge([first, s], [1, 2], layers, anchor) for s in (second, permuted))
        torch.testing.assert_close(output(model, after.model), output(model, before.model))
    before, after = (weighted_mean([first, s], [1, 2]) for s in (second, permuted))
    assert (output(model, after) - output(model, before)).abs().max() > 1e-3


@settings(derandomize=True, max_examples=30, deadline=None)
@given(st.integers(0, 10**6))
def test_the_match_is_the_best_of_all_permutations(seed):
    anchor, other = toy(seed), toy(seed + 1)
    a, b = (own["s"] / np.linalg.norm(own["s"], axis=0) for own in (anchor, other))
    best = max(itertools.permutations(range(4)), key=lambda order: (a * b[:, order]).sum())
    assert tuple(elma.match(anchor, other, [LAYER])["layer"]) == best


def test_an_expert_keeps_its_number_whoever_is_the_anchor():
    previous = toy(0)
    cycled = elma.permute(previous, [LAYER], {"layer": CYCLE})
    merged = elma.merge([cycled, previous], [1, 1], [LAYER], anchor=0, previous=previous)
    assert all(same(own, previous) for own in [merged.model, *merged.aligned])
    assert [order["layer"].tolist() for order in merged.orders] == [[2, 0, 1, 3], [0, 1, 2, 3]]


def test_the_anchor_follows_a_softmax_of_accuracy():
    rng = np.random.default_rng(0)
    draws = [elma.draw_anchor([1.0, 0.5], 0.5, rng) for _ in range(4000)]
    assert np.mean(draws) == pytest.approx(1 / (1 + np.e), abs=0.02)
