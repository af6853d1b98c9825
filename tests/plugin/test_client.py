"""The client's half: adapters on a user's ViT, the DRIFT loss and the moments."""

import copy

import numpy as np
import pytest
import torch
from flwr.app import ArrayRecord, RecordDict
from timm.models.vision_transformer import VisionTransformer
from torch.nn import functional as F

from scope_flwr import ScopeError
from scope_flwr.clients import (
    attach_adapters,
    collect_moments,
    drift_loss,
    drift_targets,
    reply_fields,
)
from scope_flwr.strategies import check_expert_layers
from tests.plugin.loops import Answer, message_api

IMAGES = torch.randn(6, 3, 16, 16, generator=torch.Generator().manual_seed(0))
LABELS = torch.arange(6) % 3


def vit(**changes):
    torch.manual_seed(0)
    sizes = {"img_size": 16, "patch_size": 8, "embed_dim": 64, "depth": 3, "num_heads": 2}
    return VisionTransformer(num_classes=3, **sizes | changes).eval()


def adapted(**options):
    return attach_adapters(vit(), private_blocks_count=1, **options)


def train(model, targets, steps=3):
    optimizer = torch.optim.AdamW(model.train().parameters(), lr=0.01)
    for _ in range(steps):
        out = model.run(IMAGES)
        loss = F.cross_entropy(out.logits, LABELS) + 0.01 * out.balance_loss
        optimizer.zero_grad()
        (loss + drift_loss(out.features, targets)).backward()
        optimizer.step()
    return model.eval()


def test_the_output_starts_unchanged_and_features_are_the_shared_blocks():
    plain, out = vit(), adapted().run(IMAGES)
    torch.testing.assert_close(out.logits, plain(IMAGES))
    tokens = plain.blocks[:2](plain._pos_embed(plain.patch_embed(IMAGES)))
    assert list(out.features) == ["block2", "block3"]
    torch.testing.assert_close(out.features["block2"], tokens[:, 0])
    means = adapted(avg_tokens=True).run(IMAGES).features
    torch.testing.assert_close(means["block2"], tokens.mean(dim=1))


def test_training_changes_exactly_the_shared_and_private_arrays():
    model = adapted(where="every", num_experts=3, expert_rank=2)
    before = copy.deepcopy(model.state_dict())
    after = train(model, {}).state_dict()
    shared, private = model.shared_state_dict(), model.private_state_dict()
    assert {name for name in after if not after[name].equal(before[name])} == {*shared, *private}
    assert {name.split(".")[2] for name in private} == {"0"} and len(private) == 14
    assert shared["vit.blocks.2.attn.proj.a"].shape == (3, 64, 1, 2) and "vit.head.bias" in shared

    twin = adapted(where="every", num_experts=3, expert_rank=2, seed=5)
    twin.load_shared(ArrayRecord(shared))
    assert not twin(IMAGES).equal(model(IMAGES))
    twin.load_private([tensor.numpy() for tensor in private.values()])
    assert twin(IMAGES).equal(model(IMAGES)) and copy.deepcopy(model)(IMAGES).equal(model(IMAGES))


def test_checkpointing_gives_the_same_gradients_and_autocast_works():
    def gradient(checkpointing):
        model = adapted()
        model.vit.set_grad_checkpointing(checkpointing)
        out = model.run(IMAGES)
        (out.balance_loss + out.features["block3"].square().sum()).backward()
        return torch.cat([p.grad.flatten() for p in model.parameters() if p.grad is not None])

    torch.testing.assert_close(gradient(True), gradient(False))
    with torch.autocast("cpu", torch.bfloat16):
        assert train(adapted(), {}, 1)(IMAGES).isfinite().all()


def test_the_vits_own_declaration_passes_the_check():
    model = adapted(where="every")

    def forward(arrays):
        model.load_shared(arrays)
        return model(IMAGES)

    before = model(IMAGES)
    check_expert_layers(model.expert_layers, model.shared_state_dict(), forward)
    assert len(model.expert_layers) == 2 and model(IMAGES).equal(before)


def test_two_rounds_with_the_strategy():
    def site(name):
        model = adapted()

        def node(number, arrays, config):
            model.load_shared(arrays)
            targets = drift_targets(config)
            assert len(targets) == (0 if number == 1 else 2)
            train(model, targets)
            moments = collect_moments(model.run(x).features for x in IMAGES.split(4))
            shared = {key: tensor.numpy() for key, tensor in model.shared_state_dict().items()}
            return Answer(shared, 6, reply_fields(name, accuracy=0.5, moments=moments))

        return node

    model = adapted()
    start = {name: tensor.numpy() for name, tensor in model.shared_state_dict().items()}
    options = {"expert_layers": model.expert_layers, "drift_features": model.drift_features}
    before = F.cross_entropy(model(IMAGES), LABELS)
    model.load_shared(message_api(start, {11: site("a"), 12: site("b")}, 2, **options).model)
    assert F.cross_entropy(model(IMAGES), LABELS) < before


def test_the_drift_loss_by_hand():
    features = {"a": torch.tensor([[0.0], [2], [4]]), "b": torch.ones(3, 2).half()}
    targets = {
        "a": {"mean": np.array([5.0]), "var": np.array([16.0])},  # the batch has 2 and 4
        "b": {"mean": np.array([1.0, 3]), "var": np.array([1.0, 1])},  # the batch has 1 and 0
    }
    raw = drift_loss(features, targets, lambda_mean=2, lambda_var=3, scale_free=False)
    assert raw == ((2 * 9 + 3 * 144) + (2 * 2 + 3 * 1)) / 2
    expected = (0.5 * (9 + 4) / 16 + 0.5 * (2 + 1)) / 2
    assert drift_loss(features, targets).item() == pytest.approx(expected, abs=1e-5)
    assert drift_loss(features, {}) == 0


def test_moments_by_hand_over_uneven_batches():
    values = torch.tensor([[1.0, 0], [2, 0], [6, 3]])
    found = collect_moments({"wide": x, "narrow": x[:, 1:]} for x in values.split(2))
    np.testing.assert_allclose(found["wide"]["mean"], [3, 1])
    np.testing.assert_allclose(found["wide"]["var"], [14 / 3, 2])
    np.testing.assert_allclose(found["narrow"]["var"], [2])


TARGET = {"x": {"mean": np.zeros(2), "var": np.ones(2)}}
MISTAKES = {
    "not a Linear": lambda: attach_adapters(torch.nn.Linear(2, 2)),
    "multiple of 64": lambda: attach_adapters(vit(embed_dim=32)),
    "from 1 to 3": lambda: adapted(blocks=[0]),
    "from 0 to 2": lambda: attach_adapters(vit()),
    "already has": lambda: attach_adapters(adapted().vit, private_blocks_count=1),
    "keep float32": lambda: attach_adapters(vit().half(), private_blocks_count=1),
    "is missing from the shared": lambda: adapted().load_shared({}),
    r"\(4, 64, 1, 2\), not": lambda: adapted().load_shared(
        adapted(expert_rank=2).shared_state_dict()
    ),
    "Pool over tokens": lambda: drift_loss({"x": torch.ones(2, 5, 2)}, TARGET),
    "3 wide, but its target 2": lambda: drift_loss({"x": torch.ones(2, 3)}, TARGET),
    "a target for 'x'": lambda: drift_loss({"y": torch.ones(2, 2)}, TARGET),
    "no batches": lambda: collect_moments([]),
    "from 0 to 1": lambda: reply_fields("a", accuracy=93),
    "name must be text": lambda: reply_fields(3),
    "the config itself": lambda: drift_targets(RecordDict()),
}


@pytest.mark.parametrize("text", MISTAKES)
def test_a_mistake_is_named(text):
    with pytest.raises(ScopeError, match=text):
        MISTAKES[text]()
