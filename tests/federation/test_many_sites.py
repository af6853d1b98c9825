"""Replies that are added up in groups as they arrive."""

import random
import threading
import time

import numpy as np
import pytest

import scope_flwr
from scope_flwr.config import find_method, resolve
from scope_flwr.errors import ScopeError
from scope_flwr.federation import grouped_exchange
from scope_flwr.flower.messages import failure
from scope_flwr.report import write_report
from scope_flwr.simulation import node
from scope_flwr.simulation.run import simulate
from scope_flwr.store.model_file import load_model
from tests.helpers import resume, same, tensors
from tests.privacy.test_secure_sum import assert_close

SIX = {"clients_per_domain": 2, "comm": 1, "select_by": "last", "estimate_new_site": False}


@pytest.mark.parametrize("method", ["scope", "fedavg"])
def test_the_model_is_that_of_whole_replies(tiny, tmp_path, method):
    given = {k: v for k, v in tiny.items() if k not in find_method(method).fixed}
    given |= SIX | {"method": method}
    given |= {"ttablend_target": "none"}
    whole = simulate(resolve(given | {"elma_at": "sites", "output_dir": tmp_path / "whole"}))
    grouped = simulate(resolve(given | {"reply_groups": 4, "output_dir": tmp_path / "grouped"}))
    assert_close(tensors(grouped), tensors(whole))
    assert grouped.result()["validation"] == whole.result()["validation"]
    for key in ("upload_values", "test_accuracy"):
        assert grouped.result()[key] == whole.result()[key]
    first, second = (
        next(e for e in one.events() if e["event"] == "train") for one in (whole, grouped)
    )
    assert first["loss"] == pytest.approx(second["loss"]) and len(second["sites"]) == 6


def test_the_library_has_one_entry_a_group_and_the_run_goes_on(run, tiny):
    folder = run(**SIX, reply_groups=3)
    library, clients = load_model(folder.model)[0].library, folder.result()["clients"]
    names = list(clients)
    assert [one.name for one in library] == [f"{names[n]} to {names[n + 1]}" for n in (0, 2, 4)]
    assert sum(one.count for one in library) == sum(own["train"] for own in clients.values())
    assert scope_flwr.load(folder.path).predict(f"{tiny['dataset']}/grey/down")[0].label == "down"
    assert write_report(folder.path)[0].is_file()
    before = tensors(folder)
    folder.model.unlink()
    scope_flwr.resume(folder.path, quiet=True)  # which rebuilds it from the checkpoint
    assert same(tensors(folder), before)
    assert len(load_model(resume(folder, comm=2).model)[0].library) == 3


def test_a_site_that_fails_is_left_out_of_its_group_or_ends_the_run(tiny, tmp_path):
    class OneFails:
        at_once = 30

        def send(self, number, ins, timeout):
            with lock:
                fails = number == 1 and '"train"' in ins.config["fields"]
                return failure("It is out of order.") if fails else node.answer(ins)

    lock, given = threading.Lock(), tiny | SIX | {"reply_groups": 3}
    with pytest.raises(ScopeError, match="out of order"):
        simulate(resolve(given | {"output_dir": tmp_path / "all"}), OneFails())
    folder = simulate(resolve(given | {"quorum": 0.5, "output_dir": tmp_path / "most"}), OneFails())
    first = next(iter(folder.result()["clients"]))
    assert load_model(folder.model)[0].library[0].name == first
    assert "out of order" in folder.result()["warnings"][-1]


def test_replies_are_taken_in_order_and_few_are_held():
    def send(site, ins):
        asked.append(site)
        time.sleep(delay.uniform(0, 0.005))
        return ins

    sites, asked, delay = [f"{n:02}" for n in range(30)], [], random.Random(0)
    taken = []
    for site, result in grouped_exchange._in_order(send, 4, sites, {s: int(s) for s in sites}):
        taken.append((site, result))
        assert len(asked) <= len(taken) + 4
    assert taken == list(zip(sites, np.arange(30), strict=True))
