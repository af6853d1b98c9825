"""The setting `aggregator`: ours against hand-worked numbers and a poisoned site, and a user's."""

import textwrap

import numpy as np
import pytest

from scope_flwr.config import resolve
from scope_flwr.errors import ScopeError
from scope_flwr.federation.methods import check_method
from scope_flwr.strategies import Round
from scope_flwr.strategies.aggregators import aggregator_of
from tests.helpers import ROOT, random_values, resume, same, tensors
from tests.strategies.test_scope import COUNTS, reply, strategy

MOMENTUM = f"{ROOT}/examples/extensions/aggregator.py:Momentum"


def round_of(values, counts=None):
    models = [{"w": np.array(row, np.float32)} for row in values]
    counts = counts or [1] * len(models)
    return Round(1, list("abcdef"[: len(models)]), models, counts, models[0], {})


def written(tmp_path, code):
    (tmp_path / "rule.py").write_text(textwrap.dedent(code))
    return f"{tmp_path}/rule.py:rule"


FIVE = [[1, 50], [2, -90], [4, 10], [9, 0], [100, 2]]


@pytest.mark.parametrize(
    ("given", "values", "wanted"),
    [
        ({}, FIVE, [516 / 9, -20 / 9]),  # The last site has five of the nine images.
        ({"aggregator": "median"}, FIVE, [4, 2]),
        ({"aggregator": "median"}, FIVE[:4], [3, 5]),
        ({"aggregator": "trimmed_mean"}, FIVE, [5, 4]),
        ({"aggregator": "trimmed_mean", "trim_share": 0.21}, FIVE, [4, 2]),
        ({"aggregator": "trimmed_mean", "trim_share": 0.01}, FIVE[:3], [2, 10]),
        ({"aggregator": "trimmed_mean", "trim_share": 0.49}, FIVE[:2], [1.5, -20]),
    ],
)
def test_hand_worked_numbers(given, values, wanted):
    counts = [1, 1, 1, 1, 5][: len(values)]
    model = aggregator_of(resolve(given))(round_of(values, counts))
    np.testing.assert_allclose(model["w"], wanted, rtol=1e-6)


def test_taming_moves_a_dropped_value_to_the_nearest_kept_one():
    tamed = aggregator_of(resolve({"aggregator": "trimmed_mean"})).tamed(round_of(FIVE).models)
    assert [one["w"].tolist() for one in tamed] == [[2, 10], [2, 0], [4, 10], [9, 0], [9, 2]]


FIRST_SITE = "def rule(round): return round.models[0]"


@pytest.mark.parametrize("name", ["mean", "median", "trimmed_mean", FIRST_SITE])
def test_a_poisoned_site_reaches_neither_the_model_nor_the_library(name, tmp_path):
    def poison(packet):
        packet.sections["model"] = {k: v + 30 for k, v in packet.sections["model"].items()}
        packet.sections["moments"]["mean"] += 1000

    aggregator = written(tmp_path, name) if name == FIRST_SITE else name
    # With so many steps, the poison is within what the checks of an upload's size allow.
    server = strategy(aggregator=aggregator, local_steps=10**6, select_by="last")
    replies = [reply(server, s, 1, damage=poison if s == "b" else None) for s in COUNTS]
    server.aggregate_fit(1, replies, [])
    honest, trained = random_values(server.layout, 1), server.outcome().model
    models = [server.latest.model, *(source.adapters for source in trained.library)]
    harm = max(np.abs(one[key] - honest[key]).max() for one in models for key in one)
    assert len(trained.library) == 3 and (harm > 19 if name == "mean" else harm < 1e-6)
    if name != FIRST_SITE:
        target = 1 + 1000 * 30 / 47 if name == "mean" else 1
        np.testing.assert_allclose(server.latest.sections["targets"]["mean"], target, rtol=1e-6)


def test_the_example_has_its_setting_and_resumes_with_its_state(run):
    given = {"aggregator": MOMENTUM, "lr_policy": "constant", "select_by": "last"}
    given |= {"max_per_class": 4, "head_init": "random"}
    still, moving = run(**given, step_momentum=0), run(**given, step_momentum=0.9)
    assert not same(tensors(still), tensors(moving))
    resumed = resume(run(**given, step_momentum=0.9, comm=1), comm=2)
    assert same(tensors(resumed), tensors(moving))


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ({"secure_aggregation": True}, "aggregator=median needs each site's upload, and secure"),
        ({"sites": "a+b"}, "at least 3 sites in every round to tell which is the outlier"),
        ({"method": "fedga"}, "method=fedga needs aggregator=mean"),
        ({"aggregator": "medain"}, "Did you mean 'median'"),
    ],
)
def test_a_median_that_cannot_work_is_refused(given, cause):
    with pytest.raises(ScopeError, match=cause):
        resolve({"aggregator": "median"} | given)


def test_a_deployment_is_secure_by_default_unless_the_aggregator_needs_each_upload():
    assert resolve({"sites": "a+b+c"}).secure_aggregation
    assert not resolve({"sites": "a+b+c", "aggregator": "median"}).secure_aggregation


@pytest.mark.parametrize(
    ("code", "cause"),
    [
        ("def rule(models, counts): ...", "callable with one argument, the round"),
        ("def rule(round): return 1 / 0", r"failed\. ZeroDivisionError.*rule\.py, line 1"),
        ("def rule(round): return {}", "rule.py:rule must return a site's names and shapes"),
    ],
)
def test_a_mistake_in_a_users_aggregator_is_named(tmp_path, code, cause):
    aggregator = written(tmp_path, code)
    with pytest.raises(ScopeError, match=cause):
        check_method(resolve({"aggregator": aggregator}))
        server = strategy(aggregator=aggregator)
        server.aggregate_fit(1, [reply(server, site, 1) for site in COUNTS], [])


def test_a_strategy_that_passes_the_aggregator_by_is_refused():
    server = strategy(aggregator="median")
    server.aggregate = lambda round: round.mean()
    with pytest.raises(ScopeError, match="aggregator=median would do nothing"):
        server.aggregate_fit(1, [reply(server, site, 1) for site in COUNTS], [])
