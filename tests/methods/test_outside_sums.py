"""A user's method under secure aggregation, and with replies that are added up in groups."""

import pytest

from scope_flwr.config import resolve
from scope_flwr.errors import ScopeError
from scope_flwr.store.folder import RunFolder
from tests.helpers import ROOT, tensors
from tests.methods.helpers import listen, of_kind, write
from tests.privacy.test_secure_sum import IN_CLEAR, SECURE, assert_close

GROUPED = {"clients_per_domain": 2, "reply_groups": 2}
QUICK = {"comm": 1, "select_by": "last", "estimate_new_site": False, "max_per_class": 7}


def method(tmp_path, role, body):
    package, base = (
        ("clients", "ScopeClient") if role == "client" else ("strategies", "ScopeStrategy")
    )
    code = f"from scope_flwr.{package} import {base}\n\nclass Mine({base}):\n    {body}"
    return write(tmp_path, f"extends: scope\n{role}: idea:Mine", code)


@pytest.mark.parametrize(
    "given",
    [
        {"method": str(ROOT / "examples/new-method/compact.yaml")},
        {"aggregator": f"{ROOT}/examples/extensions/aggregator.py:Momentum"},
    ],
    ids=["a loss and a strategy", "an aggregator"],
)
def test_the_examples_give_under_a_secure_sum_what_they_give_in_the_clear(run, given):
    clear, secure = (run(**given, **mode, **QUICK | {"comm": 2}) for mode in (IN_CLEAR, SECURE))
    assert_close(tensors(secure), tensors(clear))


@pytest.mark.parametrize(
    ("mode", "names"), [(SECURE, ["blue+green+red"]), (GROUPED, None)], ids=["secure", "grouped"]
)
def test_every_exchange_passes_through_aggregate_fit(run, tmp_path, mode, names):
    body = """def aggregate_fit(self, number, results, failures):
        sums = {proxy.cid: len(getattr(result, "sites", "")) for proxy, result in results}
        step = self.steps[number - 1]
        self.record({"event": "note", "round": step.round, "text": step.kind, "sums": sums})
        return super().aggregate_fit(number, results, failures)"""
    folder = run(method=method(tmp_path, "strategy", body), **QUICK, **mode)
    seen = {event["text"]: event["sums"] for event in folder.events() if "sums" in event}
    assert list(seen)[-6:] == ["count", "head", "train", "score", "assess", "finish"]
    assert list(seen["train"].values()) == [3] * (1 if names else 2)
    assert list(seen["train"]) == (names or list(seen["head"]))


READS_MODELS = "def aggregate(self, round): return round.models[0]"


def test_reading_each_model_is_refused_before_any_site_works(run, tmp_path, monkeypatch):
    heard = listen(monkeypatch)
    with pytest.raises(ScopeError, match=r"Mine.aggregate reads `round.models`.*only their sum"):
        run(method=method(tmp_path, "strategy", READS_MODELS), **SECURE)
    assert not heard


def test_reading_each_model_only_later_is_refused_then(run, tmp_path):
    body = (
        "def aggregate(self, round): return round.mean() if round.number < 2 else round.models[0]"
    )
    with pytest.raises(ScopeError, match=r"reads `round.models` in round 2"):
        run(method=method(tmp_path, "strategy", body), **SECURE, output_dir=tmp_path / "out")
    assert RunFolder(tmp_path / "out").result() is None


def test_many_sites_are_not_grouped_for_a_strategy_that_reads_each_model(run, tmp_path):
    folder = run(method=method(tmp_path, "strategy", READS_MODELS), **QUICK, **GROUPED)
    assert "anchor" in next(event for event in folder.events() if event["event"] == "train")


@pytest.mark.parametrize("hook", ["learn", "refuse", "uploads", "participants", "round_steps"])
def test_a_hook_that_deals_with_single_sites_rules_a_secure_sum_out(tmp_path, hook):
    idea = method(tmp_path, "strategy", f"def {hook}(self, *arguments): ...")
    with pytest.raises(ScopeError, match=f"since Mine overrides `{hook}`"):
        resolve({"method": idea} | SECURE)


def test_a_method_that_fixes_a_blend_rules_a_secure_sum_out(tmp_path):
    idea = write(tmp_path, "extends: scope\nfixed: {ttablend_target: shared}")
    with pytest.raises(ScopeError, match="fixes ttablend_target, and a blend needs"):
        resolve({"method": idea} | SECURE)


def test_a_users_client_gets_no_field_past_the_mask(run, tmp_path, monkeypatch):
    body = """def work(self, step, request, reply):
        super().work(step, request, reply)
        reply.fields |= {"mine": 7.25, "epsilon": 7.25, "unit": "7.25", "site": "7.25"}
        reply.fields["seconds"]["mine"] = 7.25"""
    heard = listen(monkeypatch)
    run(method=method(tmp_path, "client", body), **QUICK, **SECURE)
    masked = [reply for *_, reply in of_kind(heard, "train") if reply.sections]
    assert len(masked) == 3
    for reply in masked:
        assert reply.sections.keys() == {"masked"} and reply.fields["seconds"].keys() == {"total"}
        assert reply.fields.keys() == {"site", "step", "fingerprint", "seconds", "secure"}


def test_a_users_client_gets_no_array_past_the_mask(run, tmp_path, monkeypatch):
    body = """def work(self, step, request, reply):
        super().work(step, request, reply)
        reply.sections["mine"] = reply.model"""
    heard = listen(monkeypatch)
    with pytest.raises(ScopeError, match="'mine' cannot be summed, so it is not sent"):
        run(method=method(tmp_path, "client", body), **QUICK, **SECURE)
    assert not any(reply.sections for *_, reply in of_kind(heard, "train"))


def test_the_size_bounds_of_our_optimiser_do_not_hold_for_a_users_client(run, tmp_path):
    body = """def train(self, step, request, reply):
        super().train(step, request, reply)
        self.network.head.weight.data *= 5"""
    folder = run(method=method(tmp_path, "client", body), **QUICK, **SECURE)
    assert not folder.result()["warnings"]


def test_a_users_client_has_no_differential_privacy(tmp_path):
    with pytest.raises(ScopeError, match="we have not bounded"):
        resolve({"method": method(tmp_path, "client", "pass"), "dp_epsilon": 3})
