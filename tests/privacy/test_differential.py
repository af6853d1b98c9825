import math

import numpy as np
import pytest
import torch
from prv_accountant import PoissonSubsampledGaussianMechanism, PRVAccountant
from scipy import stats

from scope_flwr.clients.private import PrivateClient
from scope_flwr.config import resolve
from scope_flwr.deploy.site_run import SiteRun
from scope_flwr.errors import ScopeError, SharedError
from scope_flwr.models.network import seeded
from scope_flwr.privacy import accounting, head, noisy_head, randomness
from scope_flwr.privacy.accounting import Release
from scope_flwr.privacy.ledger import Ledger
from scope_flwr.report import write_report
from scope_flwr.runs.folder import RunFolder
from scope_flwr.runs.model_file import load_model
from scope_flwr.training.batches import Images
from scope_flwr.training.learner import Learner
from scope_flwr.training.private import PrivateTraining, head_chunks
from scope_flwr.training.runtime import backbone_of
from scope_flwr.wire import Packet, Step
from tests.deploy.helpers import audit_of, packet_of, step_of
from tests.helpers import random_values, resume, tensors

PRIVATE = {"dp_epsilon": 3, "local_steps": 2}


def length(*arrays):
    return math.sqrt(sum(np.square(array, dtype=float).sum() for array in arrays))


@pytest.fixture
def learner(tiny):
    settings = resolve(tiny | PRIVATE | {"dp_clip": 0.05, "aux_loss_weight": 1, "batch_size": 2})
    learner = Learner(settings, 3, backbone_of(settings))
    learner.network.load(random_values(learner.network.vit.layout))
    return learner


@pytest.fixture
def images():
    pixels = np.random.default_rng(0).integers(0, 256, (10, 16, 16, 3), dtype=np.uint8)
    pixels[-1] = 255
    return Images(pixels, np.arange(10), np.array([0, 1] * 4 + [1, 2]))  # the last is a class alone


UNITS = {"image": np.split(np.arange(10), 10), "group": np.split(np.arange(10), [2, 3, 5])}


@pytest.mark.parametrize("kind", UNITS)
def test_one_unit_moves_the_heads_sums_by_at_most_one(learner, images, kind):
    units = UNITS[kind]
    (fewer,) = head_chunks(learner, images.some(slice(units[-1][0])), units[:-1])
    (whole,) = head_chunks(learner, images, units)
    frame = head.Frame(np.full(128, 0.05), 0.3)
    sums = [head.bounded_sums(chunk, 3, frame) for chunk in (whole, fewer)]
    for moved in (
        length(head.direction_sum(whole) - head.direction_sum(fewer)),
        length(*(sums[0][name] - sums[1][name] for name in sums[0])),
    ):
        assert moved == pytest.approx(1, abs=1e-4) if kind == "image" else 0.3 < moved < 1


@pytest.mark.parametrize("value", [0, 1e30, np.nan, np.inf])
def test_no_feature_passes_the_bound(value):
    chunk = head.Chunk(np.array([[value, 0, value]], np.float32), np.array([1]), np.ones(1))
    sums = head.bounded_sums(chunk, 2, head.Frame(np.array([5.0, 0, 0]), 0.1))
    assert max(length(*sums.values()), length(head.direction_sum(chunk))) <= 1 + 1e-12


def test_the_heads_two_queries_are_one_mechanism_and_give_the_plain_sums(monkeypatch):
    features = np.array([[3.0, 4, 0], [0, 3, 4], [4, 0, 3], [4, 3, 0]])
    chunk, noises = head.Chunk(features, np.array([0, 1, 1, 0]), np.ones(4)), set()
    monkeypatch.setattr(head, "with_noise", lambda values, noise: noises.add(noise) or values)
    monkeypatch.setattr(head, "RADIUS", 2)  # so that nothing is cut
    found, unit = head.release(lambda: [chunk], 4, 2, 0.01), features / 5
    assert sum(noise**-2 for noise in noises) == pytest.approx(0.01**-2) and len(noises) == 2
    np.testing.assert_allclose(head.unpacked(found["second"], 3), unit.T @ unit, atol=1e-6)
    np.testing.assert_allclose(found["sums"], [[1.4, 1.4, 0], [0.8, 0.6, 1.4]], atol=1e-6)


@pytest.mark.parametrize("trunk", [True, False])
@pytest.mark.parametrize("kind", UNITS)
def test_one_unit_moves_a_steps_sum_by_the_clip(learner, images, kind, trunk):
    """Over the trunk, the shared adapters and the head, with the routers' noise and the balance."""

    def clipped_sum(own, units):
        training = PrivateTraining(learner, own, units, torch.zeros(3))
        training._rng = np.random.default_rng(0)  # the same draws for the units that both have
        with seeded(0), learner.network.train().with_trunk(trunk):
            return training.clipped_sum(np.arange(len(units)))

    units = UNITS[kind]
    whole, fewer = (
        clipped_sum(images, units),
        clipped_sum(images.some(slice(units[-1][0])), units[:-1]),
    )
    assert (whole - fewer).norm() == pytest.approx(0.05, rel=1e-9)
    assert whole.norm() > 0.051


def test_an_image_that_breaks_the_gradient_adds_nothing(learner, images):
    training = PrivateTraining(learner, images, UNITS["image"], torch.full((3,), torch.nan))
    assert not training.clipped_sum(np.arange(2)).any()


def test_the_noise_and_the_sampling_are_as_stated(learner, images):
    training = PrivateTraining(learner, images, UNITS["image"], torch.zeros(3))
    mean = training.noisy_mean(Release(noise=7, rate=0.2))
    assert stats.kstest(mean.numpy() * (0.2 * 10) / (7 * 0.05), "norm").statistic < 0.01
    noisy = head.with_noise(np.full(100_000, 5.0), 3)
    assert stats.kstest((noisy - 5) / 3, "norm").statistic < 0.01
    sizes = [len(randomness.poisson_sample(100, 0.2)) for _ in range(4000)]
    assert np.mean(sizes) == pytest.approx(20, abs=0.4) and np.var(sizes) == pytest.approx(
        16, rel=0.15
    )


@pytest.mark.parametrize(("epsilon", "noise"), [(1, 3.7306), (8, 0.6002)])
def test_one_release_has_the_noise_of_the_analytic_gaussian_mechanism(epsilon, noise):
    """Balle and Wang, 2018, Theorem 8."""
    found = accounting.head_release(resolve({"method": "frozen", "dp_epsilon": epsilon})).noise
    half, shift = 1 / (2 * found), epsilon * found
    delta = stats.norm.cdf(half - shift) - math.exp(epsilon) * stats.norm.cdf(-half - shift)
    assert 0.85e-5 < delta <= 1e-5 and found == pytest.approx(noise, rel=0.005)


def test_a_runs_epsilon_agrees_with_a_second_accountant():
    plan = accounting.plan(resolve({"dp_epsilon": 3, "batch_size": 50, "comm": 4}), 1000)
    assert plan.round[1:] == (0.05, 20)
    parts = [PoissonSubsampledGaussianMechanism(one.rate, one.noise) for one in plan[:2]]
    second = PRVAccountant(parts, 0.02, 1e-8, [1, 80]).compute_epsilon(1e-5, [1, 80])
    assert second[0] <= accounting.epsilon(plan.releases, 1e-5) <= min(second[2], 3)
    assert second[1] == pytest.approx(3, abs=0.03)


@pytest.mark.parametrize(
    ("noise", "with_text", "least"), [(1e-3, False, 0.97), (6, False, 0.8), (300, True, 0.9)]
)
def test_the_head_from_noisy_sums(monkeypatch, noise, with_text, least):
    """Where the sums say next to nothing, it stays near the head of the class names."""
    rng = np.random.default_rng(0)
    labels = rng.choice(3, 3000, p=[0.7, 0.2, 0.1])
    features = 5 * np.eye(3, 64)[labels] + rng.normal(size=(3000, 64)) + np.r_[0, 0, 0, [1] * 61]
    monkeypatch.setattr(head, "gaussian", lambda shape: rng.normal(size=shape))
    total = head.release(lambda: [head.Chunk(features, labels, np.ones(3000))], 3000, 3, noise)
    weight, bias = noisy_head.solve(total, np.eye(3, 64) if with_text else None, None)
    logits = 8 * features / np.linalg.norm(features, axis=1, keepdims=True) @ weight.T + bias
    assert min((logits.argmax(axis=1) == c)[labels == c].mean() for c in range(3)) > least
    if not with_text:  # as sure of itself as the usual head, whose margin is up to 8
        assert 3 < np.mean(logits[np.arange(3000), labels] - logits.mean(axis=1)) * 1.5 < 9


def test_a_private_run(run):
    first, second = run(**PRIVATE), run(**PRIVATE)
    assert not any(
        np.array_equal(v, tensors(second)[k]) for k, v in tensors(first).items() if "rule" not in k
    )
    result = first.result()
    assert 2.95 < result["epsilon"] <= 3 and result["privacy"]["unit"] == "image"
    assert result["clients"]["red"] == {"train": 26, "val": 0} and result["selected_round"] == 2
    covers = load_model(first.model)[1].privacy["covers"]
    assert "for each training image" in covers
    assert "for each training image" in write_report(first.path)[0].read_text()
    with pytest.raises(ScopeError, match="start a new run with init_from="):
        resume(first, comm=3)


def test_groups_are_the_unit_where_they_are_given(run):
    folder = run(**PRIVATE, group_pattern=r"(\d+)", comm=1)
    assert folder.result()["privacy"]["unit"] == "group"
    assert Ledger(folder.site("red").path).releases()[1].rate == 8 / 10


@pytest.mark.parametrize("more", [{}, {"secure_aggregation": True}])
def test_nothing_else_leaves_a_site(sites, more):
    result = sites.train(**PRIVATE, **more).result()
    assert 2.95 < result["epsilon"] <= 3
    said = {"site", "step", "fingerprint", "epsilon", "unit", "secure"}
    for _, ins, reply in sites.heard[3:]:
        packet = packet_of(reply)
        assert step_of(ins)[0] in ("private_head", "train", "finish")
        assert packet.fields.keys() <= said
        assert packet.sections.keys() <= ({"masked"} if more else {"head", "model"})
    charged = [one["charged"] for one in audit_of(sites.root / "state/a") if one.get("charged")]
    assert [Release(**one) for one in charged] == Ledger(sites.root / "state/a").releases()


@pytest.mark.parametrize(
    ("step", "fields"),
    [
        *((kind, {}) for kind in ("count", "head", "score", "centre", "mix")),
        ("train", {"score": True}),
    ],
)
def test_a_private_client_answers_no_other_request(step, fields):
    with pytest.raises(SharedError, match="only noisy sums"):
        PrivateClient.__new__(PrivateClient).answer(Step(step, 1), Packet(fields=fields))


@pytest.mark.parametrize("killed_in", [(SiteRun, "keep_reply"), (Ledger, "mark_sent"), None])
def test_a_kill_loses_no_charge_and_a_repeat_draws_no_new_noise(sites, monkeypatch, killed_in):
    """Before the reply is stored, before it is sent, and on its way."""
    ledger = Ledger(sites.root / "state/c")

    def tamper(number, ins):
        patch.undo()
        if killed_in and not number and step_of(ins) == ("train", 1):
            patch.setattr(*killed_in, lambda *args: 1 / 0)
        return ins

    with monkeypatch.context() as patch, pytest.raises(ScopeError, match="Round 1 failed"):
        sites.tamper, sites.loses = tamper, lambda n, ins: not n and step_of(ins) == ("train", 1)
        sites.train(**PRIVATE, quorum=1)
    assert [one["step"][1] for one in ledger.charges()] == [0, 1]
    sites.tamper, sites.loses = lambda _, ins: ins, lambda *_: False
    assert sites.resume().result()["epsilon"] <= 3
    assert [(one["step"][1], one["sent"]) for one in ledger.charges()] == [
        (n, True) for n in range(3)
    ]
    sent = [e["arrays"] for e in audit_of(ledger.folder) if e["round"] == 1 and "arrays" in e]
    assert len(sent) == (1 if killed_in else 2) and sent[0] == sent[-1]


def test_a_request_with_fresh_noise_is_charged_again_and_stops_at_the_runs_epsilon(sites):
    sites.train(**PRIVATE, comm=1)
    ins = next(ins for site, ins, _ in sites.heard if (site, step_of(ins)) == ("c", ("train", 1)))
    assert "past its dp_epsilon=3" in sites.answer(0, ins).status.message


def test_work_that_fails_is_no_free_try(sites):
    with pytest.raises(ScopeError, match="became NaN or infinite"):
        sites.train(**PRIVATE, comm=1, lr=1e37)
    with pytest.raises(ScopeError, match="past its dp_epsilon"):
        sites.resume()


def test_the_budget_lasts_across_runs(sites, tmp_path):
    sites.configs[0]["privacy_budget"] = 4.5
    for number in range(2):  # two runs at ε = 3 come to less than 6
        sites.folder = RunFolder(tmp_path / str(number))
        sites.train(**PRIVATE, comm=1)
    sites.folder = RunFolder(tmp_path / "third")
    with pytest.raises(ScopeError, match=r"cannot start without c.\nAt c: .* It has spent 4\.\d\d"):
        sites.train(**PRIVATE, comm=1)
    assert len(Ledger(tmp_path / "state/a").charges()) == 4
    (tmp_path / "state/c/privacy.json").write_text("{}")
    with pytest.raises(ScopeError, match="At c: Its ledger"):
        sites.resume()


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ({"do_drift": True}, "needs do_drift=false, because"),
        ({"select_by": "accuracy"}, "needs select_by=last"),
        ({"method": "fedpall"}, "not bounded what one image adds"),
        ({"method": "fedavg", "network": "resnet"}, "batch normalisation"),
        ({"dp_epsilon": 0}, "from 0.05 to 100"),
    ],
)
def test_what_is_not_private_is_refused_with_the_reason(given, cause):
    with pytest.raises(ScopeError, match=cause):
        resolve(PRIVATE | given)
