import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy import stats

from scope_flwr import activity
from scope_flwr.clients.private import PrivateClient
from scope_flwr.config import resolve
from scope_flwr.deploy.site_run import SiteRun
from scope_flwr.errors import ScopeError, SharedError
from scope_flwr.models.network import seeded
from scope_flwr.privacy import head, noisy_head, randomness
from scope_flwr.privacy.accounting import Release
from scope_flwr.privacy.ledger import Ledger
from scope_flwr.report import write_report
from scope_flwr.store.folder import RunFolder
from scope_flwr.store.model_file import load_model
from scope_flwr.training.batches import Images
from scope_flwr.training.learner import Learner
from scope_flwr.training.private import MOST_OF_A_GROUP, PrivateTraining, head_chunks
from scope_flwr.training.runtime import backbone_of
from scope_flwr.wire import Packet, Step
from tests.deploy.helpers import audit_of, packet_of, step_of
from tests.helpers import random_values, resume, tensors

PRIVATE = {"dp_epsilon": 3, "local_steps": 2, "batch_size": 1}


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
def test_a_replaced_image_moves_the_heads_sums_within_their_bounds(learner, images, kind):
    """With groups, the image is one of five."""
    other = replace(images, pixels=images.pixels.copy(), labels=np.r_[images.labels[:-1], 0])
    other.pixels[-1] = 0
    chunks = [next(head_chunks(learner, own, UNITS[kind])) for own in (images, other)]
    sums = [head.bounded_sums(chunk, 3, head.Frame(np.full(128, 0.05), 0.3)) for chunk in chunks]
    weight = 1 / len(UNITS[kind][-1])
    moved = length(*(sums[0][name] - sums[1][name] for name in sums[0]))
    assert weight < moved <= weight * head.SUMS_SENSITIVITY
    moved = length(head.direction_sum(chunks[0]) - head.direction_sum(chunks[1]))
    assert 0 < moved <= weight * head.MEAN_SENSITIVITY


@pytest.mark.parametrize("value", [0, 1e30, np.nan, np.inf])
def test_no_feature_passes_the_bound(value):
    chunk = head.Chunk(np.array([[value, 0, value]], np.float32), np.array([1]), np.ones(1))
    sums = head.bounded_sums(chunk, 2, head.Frame(np.array([5.0, 0, 0]), 0.1))
    assert max(length(*sums.values()), length(head.direction_sum(chunk))) <= 1 + 1e-12


def test_without_noise_the_head_gets_the_plain_sums(monkeypatch):
    features = np.array([[3.0, 4, 0], [0, 3, 4], [4, 0, 3], [4, 3, 0]])
    chunk = head.Chunk(features, np.array([0, 1, 1, 0]), np.ones(4))
    monkeypatch.setattr(head, "with_noise", lambda values, noise: values)
    monkeypatch.setattr(head, "RADIUS", 2)  # so that nothing is cut
    found, unit = head.release(lambda: [chunk], 4, 2, 0.01), features / 5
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


@pytest.mark.parametrize("trunk", [True, False])
def test_an_image_replaced_in_its_group_changes_no_other_groups_part(learner, images, trunk):
    def parts(own):
        training = PrivateTraining(learner, own, np.split(np.arange(10), 5), torch.zeros(3))
        training._rng = np.random.default_rng(0)
        with seeded(0), learner.network.train().with_trunk(trunk):
            return torch.stack([training.clipped_sum(np.array([n])) for n in range(5)])

    other = replace(images, pixels=images.pixels.copy(), labels=np.r_[2, images.labels[1:]])
    other.pixels[0] = 0
    moved = (parts(images) - parts(other)).norm(dim=1)
    assert 0 < moved[0] <= 2 * 0.05 and not moved[1:].any()


@pytest.mark.parametrize(("sizes", "each"), [([1] * 10, 1), ([1, 2, 6], 3), ([1, 99], 8)])
def test_every_round_does_the_same_work_whatever_it_draws(
    learner, images, monkeypatch, sizes, each
):
    own = images.some(np.arange(sum(sizes)) % 10)
    units, passes = np.split(np.arange(sum(sizes)), np.cumsum(sizes)[:-1]), []
    encode = learner.encode
    monkeypatch.setattr(learner, "encode", lambda x: passes.append(len(x)) or encode(x))
    release, work = Release(noise=1, rate=0.2, steps=2), []
    for drawn in ([], [0, 1]):
        monkeypatch.setattr(randomness, "poisson_sample", lambda *_, own=drawn: np.array(own))
        training = PrivateTraining(learner, own, units, torch.zeros(3))
        training.train(release, 1)
        trained = learner.network.arrays()
        training.even_out(release)
        assert all(np.array_equal(v, trained[k]) for k, v in learner.network.arrays().items())
        work.append(passes.copy())
        passes.clear()
    assert work[0] == work[1] and set(work[0]) == {each} and each <= MOST_OF_A_GROUP
    assert stats.binom.sf(len(work[0]), 2 * len(units), 0.2) <= 1e-5


def test_a_heartbeat_tells_only_the_stage_of_private_work(sites, monkeypatch):
    beats, read = [], Images.read
    monkeypatch.setattr(Images, "read", lambda *args: beats.append(activity.now()) or read(*args))
    sites.train(**PRIVATE, comm=1)
    assert {"stage": "round 1: working privately"} in beats
    assert all(beat.keys() == {"stage"} for beat in beats)
    with activity.doing("set-up", private=True), activity.doing("features", 4) as progress:
        progress.done = 1
        assert activity.now() == {"stage": "set-up"}


@pytest.mark.parametrize("noise", [0.2, 7, 500])
@pytest.mark.parametrize(("units", "width"), [(1, 16), (30, 128), (5000, 64)])
def test_honest_sums_are_possible_and_far_larger_ones_are_not(monkeypatch, noise, units, width):
    rng = np.random.default_rng(0)
    monkeypatch.setattr(head, "gaussian", lambda shape: rng.normal(size=shape))
    for spread in (0, 0.1, 10):
        features = 1 + spread * rng.normal(size=(units, width))
        chunks = [head.Chunk(features, rng.integers(3, size=units), np.ones(units))]
        parts = [head.release(chunks.copy, units, 3, noise) for _ in range(4)]
        assert all(head.is_possible(part, units, noise) for part in parts)
        total = {name: sum(part[name] for part in parts) for name in parts[0]}
        assert head.is_possible(total, 4 * units, 2 * noise)
        for name in ("second", "sums", "counts", "noise") if spread == 10 else ():
            faulty = total | {name: total[name] + 1e4 * parts[0][name]}
            assert not head.is_possible(faulty, 4 * units, 2 * noise), name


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
    ledger = Ledger(folder.site("red").path)
    assert ledger.releases()[1].rate == 1 / 10 and ledger.unit() == "group"
    assert ledger.charges()[0]["unit"]["groups_from"] == r"group_pattern=(\d+)"


@pytest.mark.parametrize("more", [{}, {"secure_aggregation": True}])
def test_nothing_else_leaves_a_site(sites, more):
    result = sites.train(**PRIVATE, **more).result()
    assert 2.95 < result["epsilon"] <= 3
    said = {"site", "step", "fingerprint", "epsilon", "delta", "unit", "secure"}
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
    sites.configs[0]["privacy_budget"] = 5
    for number in range(2):  # two runs at ε = 3 come to less than 6
        sites.folder = RunFolder(tmp_path / str(number))
        sites.train(dp_epsilon=3, comm=0)
    sites.folder = RunFolder(tmp_path / "third")
    with pytest.raises(ScopeError, match=r"cannot start without c.\nAt c: .* It has spent 4\.\d\d"):
        sites.train(dp_epsilon=3, comm=0)
    assert len(Ledger(tmp_path / "state/a").charges()) == 2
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
