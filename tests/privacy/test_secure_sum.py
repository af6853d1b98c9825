"""Secure sums between the real server and the real nodes' code, with every reply on record."""

import itertools
import json
import math

import numpy as np
import pytest
from flwr.common import Code, FitIns

from scope_flwr.config import find_method, resolve
from scope_flwr.errors import ScopeError, SharedError
from scope_flwr.federation.coordinator import Checkpoints
from scope_flwr.privacy import primitives, summands
from scope_flwr.protocol.scope import Trunk
from scope_flwr.report import write_report
from scope_flwr.simulation.run import simulate
from scope_flwr.store.folder import RunFolder
from tests.deploy.helpers import packet_of, rewritten, step_of
from tests.helpers import tensors
from tests.methods.helpers import train

IN_CLEAR = {"elma_at": "sites", "ttablend_target": "none"}
SECURE = {"secure_aggregation": True}
D = 3  # the fourth site's node


def order_of(ins):
    return json.loads(ins.config.get("secure", "{}"))


def at(ins, step, stage):
    return step_of(ins) == step and order_of(ins).get("stage") == stage


def with_order(ins, **changes):
    return FitIns(ins.parameters, ins.config | {"secure": json.dumps(order_of(ins) | changes)})


def assert_close(found, wanted, tolerance=2e-3):
    assert found.keys() == wanted.keys()
    for name, array in wanted.items():
        gap = found[name] - array
        if name.endswith(
            ("qkv.bias", "qkv:bias")
        ):  # the keys' changes no output, so Adam follows its rounding
            gap.reshape(3, -1)[1] = 0
        assert np.linalg.norm(gap) <= tolerance * np.linalg.norm(array) + 1e-5, name


def readable_sums(heard):
    """Do the most that the coordinator can with all that it was sent, lost replies too.

    Return, for each exchange, the sets of sites whose sum it can open. Fail if it can open less.
    """
    attempts, sums = {}, {}
    for site, ins, result in heard:
        if result.status.code != Code.OK:
            continue
        packet, order = packet_of(result), order_of(ins)
        if step_of(ins)[0] != "hello":
            assert packet.fields.keys() <= {"site", "step", "fingerprint", "seconds", "secure"}
        assert packet.sections.keys() == ({"masked"} if order.get("stage") == "mask" else set())
        if order:
            own = attempts.setdefault((step_of(ins), order["attempt"]), {"summed": set()})
            own.setdefault(order["stage"], {})[site] = packet
            own["summed"] |= {tuple(order["summed"])} if order["stage"] == "open" else set()
    for (step, _), attempt in attempts.items():
        assert len(attempt["summed"]) <= 1  # so it never has shares of both of a site's secrets
        keys = {site: one.fields["secure"]["keys"] for site, one in attempt["keys"].items()}
        places = {site: n for n, site in enumerate(sorted(attempt.get("share", {})))}
        for site, packet in attempt.get("mask", {}).items():
            vector = packet.sections["masked"]["vector"].copy()
            shares = {
                places[helper]: bytes.fromhex(one.fields["secure"]["shares"][site])
                for helper, one in attempt.get("open", {}).items()
            }
            secret = primitives.combine(shares) if shares else bytes(32)
            if primitives.derive(secret, "check").hex() == keys[site]["own"]:
                vector -= primitives.mask(secret, len(vector))
            elif primitives.public_key(secret).hex() == keys[site]["pair"]:  # its reply came late
                for other in places.keys() - {site}:
                    public = bytes.fromhex(keys[other]["pair"])
                    vector -= primitives.pair_mask(secret, public, site < other, len(vector))
            # A true value is below 2⁴⁸ here, as one in 30,000 uniform ones is.
            assert (np.abs(vector.view(np.int64)) < 2**48).sum() <= 2 + len(vector) / 1000
        sums.setdefault(step, set()).update(attempt["summed"])
    return sums


def test_shares_and_masks():
    secret = primitives.new_secret()
    shares = dict(enumerate(primitives.split(secret, 3, 5)))
    for size, works in ((2, False), (3, True)):
        for chosen in itertools.combinations(shares, size):
            assert (primitives.combine({n: shares[n] for n in chosen}) == secret) == works
    other = primitives.new_secret()
    first = primitives.pair_mask(secret, primitives.public_key(other), True, 10_000)
    second = primitives.pair_mask(other, primitives.public_key(secret), False, 10_000)
    assert (
        not (first + second).any() and abs(np.unpackbits(first.view(np.uint8)).mean() - 0.5) < 0.01
    )


def test_fixed_point_keeps_large_and_small_values_and_never_wraps():
    values = {"x": np.array([[-3e9, 1e-6], [0.5, 8.25]])}
    total = sum(summands.encode(values, 3) for _ in range(3))
    np.testing.assert_allclose(summands.decode(total, {"x": (2, 2)})["x"], 3 * values["x"], 0, 3e-8)
    for bad, cause in ((3e10, "too large"), (math.nan, "NaN")):
        with pytest.raises(SharedError, match=cause):
            summands.encode({"x": np.array([1, bad])}, 3)
    with pytest.raises(SharedError, match="cannot be summed"):
        summands.summands(Trunk(private={"x": np.ones(1)}), 1)


@pytest.mark.parametrize(
    "given",
    [
        {"method": "scope"},
        {"method": "scope", "common_start": False, "head_init": "random", "comm": 1},
        {"method": "fedprox", "recipe_of": "scope"},
        {"method": "frozen", "site_centring": True},
    ],
    ids=str,
)
def test_the_model_is_that_of_the_same_matching_in_the_clear(tiny, tmp_path, given):
    values = {k: v for k, v in tiny.items() if k not in find_method(given["method"]).fixed} | given
    clear, secure = (
        simulate(resolve(values | mode | {"output_dir": tmp_path / str(number)}))
        for number, mode in enumerate((IN_CLEAR, SECURE))
    )
    assert_close(tensors(secure), tensors(clear))
    for key in ("selected_round", "test_accuracy", "upload_values"):
        assert secure.result()[key] == clear.result()[key]
    assert secure.result()["validation"]["accuracy"] == clear.result()["validation"]["accuracy"]
    losses = [[e["loss"] for e in one.events() if e["event"] == "train"] for one in (clear, secure)]
    np.testing.assert_allclose(*losses, atol=1e-4)


def test_fed_mcd_declares_that_it_only_averages_and_so_has_secure_sums(tiny, tmp_path):
    clear, secure = (
        train(tiny, tmp_path / str(mode), "fed_mcd", secure_aggregation=mode)
        for mode in (False, True)
    )
    assert_close(tensors(secure), tensors(clear))


def test_a_secure_run_repeats_bit_for_bit_and_has_a_report(run):
    first, second = run(**SECURE), run(**SECURE)
    assert first.model.read_bytes() == second.model.read_bytes()
    assert not any("loss" in own for e in first.events() for own in e.get("sites", {}).values())
    assert "only their sums over three sites" in write_report(first.path)[0].read_text()


def test_matching_at_the_sites_renumbers_experts_that_start_apart(run):
    apart = {"common_start": False, "ttablend_target": "none", "comm": 1, "select_by": "last"}
    matched, plain = (
        tensors(run(elma_at="sites", **apart)),
        tensors(run(agg_strategy="fedavg", **apart)),
    )
    name = "shared/block3_qkv.signatures"
    assert not np.allclose(matched[name], plain[name])
    np.testing.assert_allclose(matched[name].sum(axis=1), plain[name].sum(axis=1), atol=1e-6)


@pytest.mark.parametrize(
    ("stage", "late"),
    [("keys", False), ("share", True), ("mask", False), ("mask", True), ("open", False)],
)
def test_a_round_survives_a_drop_out_and_shows_nothing_of_that_site(sites, tmp_path, stage, late):
    def fails(number, ins):
        return number == D and at(ins, ("train", 1), stage)

    sites.add("d")
    if late:
        sites.loses = fails
    else:
        sites.tamper = lambda number, ins: None if fails(number, ins) else ins
    secure = sites.train(**SECURE, comm=1, select_by="last")
    sums, summed = readable_sums(sites.heard), "abcd" if stage == "open" else "abc"
    assert sums.pop(("train", 1)) == {tuple(summed)}
    assert len(sums) == 5 and all(own == {tuple("abcd")} for own in sums.values())
    assert bool(secure.result()["warnings"]) == (stage != "open")

    sites.folder, sites.loses = RunFolder(tmp_path / "clear"), lambda number, ins: False
    sites.tamper = lambda n, ins: (
        None if (n, step_of(ins)) == (D, ("train", 1)) and stage != "open" else ins
    )
    assert_close(tensors(secure), tensors(sites.train(**IN_CLEAR, comm=1, select_by="last")), 1e-4)


def test_a_sum_of_two_is_never_opened_and_the_retry_has_new_masks(sites):
    sites.loses = lambda number, ins: not number and at(ins, ("train", 1), "mask")
    with pytest.raises(ScopeError, match=r"Round 1 failed: its quorum is 3.\nAt c: No reply"):
        sites.train(**SECURE, comm=1)
    assert readable_sums(sites.heard)["train", 1] == set()
    sites.loses = lambda number, ins: False
    assert not sites.resume().result()["warnings"]
    assert readable_sums(sites.heard)["train", 1] == {tuple("abc")}
    first, second = (
        packet_of(result).sections["masked"]["vector"]
        for site, ins, result in sites.heard
        if site == "a" and at(ins, ("train", 1), "mask")
    )
    assert (first != second).all()


@pytest.fixture
def crash_after_round_1(sites, monkeypatch):
    """The sum has been opened, and the checkpoint has not been written."""
    sites.add("d")
    save = Checkpoints.save

    def train():
        with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
            patch.setattr(Checkpoints, "save", lambda s, c: save(s, c) if not c.round else 1 / 0)
            sites.train(**SECURE, comm=1)

    return train


def test_a_site_that_missed_a_sum_stays_out_of_its_repeat(sites, crash_after_round_1):
    sites.loses = lambda number, ins: number == D and at(ins, ("train", 1), "mask")
    crash_after_round_1()
    sites.loses = lambda number, ins: False
    assert "has been opened over a, b, c, without it" in sites.resume().result()["warnings"][0]
    assert readable_sums(sites.heard)["train", 1] == {tuple("abc")}


def test_a_sum_is_not_repeated_without_one_of_its_sites(sites, crash_after_round_1):
    crash_after_round_1()
    sites.tamper = lambda number, ins: None if number == D and order_of(ins) else ins
    with pytest.raises(ScopeError, match=r"At d: .* cannot be repeated without it"):
        sites.resume()

    # Nor do the sites go along with a server that does not keep to that.
    def forgetful(number, ins, answer=sites.answer):
        result = answer(number, ins)
        if order_of(ins).get("stage") == "keys":
            fields = json.loads(result.metrics["fields"])
            fields["secure"]["opened"] = {}
            result.metrics["fields"] = json.dumps(fields)
        return result

    sites.answer = forgetful
    with pytest.raises(ScopeError, match=r"At a, b, c: It has helped to open the sum of round 1"):
        sites.resume()


def test_the_set_up_has_one_set_of_sites(sites):
    sites.add("d")
    sites.tamper = lambda number, ins: None if (number, step_of(ins)[0]) == (D, "head") else ins
    with pytest.raises(ScopeError, match="set-up has been opened over a, b, c, d"):
        sites.train(**SECURE)


@pytest.mark.parametrize(
    ("stage", "change", "cause"),
    [
        ("keys", lambda order: {"invited": ["a", "b"]}, "not those of this run's rounds"),
        ("keys", lambda order: {"topics": ["another"]}, "not the one that its keys were made for"),
        ("mask", lambda o: {"sealed": {k: o["sealed"][k] for k in "ab"}}, "fewer than 3 sites"),
        (
            "mask",
            lambda o: {"sealed": o["sealed"] | {"b": o["sealed"]["c"]}},
            "changed on their way",
        ),
        ("open", lambda order: {"summed": ["a", "b"]}, "fewer than 3 sites"),
        (
            "share",
            lambda o: {"keys": o["keys"] | {"b": o["keys"]["b"] | {"pair": "11" * 32}}},
            "not signed by b",
        ),
    ],
)
def test_a_site_refuses_an_order_that_would_expose_it(sites, stage, change, cause):
    def tamper(number, ins):
        order = order_of(ins)
        return with_order(ins, **change(order)) if order.get("stage") == stage else ins

    sites.tamper = tamper
    with pytest.raises(ScopeError, match=f"At a.*{cause}"):
        sites.train(**SECURE)


def test_the_set_up_waits_for_a_site_that_it_cannot_do_without(sites):
    lost = iter([True])
    sites.add("d")
    sites.loses = lambda n, ins: n == D and at(ins, ("head", 0), "keys") and next(lost, False)
    assert not sites.train(**SECURE, comm=1).result()["warnings"]


def test_a_masked_upload_cannot_be_asked_for_again_in_the_clear(sites):
    sites.train(**SECURE, comm=1)
    ins = next(ins for site, ins, _ in sites.heard if site == "c" and at(ins, ("train", 1), "mask"))
    refusal = sites.answer(0, rewritten(ins, secure_aggregation=False)).status.message
    assert "not those with which it joined" in refusal


def test_a_request_without_an_order_gets_nothing_in_the_clear(sites):
    def tamper(number, ins):
        plain = {key: value for key, value in ins.config.items() if key != "secure"}
        return FitIns(ins.parameters, plain) if at(ins, ("train", 1), "mask") else ins

    sites.tamper = tamper
    with pytest.raises(ScopeError, match="Round 1 failed"):
        sites.train(**SECURE)
    assert readable_sums(sites.heard)["train", 1] == set()


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ({"sites": "a+b"}, "at least 3 sites in every round, and this run has 2"),
        ({"sites": "a+b+c+d", "client_fraction": 0.5}, "at least 3 sites"),
        ({"sites": "+".join(f"s{n}" for n in range(65))}, "at most 64"),
        ({"ttablend_target": "layer_wise"}, "needs ttablend_target=none, because a blend"),
        *(
            ({"method": name}, "only their sum")
            for name in ("fedpall", "dualadapt", "arith", "transfed")
        ),
    ],
)
def test_what_cannot_be_summed_is_refused_with_the_reason(given, cause):
    with pytest.raises(ScopeError, match=cause):
        resolve(SECURE | given)


def test_a_simulation_of_two_sites_is_refused(run):
    with pytest.raises(ScopeError, match="at least 3 sites"):
        run(**SECURE, source_domains="red+blue")
