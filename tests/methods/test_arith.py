from types import SimpleNamespace

import numpy as np
import pytest

from scope_flwr.algorithms.adjustment import adjusted
from scope_flwr.algorithms.arith import arithmetic_direction, uniform_direction
from scope_flwr.config import resolve
from scope_flwr.errors import ScopeError
from scope_flwr.flower.messages import failure
from scope_flwr.models.encoders import InitialWeights
from scope_flwr.simulation import node
from scope_flwr.strategies.arith import ArithStrategy, FishStrategy
from scope_flwr.strategies.context import RunContext
from scope_flwr.strategies.replies import Reply
from scope_flwr.wire import Packet
from tests.helpers import same, tensors
from tests.methods.helpers import listen, of_kind, train


@pytest.mark.parametrize("n", [1, 2, 3, 4, 7])
def test_the_closed_forms_are_the_weighted_sums(n):
    weights = np.array([2 * (n + 1 - i) / (n * (n + 1)) for i in range(1, n + 1)])
    assert weights.min() > 0 and weights.sum() == pytest.approx(1)
    np.testing.assert_allclose(np.diff(weights), -2 / (n * (n + 1)))
    path = np.random.default_rng(n).normal(size=(n + 1, 5))
    moves, mean = path[:-1] - path[1:], path[1:].mean(axis=0)
    np.testing.assert_allclose(arithmetic_direction(path[0], mean, n), weights @ moves)
    np.testing.assert_allclose(uniform_direction(path[0], path[-1], n), moves.mean(axis=0))


@pytest.mark.parametrize(
    ("kind", "rate", "expected"),
    [
        (ArithStrategy, 1, 31 / 48),
        (FishStrategy, 1, 17 / 24),
        (ArithStrategy, None, (0.5 + 1.25 + 2.125) / 3),
        (FishStrategy, 3, 2.125),
    ],
)
def test_three_parabolas_by_hand(kind, rate, expected):
    settings = resolve({"method": "arith", "outer_lr": rate, "network_width": 2, "device": "cpu"})
    server = kind(
        RunContext(settings, dict.fromkeys("abc", 8), ["x", "y"], InitialWeights()),
        lambda event: None,
    )
    server.network.start = {name: 0 * own for name, own in server.network.start.items()}
    for centre, step in enumerate(server.round_steps(1), start=1):
        (site,) = server.participants(step)
        sent = server.ask(step, site).sections["model"]
        ended = {name: own - 0.5 * (own - centre) for name, own in sent.items()}
        server.learn(step, [Reply(site, 8, Packet({"model": ended}, {"losses": {"loss": 0}}))])
    np.testing.assert_allclose(server.latest.model["head.0.weight"], expected, rtol=1e-6)
    np.testing.assert_allclose(server.latest.model["encoder.body.1.running_var"], 31 / 24, 1e-6)


def test_each_site_gets_what_the_last_returned_and_scores_the_rounds_start(
    tiny, tmp_path, monkeypatch
):
    heard = listen(monkeypatch)
    train(tiny, tmp_path, "arith", comm=4)
    rounds = [of_kind(heard, "train", number) for number in range(1, 5)]
    assert len({tuple(site for site, *_ in chain) for chain in rounds}) > 1
    for first, *rest in rounds[1:]:
        for (_, _, before), (_, request, _) in zip([first, *rest], rest, strict=False):
            assert same(request.sections["model"], before.sections["model"])
            assert same(request.sections["scored"], first[1].sections["model"])


def test_one_site_with_rate_one_is_plain_training(tiny, tmp_path):
    alone = {"source_domains": "red", "recipe_of": "arith", "select_by": "last"}
    alone["flag_unfamiliar"] = False  # its whitening magnifies rounding
    chain, plain = (tensors(train(tiny, tmp_path / m, m, **alone)) for m in ("arith", "fedavg"))
    for name, own in chain.items():
        np.testing.assert_allclose(own, plain[name], atol=1e-5)


def test_a_failed_stage_is_skipped_within_the_quorum(tiny, tmp_path, monkeypatch):
    answer, away = node.answer, SimpleNamespace(sites=["red"])

    def flaky(ins):
        gone = any(f'"site": "{site}"' in ins.config["address"] for site in away.sites)
        return failure("Away.") if gone else answer(ins)

    monkeypatch.setattr(node, "answer", flaky)
    events = train(tiny, tmp_path / "two", "arith", quorum=0.6).events()
    assert [set(e["sites"]) for e in events if e["event"] == "train"] == [{"blue", "green"}] * 2
    away.sites.append("blue")
    with pytest.raises(ScopeError, match="Round 1 failed"):
        train(tiny, tmp_path / "one", "arith", quorum=0.6)


def test_generalization_adjustment_by_hand():
    even = np.full(3, 1 / 3)
    found = adjusted(even, np.array([2, -1, np.nan]), 0.3, centre=False)
    np.testing.assert_allclose(found, (even + np.array([0.1, -0.05, 0])) / 1.05)
    found = adjusted(even, np.array([3.0, 1, 2]), 0.3, centre=True)
    np.testing.assert_allclose(found, even + np.array([0.1, -0.1, 0]))
    np.testing.assert_allclose(adjusted(even, np.array([-9.0, 1, 1]), 9, False), [0, 0.5, 0.5])
    for gaps, step in [([0.0, 0, 0], 0.2), ([1.0, 2, 3], 0), ([-1.0, -1, -1], 9)]:
        np.testing.assert_allclose(adjusted(even, np.array(gaps), step, False), even)
