"""The planned steps, Muon, the smoothing and the round that is kept."""

import numpy as np
import pytest
import torch

from scope_flwr.config import resolve
from scope_flwr.errors import ScopeError
from scope_flwr.federation.methods import check_start
from scope_flwr.metrics.scores import gap_error
from scope_flwr.protocol.sizes import most_steps
from scope_flwr.store.metrics import duration
from scope_flwr.strategies.selection import Selection, Snapshot
from scope_flwr.training.batches import even_batches_of, evened_counts
from scope_flwr.training.losses import smoothed
from scope_flwr.training.muon import STEP_SIZE, Muon, orthogonalised
from scope_flwr.training.optimizer import Optimizer
from tests.helpers import random_network, resume, same, tensors


@pytest.mark.parametrize(
    ("images", "classes", "steps"),
    [(6, 2, 3), (100, 2, 16), (100, 10, 24), (100, 65, 24), (800, 2, 100), (100_000, 2, 1000)],
)
def test_a_plan_is_longer_at_a_small_site_and_shorter_at_a_large_one(images, classes, steps):
    settings = resolve({})
    assert settings.round_steps(images, classes) == steps <= most_steps(settings, images)


def test_epochs_and_steps_replace_the_plan():
    assert resolve({"local_epochs": 2}).round_steps(100_001, 2) == 2 * 12_501
    assert resolve({"local_steps": 5}).round_steps(100, 2) == 5


@pytest.mark.parametrize("given", [{"method": "fedpall"}, {"dp_epsilon": 3}])
def test_whole_networks_and_private_runs_go_by_epochs(given):
    settings = resolve(given)
    assert (settings.local_epochs, settings.augment) == (1, "basic")


@pytest.mark.parametrize("method", ["fedavg", "lora", "fedprox", "arith", "fedpall", "dualadapt"])
def test_every_method_on_the_vit_has_scopes_recipe(method):
    own, scope = resolve({"method": method, "network": "vit_adapters"}), resolve({})
    for key in ("augment", "optimizer", "lr", "local_epochs", "batch_size", "adapter_blocks"):
        assert getattr(own, key) == getattr(scope, key), key


def test_classes_take_turns_and_a_very_rare_one_is_not_worn_out():
    labels = np.repeat([0, 1, 3], [80, 18, 2])
    wanted = np.array([100 / 3, 100 / 3, 0, 8]) / (200 / 3 + 8)
    np.testing.assert_allclose(evened_counts(np.bincount(labels)) / 100, wanted)
    batches = even_batches_of(labels, 8, 50, np.random.default_rng(0))
    np.testing.assert_allclose(np.bincount(labels[batches].ravel()), 400 * wanted, atol=2)
    assert all({0, 1} <= set(labels[batch]) for batch in batches)
    assert len(np.unique(batches)) == 100


def test_smoothing_never_makes_a_rare_class_the_answer():
    log_prior = torch.tensor([0.99, 0.01]).log()
    targets = smoothed(torch.tensor([0, 1]), log_prior, 0.1)
    torch.testing.assert_close(targets, torch.tensor([[0.999, 0.001], [0.099, 0.901]]))
    assert (targets.log() - log_prior).argmax(dim=1).tolist() == [0, 1]


@pytest.mark.parametrize("shape", [(6, 40), (40, 6)])
def test_orthogonalising_keeps_the_directions_and_evens_their_lengths(shape):
    matrices = torch.randn(3, *shape, generator=torch.Generator().manual_seed(0))
    matrices[:, 0, 0] = 50
    u, _, v = torch.linalg.svd(matrices, full_matrices=False)
    inner = u.mT @ orthogonalised(matrices) @ v.mT
    values = inner.diagonal(dim1=1, dim2=2)
    assert values.min() > 0.65 and values.max() < 1.25
    torch.testing.assert_close(inner, torch.diag_embed(values), atol=1e-3, rtol=0)
    assert not orthogonalised(torch.zeros(1, *shape)).any()


def test_two_steps_of_muon_agree_with_torchs():
    generator = torch.Generator().manual_seed(0)
    ours, theirs = torch.zeros(2, 4, 64), torch.zeros(8, 64)
    # Torch's "match_rms_adamw" gives a step the root mean square 0.2 lr.
    options = {"weight_decay": 0, "momentum": 0.8, "ns_steps": 6, "adjust_lr_fn": "match_rms_adamw"}
    both = (
        Muon([{"params": [ours], "lr": 0.2}], 0.8, 0),
        torch.optim.Muon([theirs], STEP_SIZE, **options),
    )
    for _ in range(2):
        ours.grad = torch.randn(2, 4, 64, generator=generator)
        theirs.grad = ours.grad.flatten(0, 1).clone()
        for optimizer in both:
            optimizer.step()
    assert (ours.flatten(0, 1) - theirs).norm() < 0.1 * theirs.norm()


def test_a_run_of_four_times_the_steps_takes_steps_of_half_the_size(tiny):
    def moved(steps):
        network = random_network(settings := resolve(tiny | {"weight_decay": 0}))
        before, gradients = network.arrays(), list(map(torch.ones_like, network.parameters()))
        Optimizer.of(network, settings, steps).step(gradients, 0)
        return np.linalg.norm(network.arrays()["block3_qkv.bias"] - before["block3_qkv.bias"])

    assert moved(10) == moved(20) and moved(4000) == pytest.approx(moved(1000) / 2, rel=1e-3)


def kept(accuracies, images, secure=False, **given):
    selection = Selection(resolve(given), lambda event: None, {"a": images})
    for number, accuracy in enumerate(accuracies):
        snapshot = Snapshot(number, {"model": {}})
        if secure:
            snapshot.pooled = {"balanced_accuracy": accuracy}
        else:
            snapshot.tallies = {"a": [[round(accuracy * images / 2)] * 2, [images // 2] * 2]}
        selection.advance(snapshot)
    selection.judge()
    return selection.chosen.round


@pytest.mark.parametrize("secure", [False, True])
@pytest.mark.parametrize(
    ("accuracies", "images", "number"),
    [
        ([1, 0.9, 0.9], 20, 2),
        ([1, 0.9, 0.9], 2000, 0),
        ([0.9, 1, 0.5], 20, 1),
        ([1, 0.9, 0.8, 0.7, 0.6], 20, 2),  # No single step of this decline is evidence.
        ([0.9, 0.2, 0.9], 20, 2),
    ],
)
def test_only_real_evidence_leaves_the_last_round(accuracies, images, number, secure):
    assert kept(accuracies, images, secure) == number


def test_without_a_margin_the_best_round_is_kept():
    assert kept([0.9, 1, 0.9], 20, select_margin=0) == 1


def test_the_error_of_a_gap_by_hand():
    assert gap_error(1, 0.5, 8) == pytest.approx(((0.9 * 0.1 + 0.5 * 0.5) / 10) ** 0.5)


PLANNED = {"local_epochs": None, "lr_policy": "constant", "select_by": "last"}
PLANNED |= {"max_per_class": 4, "adapter_blocks": "5"}


@pytest.fixture(scope="module")
def planned(run):
    return run(**PLANNED)


def test_planned_steps_go_on_from_a_checkpoint_as_if_unbroken(run, planned):
    assert same(tensors(resume(run(**PLANNED, comm=1), comm=2)), tensors(planned))


def test_a_secure_sum_gives_the_same_model_to_rounding(run):
    plain = {"elma_at": "sites", "ttablend_target": "none", "comm": 1, **PLANNED}
    clear, secure = (tensors(run(**plain, secure_aggregation=own)) for own in (False, True))
    for name in (name for name in clear if name.endswith(".b")):
        assert np.linalg.norm(secure[name] - clear[name]) < 0.05 * np.linalg.norm(clear[name])


def test_a_run_says_its_plan_and_its_time_before_it_trains(planned):
    text = planned.events()[0]["text"]
    assert text.startswith("plan: a site takes") and "On this CPU, expect" in text
    said = [duration(seconds) for seconds in (20, 70, 600, 36_000)]
    assert said == ["under a minute", "about 1 minute", "about 10 minutes", "about 10 hours"]


def test_a_run_goes_on_with_the_earlier_models_kind_of_experts(run, tiny):
    earlier = run(expert_form="kronecker", comm=1)
    settings = resolve({"init_from": earlier.path})
    kind = (settings.expert_form, settings.adapter_blocks, settings.optimizer)
    assert kind == ("kronecker", "odd", "adamw")
    assert run(init_from=earlier.path, comm=1).result()["rounds"] == 1
    reseeded = resolve(tiny | {"init_from": earlier.path, "seed": 1})
    with pytest.raises(ScopeError, match="Give seed=0"):  # It fixes their rule.
        check_start(reseeded, earlier.result()["backbone_fingerprint"])


def test_a_run_goes_on_with_the_earlier_models_scale_of_lora(run):
    earlier = run(adapter="lora", lora_alpha=8, comm=1)
    assert resolve({"adapter": "lora"}).lora_alpha != 8
    assert resolve({"init_from": earlier.path}).lora_alpha == 8


def test_a_run_that_starts_from_a_frozen_head_still_has_adapters(run):
    earlier = run(method="frozen", comm=0, adapter_blocks="none", private_blocks_count=0)
    assert resolve({"init_from": earlier.path}).adapter_blocks == "all"
