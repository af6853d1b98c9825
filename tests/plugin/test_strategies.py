"""Both strategies, in Flower's own loops, with made-up sites."""

import itertools

import numpy as np
import pytest

from scope_flwr import ScopeError
from scope_flwr.clients import drift_targets, reply_fields
from scope_flwr.strategies import ExpertLayer
from tests.plugin.loops import Answer, legacy_api, message_api

both = pytest.mark.parametrize("api", [message_api, legacy_api])

LAYER = ExpertLayer("moe", "gate", {"gate": 1, "gate.bias": 0, "stacked": -1}, ["own.{}"])
SCOPE = {"expert_layers": [LAYER], "drift_features": {"wide": 2, "narrow": 1}}


def model(order=(0, 1, 2), shift=0):
    """Expert e has the values e + 1 and 10 (e + 1), and sits where `order` puts it."""
    order = np.array(order)
    arrays = {
        "gate": np.eye(3, dtype=np.float32)[:, order],
        "gate.bias": (order + 1 + shift).astype(np.float16),
        "stacked": np.array([10.0 * (order + 1) + shift] * 2),
        "steps": np.array(7 + shift),
        "mask": np.array([0, -np.inf], np.float32),
    }
    for place, expert in enumerate(order):
        arrays[f"own.{place}.scale"] = np.array(expert + 1 + shift, np.float32)
        arrays[f"own.{place}.served"] = np.array([expert])
    return arrays


def moments(value):
    return {
        "wide": {"mean": [value, -value], "var": [abs(value), 1]},
        "narrow": {"mean": [2 * value], "var": [value]},
    }


def site(name, count=1, order=(0, 1, 2), shift=0, accuracy=0.5, spoil=None, seen=None):
    def node(number, arrays, config):
        if seen is not None:
            seen.append(dict(config))
        fields = reply_fields(name, accuracy=accuracy, moments=moments(shift))
        answer = Answer(model(order, shift), count, fields, {"loss": float(shift)})
        if spoil:
            spoil(answer)
        return answer

    return node


def pair(**options):
    return {11: site("a", 3, **options), 12: site("b", 1, (1, 2, 0), shift=4)}


@both
@pytest.mark.parametrize(("accuracy", "anchor"), [(1, "a"), (0, "b")])
def test_a_three_cycle_is_undone_whoever_is_the_anchor(api, accuracy, anchor):
    done = api(model(), pair(accuracy=accuracy), elma_temp=0.01, **SCOPE)
    expected = model(shift=1) | {"steps": np.array(7)}  # ¾ · 0 + ¼ · 4; integers come from "a"
    assert list(done.model) == list(expected)
    for name, array in expected.items():
        np.testing.assert_array_equal(done.model[name], array, strict=True)
    assert done.reports[0].anchor == anchor
    assert done.reports[0].orders == {"a": {"moe": [0, 1, 2]}, "b": {"moe": [2, 0, 1]}}


@both
def test_signatures_may_be_one_array_for_each_expert(api):
    def split(arrays):
        return {f"key{e}": arrays["gate"][:, e] for e in range(3)} | {"w": arrays["stacked"]}

    def node(name, order):
        return lambda *_: Answer(split(model(order)), 1, reply_fields(name, accuracy=1))

    layers = [ExpertLayer("moe", "key{}", {"w": 1}, ["key{}"])]
    nodes = {11: node("a", (2, 0, 1)), 12: node("b", (1, 2, 0))}
    assert api(split(model()), nodes, expert_layers=layers).model["w"][0].tolist() == [10, 20, 30]


@both
def test_drift_alone_sends_targets_from_round_two_and_matches_nothing(api):
    seen = []
    nodes = pair(seen=seen, accuracy=None)
    done = api(model(), nodes, 2, {"lr": 0.1}, drift_features=SCOPE["drift_features"])
    assert done.model["stacked"][0].tolist() == [13.5, 23.5, 26]  # ¾ (10, 20, 30) + ¼ (24, 34, 14)
    assert drift_targets(seen[0]) == {} and [config["lr"] for config in seen] == [0.1, 0.1]
    targets = drift_targets(seen[1])
    found = {name: {k: v.tolist() for k, v in parts.items()} for name, parts in targets.items()}
    assert found == {"wide": {"mean": [1, -1], "var": [1, 1]}, "narrow": {"mean": [2], "var": [1]}}


@both
def test_elma_alone_needs_no_moments_and_sends_no_targets(api):
    seen = []
    nodes = pair(seen=seen, spoil=lambda answer: answer.fields.pop("scope-moments"))
    done = api(model(), nodes, 2, expert_layers=[LAYER])
    assert done.model["stacked"][0].tolist() == [11, 21, 31] and "scope-targets" not in seen[1]


def test_any_order_any_node_ids_and_either_api_give_the_same_bytes():
    def noisy(name, count):
        def node(number, arrays, config):
            rng = np.random.default_rng([number, count])
            pull = sum(parts["mean"].sum() for parts in drift_targets(config).values())
            trained = {
                key: np.asarray(value + pull + rng.normal(size=value.shape), value.dtype)
                for key, value in arrays.items()
            }
            fields = reply_fields(name, accuracy=rng.random(), moments=moments(rng.random()))
            return Answer(trained, count, fields)

        return node

    sites = [noisy("a", 3), noisy("b", 7), noisy("c", 11)]
    runs = [
        api(model(), dict(zip((11, 12, 13), order, strict=True)), 3, **SCOPE)
        for order in itertools.permutations(sites)
        for api in (message_api, legacy_api)
    ]
    assert all(run.bytes == runs[0].bytes and run.reports == runs[0].reports for run in runs)
    other = message_api(model(), dict(enumerate(sites, 11)), 3, seed=1, **SCOPE)
    assert [r.anchor for r in other.reports] != [r.anchor for r in runs[0].reports]


def with_array(name, value):
    return lambda answer: answer.arrays.update({name: value})


def with_field(name, value):
    return lambda answer: answer.fields.update({name: value})


def with_moments(value):
    return lambda answer: answer.fields.update(reply_fields("c", moments=value))


def with_count(value):
    return lambda answer: setattr(answer, "count", value)


FAULTS = {
    "'stacked' holds NaN": with_array("stacked", np.full((2, 3), np.nan)),
    "'stacked' holds NaN or infinity": with_array("stacked", np.full((2, 3), np.inf)),
    "has shape (3, 2), not (2, 3)": with_array("stacked", np.zeros((3, 2))),
    "has type float32, not float64": with_array("stacked", np.zeros((2, 3), np.float32)),
    "'narrow/var' has a negative variance": with_moments(moments(-1)),
    "moment 'wide/mean' holds NaN": with_moments(moments(np.nan)),
    "moment 'narrow/mean' is missing": with_moments({"wide": moments(1)["wide"]}),
    "'scope-moments' cannot be read": with_field("scope-moments", b"junk"),
    "'scope-accuracy' must be from 0 to 1, not 93.0": with_field("scope-accuracy", 93.0),
    "the field 'scope-moments' is missing": lambda answer: answer.fields.pop("scope-moments"),
    "the field 'scope-accuracy' is missing": lambda answer: answer.fields.pop("scope-accuracy"),
    "the metric 'loss' holds NaN": lambda answer: answer.metrics.update(loss=np.nan),
    "0, is impossible": with_count(0),
    "-5, is impossible": with_count(-5),
    "2.5, is impossible": with_count(2.5),
    f"{2**62}, is impossible": with_count(2**62),
}


@both
@pytest.mark.parametrize("reason", FAULTS)
def test_a_bad_reply_is_left_out_and_reported_by_site(api, reason, caplog):
    nodes = pair() | {13: site("c", 5, shift=9, spoil=FAULTS[reason])}
    done = api(model(), nodes, quorum=2, **SCOPE)
    assert done.bytes == api(model(), pair(), **SCOPE).bytes
    assert done.reports[0].sites == ["a", "b"] and reason in done.reports[0].left_out["c"]
    assert "c is left out" in caplog.text


@pytest.mark.parametrize(
    ("api", "reason"),
    [(message_api, "array 'stakced' is not expected"), (legacy_api, "it has 12 arrays, not 11")],
)
def test_below_the_quorum_the_run_fails(api, reason):
    with pytest.raises(ScopeError, match=f"quorum is 2.\n  a is left out: {reason}"):
        api(model(), pair(spoil=with_array("stakced", np.zeros(1))), **SCOPE)


@both
def test_duplicate_unknown_and_absent_names(api):
    nameless = site("x", spoil=lambda answer: answer.fields.pop("scope-site"))
    nodes = pair() | {13: site("c"), 14: site("c"), 15: site("z"), 16: nameless}
    report = api(model(), nodes, quorum=2, sites=["a", "b", "c", "d"], **SCOPE).reports[0]
    assert report.sites == ["a", "b"] and report.missing == ["d"]
    assert report.left_out["c"] == "2 replies carry this name"
    assert "not one of a, b, c, d" in report.left_out["z"]
    assert "'scope-site' is missing" in report.left_out["unnamed node 16"]


@both
def test_a_site_that_falls_silent_or_fails_is_named(api):
    def silent(number, *rest):
        return site("c")(number, *rest) if number == 1 else None

    def failing(number, *rest):
        if number == 2:
            raise RuntimeError("Node Unavailable")
        return site("d")(number, *rest)

    nodes = pair() | {13: silent, 14: failing}
    report = api(model(), nodes, 2, quorum=2, **SCOPE).reports[1]
    assert list(report.left_out) == report.missing == ["c", "d"]
    assert "Node Unavailable" in report.left_out["d"]
    with pytest.raises(ScopeError, match=r"(?s)Round 2 .* quorum is 3.*Nothing came from: c, d"):
        api(model(), nodes, 2, quorum=3, **SCOPE)


@both
def test_the_wait_for_nodes_ends_and_names_who_is_missing(api):
    options = {"sites": ["a", "b", "c"], "connect_timeout": 0.1}
    with pytest.raises(ScopeError, match=r"2 of 3 nodes are connected after 0.1 s.*a, b, c"):
        api(model(), pair(), **options)
    assert api(model(), pair(), quorum=2, **options).reports[0].missing == ["c"]

    def leaves(*request):
        del nodes[13]
        return site("c")(*request)

    nodes = pair() | {13: leaves}
    with pytest.raises(ScopeError, match=r"Round 2 .*Missing: c\."):
        message_api(model(), nodes, 2, **options)


def test_the_legacy_wait_for_a_reply_has_a_limit():
    for timeout, expected in ((None, 3600), (20, 20)):
        sent = legacy_api(model(), pair(), timeout=timeout).grid.sent
        assert {message.metadata.ttl for message in sent} == {expected}


@both
def test_sampling(api):
    nodes = {11 + number: site(name) for number, name in enumerate("abcdef")}
    for options, size in (({}, 3), ({"min_train_nodes": 4}, 4), ({"quorum": 5}, 5)):
        reports = api(
            model(), nodes, 4, fraction_train=0.5, sites=list("abcdef"), **options
        ).reports
        assert [(len(report.sites), report.missing) for report in reports] == [(size, [])] * 4


def test_evaluation_and_metrics():
    nodes = pair() | {13: site("c", spoil=lambda answer: answer.metrics.update(loss=np.inf))}
    options = {"fraction_evaluate": 1, "quorum": 2}
    nodes[11] = site("a", 3, spoil=lambda answer: answer.metrics.update(only_a=5))
    result = message_api(model(), nodes, **options).result
    assert dict(result.train_metrics_clientapp[1]) == {"loss": 1, "only_a": 5}
    assert dict(result.evaluate_metrics_clientapp[1]) == {"loss": 1, "only_a": 5}

    shown = []
    history = legacy_api(
        model(),
        nodes,
        fit_metrics_aggregation_fn=lambda results: shown.extend(results) or {},
        evaluate_metrics_aggregation_fn=lambda results: {"sites": len(results)},
        evaluate_fn=lambda number, arrays, config: (float(arrays[2][0, 0]), {}),
        **options,
    ).result
    assert shown == [(3, {"loss": 0, "only_a": 5}), (1, {"loss": 4})]
    assert history.losses_distributed == [(1, 1)]
    assert history.metrics_distributed == {"sites": [(1, 2)]}
    assert history.losses_centralized == [(0, 10), (1, 13.5)]


def layer(*arguments):
    return {"expert_layers": [ExpertLayer("moe", *arguments)]}


@both
@pytest.mark.parametrize(
    ("options", "text"),
    [
        (layer("gate", {"gate": 1, "stakced": 1}), "'moe'.*Did you mean 'stacked'"),
        (layer("gate", {"gate": 1, "stacked": 0}), "has 3 experts, but 'stacked' has 2"),
        (layer("gate", {"gate": 2}), "no axis 2"),
        (layer("gate", {"stacked": 1}), "need an entry in `axes`"),
        (layer("gate", {"gate": 1}, ["own"]), "needs {}"),
        (layer("gate", {"gate": 1}, ["owl.{}"]), "no array or module 'owl.0'"),
        (layer("gate", {"gate": 1}, ["own.{}", "own.{}.scale"]), "declared twice"),
        ({"expert_layers": LAYER}, "list of ExpertLayer"),
        ({"drift_features": ["wide"]}, "names to widths"),
        ({"elma_temp": 0}, "elma_temp"),
        ({"quorum": 0.5}, "number of sites"),
        ({"quorum": 3, "sites": ["a", "b"]}, "cannot be met"),
        ({"connect_timeout": None}, "connect_timeout"),
        ({"fraction_train": 2}, "from 0 to 1"),
    ],
)
def test_bad_options_name_the_cause(api, options, text):
    with pytest.raises(ScopeError, match=text):
        api(model(), pair(), **options)
