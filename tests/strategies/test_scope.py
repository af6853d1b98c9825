import itertools
import re
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest
from flwr.common import Code, FitRes, Status, ndarrays_to_parameters, parameters_to_ndarrays
from flwr.server import Server, SimpleClientManager
from flwr.server.client_proxy import ClientProxy
from flwr.supercore.task_identity import TaskIdentity

from scope_flwr import wire
from scope_flwr.clients import drift_targets, reply_fields
from scope_flwr.config import resolve
from scope_flwr.errors import ScopeError
from scope_flwr.flower.messages import failure
from scope_flwr.strategies.context import RunContext
from scope_flwr.strategies.scope import ScopeStrategy
from scope_flwr.wire import Packet, Step
from tests.helpers import random_values, same
from tests.plugin.loops import Answer, legacy_api, message_api

COUNTS = {"a": 10, "b": 30, "c": 7}


def strategy(**changes):
    settings = resolve(
        {"head_init": "random", "comm": 3, "private_blocks_count": 2}
        | {"calibrate": False, "flag_unfamiliar": False, "select_margin": 0}
        | {"secure_aggregation": False, "local_steps": 50}  # The made-up replies move that far.
        | changes
        | {"adapter_blocks": "odd"}
    )
    backbone = SimpleNamespace(width=64, feature_width=64, depth=4, fingerprint="abc")
    server = ScopeStrategy(RunContext(settings, COUNTS, ["x", "y"], backbone), lambda event: None)
    server.events = []
    server.record = server.events.append
    return server


def reply(server, site, seed, incoming=((1, 1), (2, 2)), damage=None, number=1):
    layout, values = server.layout, random_values(server.layout, seed)
    moments = {name: np.full(s, seed, np.float32) for name, s in layout.moment_shapes().items()}
    sections = {
        "model": {name: values[name] for name in layout.shared_shapes()},
        "moments": moments,
    }
    fields = {"fingerprint": "abc", "incoming": incoming, "local": [[1, 2], [2, 2]]}
    fields |= {"site": site, "step": server.steps[number - 1]}
    fields |= {"losses": {"loss": 1.0}, "expert_use": {}, "seconds": {}}
    packet = Packet(sections, fields)
    if damage:
        damage(packet)
    arrays, header = wire.pack(packet)
    result = FitRes(Status(Code.OK, ""), ndarrays_to_parameters(arrays), COUNTS[site], header)
    return SimpleNamespace(cid=site), result


def second_request(server, site="a"):
    manager = SimpleNamespace(all=lambda: {name: name for name in COUNTS})
    ins = dict(server.configure_fit(2, ndarrays_to_parameters([]), manager))[site]
    return wire.unpack(parameters_to_ndarrays(ins.parameters), ins.config)


def sent(server):
    return wire.flatten(second_request(server).sections)


@pytest.mark.parametrize("rule", ["elma", "fedavg"])
def test_replies_in_any_order_give_the_same_bytes(rule):
    outcomes = []
    for order in itertools.permutations(enumerate(COUNTS, 1)):
        server = strategy(agg_strategy=rule)
        server.aggregate_fit(1, [reply(server, site, seed) for seed, site in order], [])
        outcomes.append(sent(server))
    assert all(same(outcomes[0], other) for other in outcomes)
    np.testing.assert_allclose(outcomes[0]["targets/mean"], (10 * 1 + 30 * 2 + 7 * 3) / 47)


@pytest.mark.parametrize(
    ("measure", "chosen"), [("accuracy", 1), ("balanced_accuracy", 3)], ids=str
)
def test_the_round_is_chosen_on_validation_and_keeps_its_own_library(measure, chosen):
    server = strategy(select_by=measure)
    # Round 1's model ignores the rare class; rounds 2 and 3 tie.
    scored = [[[0, 0], [0, 0]], [[97, 0], [97, 3]], [[90, 3], [97, 3]], [[90, 3], [97, 3]]]
    for number, incoming in enumerate(scored, 1):
        closing = (lambda packet: packet.sections.clear()) if number == 4 else None
        replies = [reply(server, site, number, incoming, closing, number) for site in COUNTS]
        server.aggregate_fit(number, replies, [])
    outcome = server.outcome()
    assert outcome.summary["selected_round"] == chosen
    assert {source.moments["mean"][0, 0] for source in outcome.model.library} == {chosen}
    head = random_values(server.layout, chosen)["head.weight"]
    np.testing.assert_allclose(outcome.model.shared["head.weight"], head, atol=1e-7)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda p: p.sections["model"]["head.bias"].fill(np.nan), "head.bias' holds NaN"),
        (lambda p: p.sections["model"].pop("head.bias"), "head.bias' is missing"),
        (lambda p: p.sections["model"].update({"block1_qkv.a": np.zeros(1)}), "not expected"),
        (lambda p: p.sections["model"].update({"head.bias": np.zeros(2)}), "has type float64"),
        (lambda p: p.sections["moments"]["var"].fill(-1), "negative variance"),
        (lambda p: p.fields.update(fingerprint="other"), "backbone"),
        (lambda p: p.sections["model"].update({"head.bias": np.zeros(3, "f")}), r"\(3,\), not"),
        (lambda p: p.fields.update(site="a"), "signed with the name 'a'"),
        (lambda p: p.fields.update(step=["train", 0]), "another exchange"),
        (lambda p: p.fields.update(local=[[3, 2], [2, 2]]), "impossible counts"),
        (lambda p: p.fields.update(losses={"loss": float("nan")}), "finite number"),
        (lambda p: p.fields.update(local=[[1, "2"], [2, 2]]), "'local' is malformed"),
        (lambda p: p.fields.update(local=None), "'local' is malformed"),
        (lambda p: p.fields.update(losses={}), "lacks 'loss'"),
        (lambda p: p.fields.update(expert_use={"block3_qkv": 1}), "'expert_use' is malformed"),
        (lambda p: p.fields.pop("losses"), "'losses' is missing"),
    ],
)
def test_a_bad_reply_is_named_and_never_averaged(damage, message):
    def replies(server):
        return [reply(server, s, ord(s), damage=damage if s == "b" else None) for s in COUNTS]

    strict, lenient, without = strategy(), strategy(quorum=0.6), strategy(quorum=0.6)
    with pytest.raises(ScopeError, match=f"At b: .*{message}"):
        strict.aggregate_fit(1, replies(strict), [])
    assert sent(strict) == {}
    lenient.aggregate_fit(1, replies(lenient), [])
    without.aggregate_fit(1, replies(without)[::2], [])
    assert re.search(message, lenient.events[0]["causes"]["b"])
    assert same(sent(lenient), sent(without)) and sent(lenient)
    assert [second_request(lenient, s).fields["trained"] for s in "ab"] == [1, 0]


def test_a_site_cannot_claim_more_validation_images_than_it_joined_with():
    server = strategy(quorum=0.5)
    server.context.validation.update(a=4, b=4, c=5)
    server.aggregate_fit(1, [reply(server, site, 1) for site in COUNTS], [])
    assert list(server.events[0]["causes"]) == ["c"]


def test_an_impossible_count_or_an_unreadable_reply_is_left_out():
    server = strategy(quorum=0.3)
    replies = [reply(server, site, 1) for site in COUNTS]
    replies[0][1].num_examples = 10**9
    replies[1][1].parameters.tensors[0] = b"no array"
    server.aggregate_fit(1, replies, [])
    causes = server.events[0]["causes"]
    assert "1000000000 training images" in causes["a"] and "cannot be read" in causes["b"]


@pytest.mark.parametrize(
    ("changes", "needed"), [({}, 3), ({"sites": "a+b+c"}, 2), ({"quorum": 0.34}, 2)]
)
def test_the_quorum(changes, needed):
    assert strategy(**changes).needed(Step(wire.TRAIN, 1)) == needed


def test_rounds_are_compared_over_the_sites_that_scored_both():
    server = strategy(quorum=0.5, comm=2)
    easy, hard, less = [[10, 10], [10, 10]], [[0, 0], [10, 10]], [[9, 9], [10, 10]]
    scored = [dict.fromkeys("abc", hard), {"a": easy, "b": easy, "c": hard}, {"a": less, "b": less}]
    for number, own in enumerate(scored, 1):
        closing = (lambda packet: packet.sections.clear()) if number == 3 else None
        replies = [reply(server, site, 1, own[site], closing, number) for site in own]
        server.aggregate_fit(number, replies, [])
    assert server.outcome().summary["selected_round"] == 1  # though 90% is above its 67%


def test_failures_with_one_cause_are_told_once():
    failures = [(SimpleNamespace(cid=site), failure("No room.")) for site in "cba"]
    with pytest.raises(
        ScopeError, match=r"^Round 1 failed: its quorum is 3.\nAt a, b, c: No room.$"
    ):
        strategy().aggregate_fit(1, [], failures)


def test_importing_the_strategy_loads_neither_torch_nor_ray():
    code = "import sys, scope_flwr.strategies.scope; print({'torch', 'ray'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


@pytest.mark.parametrize(("temperature", "anchors"), [(0.01, {"c"}), (100, set(COUNTS))])
def test_a_low_elma_temp_makes_the_best_site_the_anchor(temperature, anchors):
    def perfect(packet):
        packet.fields["local"] = [[2, 2], [2, 2]]

    server = strategy(elma_temp=temperature, comm=12)
    events = server.events
    for number in range(1, 13):
        replies = [
            reply(server, s, 1, damage=perfect if s == "c" else None, number=number) for s in COUNTS
        ]
        server.aggregate_fit(number, replies, [])
    assert {event["anchor"] for event in events if event["event"] == "train"} == anchors


def test_the_plugin_gives_the_same_bytes_from_the_same_replies(monkeypatch):
    for name in ("_task_id", "_run_id", "_node_id"):  # Flower builds a Message only inside a run
        monkeypatch.setattr(TaskIdentity, name, 1)
    server = strategy(elma_temp=2, seed=5)
    layout, start, answers = server.layout, server.global_model(), {}
    for number in (1, 2, 3):
        results = [reply(server, s, 10 * number + k, number=number) for k, s in enumerate(COUNTS)]
        for proxy, result in results:
            sent_back = wire.unpack(parameters_to_ndarrays(result.parameters), result.metrics)
            moments = {"all": {k: v.ravel() for k, v in sent_back.sections["moments"].items()}}
            fields = reply_fields(proxy.cid, accuracy=0.75, moments=moments)
            model = {name: sent_back.sections["model"][name] for name in start}
            answers[proxy.cid, number] = Answer(model, COUNTS[proxy.cid], fields)
        server.aggregate_fit(number, results, [])
        if number == 2:
            targets = server.latest.sections["targets"]

    def node(site):
        def answer(number, arrays, config):
            if number == 3:
                assert same(drift_targets(config)["all"], targets)
            return answers[site, number]

        return answer

    options = {
        "expert_layers": layout.expert_layers(layout.shared_slots),
        "elma_temp": 2,
        "seed": 5,
    }
    options["drift_features"] = {"all": targets["mean"].size}
    rounds = [event for event in server.events if event["event"] == "train"]
    orders = [
        order for site in rounds[-1]["sites"].values() for order in site["expert_order"].values()
    ]
    assert any(order != sorted(order) for order in orders)
    for api in (message_api, legacy_api):
        found = api(start, {n: node(site) for n, site in enumerate("cab", 7)}, rounds=3, **options)
        assert same(found.model, server.latest.model)
        assert [report.anchor for report in found.reports] == [event["anchor"] for event in rounds]


class Echo(ClientProxy):
    """A site that adds one to the head's bias, and gets half its validation images right."""

    def __init__(self, site, server):
        super().__init__(site)
        self.server = server

    def fit(self, ins, timeout, group_id):
        request = wire.unpack(parameters_to_ndarrays(ins.parameters), ins.config)
        step = Step(*request.fields["step"])

        def fill(packet):
            packet.sections["model"] |= request.sections.get("model", {})
            packet.sections["model"]["head.bias"] = packet.sections["model"]["head.bias"] + 1
            if step.kind != wire.TRAIN:
                packet.sections.clear()

        number = self.server.steps.index(step) + 1
        return reply(self.server, self.cid, 1, damage=fill, number=number)[1]

    get_properties = get_parameters = evaluate = reconnect = None


def test_flowers_own_server_gets_the_model_and_the_metrics():
    ours, manager = strategy(), SimpleClientManager()
    for site in COUNTS:
        manager.register(Echo(site, ours))
    flower = Server(client_manager=manager, strategy=ours)
    history, _ = flower.fit(len(ours.steps), None)
    names = sorted(ours.layout.shared_shapes())
    model = dict(zip(names, parameters_to_ndarrays(flower.parameters), strict=True))
    assert same(model, ours.latest.model)
    assert history.metrics_distributed_fit["loss"] == [(1, 1.0), (2, 1.0), (3, 1.0)]
    assert history.metrics_distributed_fit["accuracy"] == [(2, 0.5), (3, 0.5), (4, 0.5)]


def test_the_strategy_starts_from_the_parameters_that_it_is_given():
    server, manager = strategy(), SimpleNamespace(all=lambda: dict.fromkeys(COUNTS))
    given = [a + 1 for a in parameters_to_ndarrays(server.initialize_parameters(manager))]
    (_, ins), *_ = server.configure_fit(1, ndarrays_to_parameters(given), manager)
    model = wire.unpack(parameters_to_ndarrays(ins.parameters), ins.config).sections["model"]
    assert same(model, dict(zip(sorted(model), given, strict=True)))
    with pytest.raises(ScopeError, match="not this model's"):
        strategy().configure_fit(1, ndarrays_to_parameters(given[1:]), manager)
