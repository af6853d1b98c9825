"""A site's unit, and what release 0.2.0 counted for adding or removing an image."""

import json
import math

import numpy as np
import pytest
from PIL import Image

from scope_flwr.config import resolve
from scope_flwr.data.options import ReadingOptions
from scope_flwr.errors import ScopeError, SharedError
from scope_flwr.privacy import head
from scope_flwr.privacy.accounting import Release
from scope_flwr.privacy.ledger import Ledger
from scope_flwr.privacy.units import Unit
from scope_flwr.store import recounting
from scope_flwr.strategies.private import privacy_of
from scope_flwr.wire import Step
from tests.privacy.oracle import gaussian_epsilon, mixture_epsilon

PAIRS, SOME = np.array([0, 0, 1, 1]), np.array([0, 0, -3, -4])
HEAD, ROUND = Step("private_head", 0), Step("train", 1)
OLD_NOISE = 3.7306  # of one Gaussian release at ε = 1, for adding an image


def charge(ledger, run, groups, step=HEAD):
    ledger.charge(run, step, Release(8), groups, 1, 1e-5)


@pytest.mark.parametrize(
    ("groups", "form", "unit"),
    [
        (None, ReadingOptions(group_pattern="x"), ("image", None)),
        (SOME, ReadingOptions(group_pattern="x"), ("image", "group_pattern=x")),
        (PAIRS, ReadingOptions(layout="class/group"), ("group", "layout=class/group")),
        (PAIRS, ReadingOptions(group_column="id"), ("group", "group_column=id")),
        (PAIRS, ReadingOptions(), ("group", "the ids in its table or its DICOM files")),
    ],
)
def test_a_charge_stores_its_unit(tmp_path, groups, form, unit):
    charge(Ledger(tmp_path, form=form), "a", groups)
    stored = json.loads((tmp_path / "privacy.json").read_text())
    assert stored["format_version"] == 2 and Unit(**stored["charges"][0]["unit"]) == unit
    assert Ledger(tmp_path).unit() == unit[0]


def test_a_total_over_other_groups_holds_only_for_images(tmp_path):
    charge(Ledger(tmp_path, form=ReadingOptions(group_column="patient")), "a", PAIRS)
    charge(ledger := Ledger(tmp_path, form=ReadingOptions(group_column="visit")), "b", PAIRS)
    assert (ledger.unit("a"), ledger.unit("b"), ledger.unit()) == ("group", "group", "image")


@pytest.mark.parametrize("groups", [None, SOME])
def test_a_budget_for_groups_is_not_spent_on_images(tmp_path, groups):
    charge(ledger := Ledger(tmp_path, budget=8), "a", PAIRS)
    with pytest.raises(SharedError, match="has been spent for each group"):
        charge(ledger, "b", groups)
    assert len(ledger.charges()) == 1


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ({"group_pattern": r"(\d+)"}, "takes no group_pattern from a run"),
        ({"max_per_class": 5}, "one image can displace others"),
        ({"max_train_images": 9}, "one image can displace others"),
    ],
)
def test_a_run_changes_neither_a_sites_unit_nor_which_images_it_has(sites, given, cause):
    with pytest.raises(ScopeError, match=cause):
        sites.train(dp_epsilon=3, **given)
    assert not Ledger(sites.root / "state/a").charges()


def test_a_private_simulation_fits_no_window_to_its_images(run, tmp_path):
    rng = np.random.default_rng(0)
    for name in (f"{label}/{number}.png" for label in "ab" for number in range(4)):
        (path := tmp_path / name).parent.mkdir(exist_ok=True)
        Image.fromarray(rng.integers(3000, size=(16, 16), dtype=np.uint16)).save(path)
    given = {"dataset": str(tmp_path), "test_domain": None, "dp_epsilon": 3, "comm": 0}
    with pytest.raises(ScopeError, match="Give window=LOW"):
        run(**given)
    assert run(**given, window="0..4095").result()["epsilon"] <= 3


def old_ledger(folder, *charges, budget=None):
    entries = [
        {"run": "a", "step": step, "release": release._asdict(), "sent": sent, "time": ""}
        for step, release, sent in charges
    ]
    (folder / "privacy.json").write_text(json.dumps({"format_version": 1, "charges": entries}))
    return Ledger(folder, budget)


def test_an_old_head_is_recounted_by_its_worst_pair_of_neighbours(tmp_path, monkeypatch):
    monkeypatch.setattr(head, "SHARES", {"second": 0.3, "sums": 0.65, "counts": 0.05})
    pair = [head.Chunk(np.array([[x, 0.0]]), np.zeros(1, int), np.ones(1)) for x in (1, -1)]
    one, other = (head.bounded_sums(chunk, 2, head.Frame(np.zeros(2), 0.85)) for chunk in pair)
    moved = sum(np.square(one[name] - other[name]).sum() for name in one)
    true = gaussian_epsilon(math.sqrt(0.15 * 2**2 + 0.85 * moved) / OLD_NOISE, 1e-5)
    assert true == pytest.approx(1.77, abs=0.01)
    ledger = old_ledger(tmp_path, (HEAD, Release(OLD_NOISE), True))
    assert ledger.spent() == pytest.approx(true, abs=2e-3) and ledger.unit() == "image"
    spending = recounting.recounted_spending({"epsilon": 1}, 1e-5, rounds=0)
    assert spending == {"epsilon": pytest.approx(true, abs=1e-3), "delta": 1e-5}


def test_old_charges_are_recounted_once_and_count_against_the_budget(tmp_path):
    old = Release(1.5, 0.1, 20)
    ledger = old_ledger(tmp_path, (ROUND, old, True), budget=2.8)
    assert (before := ledger.spent()) == pytest.approx(mixture_epsilon([old], 1e-5), abs=0.01)
    charge(ledger, "b", None)
    assert ledger.spent("a") == before and ledger.spent() > before
    with pytest.raises(SharedError, match="privacy_budget is ε = 2"):
        ledger.check_room("a", [old, old])
    Ledger(tmp_path, budget=1).check_room("a", [old])  # nothing is left to spend in that run


def test_an_old_run_goes_on_and_pays_once_for_work_that_was_cut_short(tmp_path):
    ledger = old_ledger(tmp_path, (HEAD, Release(OLD_NOISE), True), (ROUND, Release(4), False))
    charge(ledger, "a", None, ROUND)
    assert [one.noise for one in ledger.releases()] == [pytest.approx(4.451, abs=1e-3), 8]
    with pytest.raises(SharedError, match="past its dp_epsilon=1"):
        charge(ledger, "a", None, Step("train", 2))


def test_an_old_figure_for_training_becomes_a_bound_that_says_so():
    sites = {"a": {"epsilon": 1.0, "unit": "image"}}
    old = {"epsilon": 1.0, "delta": 1e-5, "unit": "image", "sites": sites}
    new = recounting.restated(old | {"covers": "(1, 1e-05). This does not cover names."}, rounds=2)
    assert (new["epsilon"], new["delta"]) == (2, pytest.approx(3.718e-5, rel=1e-3))
    assert "are (2, 3.72e-05)-differentially" in new["covers"] and "too low" in new["covers"]
    assert new["covers"].endswith(". This does not cover names.")
    assert recounting.restated(new, rounds=2) == new


def test_a_site_that_was_not_heard_since_the_upgrade_is_not_taken_at_its_word():
    spent = {
        "gone": {"epsilon": 2.0, "unit": "image"},
        "here": {"epsilon": 3.5, "delta": 1e-5, "unit": "image"},
    }
    privacy = privacy_of(resolve({"dp_epsilon": 3}), spent)
    assert [site["epsilon"] for site in privacy["sites"].values()] == [4, 3.5]
    assert privacy["epsilon"] == 4 and "more than dp_epsilon=3" in privacy["covers"]
