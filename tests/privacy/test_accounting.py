"""The stated ε, against forms that share no code with the accountant."""

import math

import numpy as np
import pytest
from scipy import stats
from scipy.optimize import brentq

from scope_flwr.config import resolve
from scope_flwr.privacy import accounting, head
from scope_flwr.privacy.accounting import Release
from tests.privacy.oracle import gaussian_epsilon, mixture_epsilon


def distance(monkeypatch, first, second, noise, frame):
    """How many deviations of noise lie between the head's releases of two chunks."""
    monkeypatch.setattr(head, "_frame", lambda *_: frame)  # both have released the same mean
    queries = []
    monkeypatch.setattr(head, "with_noise", lambda sums, std: queries.append(sums / std) or sums)
    for chunk in (first, second):
        head.release([chunk].copy, 2, 2, noise)
    one, other = np.split(np.concatenate([query.ravel() for query in queries]), 2)
    return np.linalg.norm(one - other)


@pytest.mark.parametrize("epsilon", [1, 3, 8])
@pytest.mark.parametrize("size", [1, 3])
def test_the_worst_pair_of_neighbours_has_just_the_heads_epsilon(monkeypatch, epsilon, size):
    """An image, or a whole group, is replaced by its opposite in the same class."""
    noise = accounting.head_release(resolve({"method": "frozen", "dp_epsilon": epsilon})).noise
    first, second = (
        head.Chunk(
            np.array([[0, 1.0]] + [[sign, 0]] * size),
            np.zeros(size + 1, int),
            np.r_[1, [1 / size] * size],
        )
        for sign in (1, -1)
    )
    shift = distance(monkeypatch, first, second, noise, head.Frame(np.zeros(2), 0.85))
    assert 0.99 * epsilon < gaussian_epsilon(shift, 1e-5) <= epsilon


def test_no_other_pair_lies_further_apart(monkeypatch):
    rng, shifts = np.random.default_rng(0), []
    for _ in range(400):
        frame = head.Frame(rng.normal(size=2) * rng.uniform(0, 0.7), rng.uniform(0.1, 1.5))
        first, second = (
            head.Chunk(rng.normal(size=(size, 2)), rng.integers(2, size=size), np.ones(size) / size)
            for size in rng.choice([1, 1, 1, 2, 5], 2)
        )
        shifts.append(distance(monkeypatch, first, second, 1, frame))
    assert 1.95 < max(shifts) <= 2 + 1e-9


def test_the_closed_form_gives_the_published_noise():
    """Balle and Wang, 2018, Theorem 8, for a sensitivity of 1."""
    assert brentq(lambda s: gaussian_epsilon(1 / s, 1e-5) - 1, 1, 9) == pytest.approx(3.7306, 1e-4)


def test_steps_on_all_images_are_one_gaussian_with_twice_the_clip():
    found = accounting.epsilon([Release(10, 1, 9), Release(5)], 1e-5)
    assert found == pytest.approx(gaussian_epsilon(math.hypot(2 * 3 / 10, 2 / 5), 1e-5), abs=2e-3)


@pytest.mark.parametrize(("epsilon", "units"), [(1, 1000), (3, 200), (8, 1000)])
def test_a_runs_epsilon_agrees_with_a_second_accountant(epsilon, units):
    plan = accounting.plan(resolve({"dp_epsilon": epsilon, "batch_size": 50, "comm": 4}), units)
    assert plan.round[1:] == (50 / units, units // 50)
    stated = accounting.epsilon(plan.releases, 1e-5)
    assert 0.99 * epsilon < stated <= epsilon
    assert mixture_epsilon(plan.releases, 1e-5) == pytest.approx(stated, abs=0.01)


@pytest.mark.parametrize("angle", [0.5, 1.5, 2.5, 3])
@pytest.mark.parametrize("length", [0, 0.5, 1])
def test_no_two_clipped_gradients_cost_more_than_opposite_ones(angle, length):
    """One step, integrated over the plane that the two gradients span."""
    release, axis = Release(noise=0.8, rate=0.1), np.linspace(-7, 7, 281)

    def density(gradient):
        absent, drawn = (
            np.outer(*(stats.norm.pdf(axis, at, release.noise) for at in centre))
            for centre in ((0, 0), gradient)
        )
        return (0.9 * absent + 0.1 * drawn) * (axis[1] - axis[0]) ** 2

    pair = density((1, 0)), density((length * math.cos(angle), length * math.sin(angle)))
    factor = math.exp(accounting.epsilon([release], 1e-3))
    assert max((p - factor * q).clip(min=0).sum() for p, q in (pair, pair[::-1])) <= 1.002e-3
