import pytest
import torch

from scope_flwr.algorithms.layout import Slot
from scope_flwr.config import resolve
from scope_flwr.models.adapter import add_sorted_experts, balance_loss, masked_experts, route
from scope_flwr.models.backbone import load_backbone
from scope_flwr.models.network import Network
from tests.helpers import named_tensors, random_network
from tests.oracle import dense_adapter, dense_experts, dense_forward


def test_the_oracle_is_a_sum_of_kronecker_products():
    torch.manual_seed(0)
    a, b, u, v = torch.randn(2, 3, 2, 4), torch.randn(2, 3, 4, 6), *torch.randn(2, 3, 3)
    expected = sum(torch.kron(torch.outer(u[i], v[i]), a[1, i] @ b[1, i]) for i in range(3))
    torch.testing.assert_close(dense_experts(a, b, u, v)[1], expected)


@pytest.mark.parametrize("tokens", [1, 37])
@pytest.mark.parametrize("form", ["masked", "sorted"])
def test_both_factored_forms_give_the_dense_values_and_gradients(tiny, form, tokens):
    model = random_network(resolve(tiny | {"train_rule": True}))
    slot = Slot(3, "qkv")
    weights = model.vit.adapter(slot).weights
    rule = model.vit.adapter(slot).rule
    x = torch.randn(tokens, 128, generator=torch.Generator().manual_seed(0), requires_grad=True)
    gates, _ = route(x, weights, None)
    if form == "masked":
        added = masked_experts(x, gates, weights, rule) + weights.bias
    else:
        added = add_sorted_experts(weights.bias.repeat(tokens, 1), x, gates, weights, rule)
    expected, _ = dense_adapter(x, named_tensors(model), slot.name, noisy=False)
    inputs = [x, *weights, *rule]
    found, wanted = (torch.autograd.grad(y.square().mean(), inputs) for y in (added, expected))
    torch.testing.assert_close(added, expected)
    torch.testing.assert_close(found, wanted)


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"where": "every", "adapter_blocks": "2+5"},
        {"where": "every", "adapter_blocks": "2+6", "expert_form": "kronecker"},
        {"avg_tokens": True},
    ],
)
def test_the_model_matches_timms_forward_pass_with_dense_adapters(tiny, changes):
    settings = resolve(tiny | changes)
    model = random_network(settings)
    pixels = torch.rand(4, 3, 16, 16, generator=torch.Generator().manual_seed(0))
    out = model.encoder(pixels)
    found = model.head(out.features), list(out.blocks), balance_loss(out.loads)
    backbone = load_backbone(settings.model, 16)
    expected = dense_forward(backbone, named_tensors(model), pixels, 2, settings.avg_tokens)
    torch.testing.assert_close(found, expected)


def test_the_routers_temperature_stops_at_100(tiny):
    model = random_network(resolve(tiny))
    weights = model.vit.adapter(Slot(3, "qkv")).weights
    x = torch.randn(9, 128)
    gates = [
        route(x, weights._replace(temperature=torch.tensor([t])), None)[0] for t in (4.0, 5.0, 9.0)
    ]
    assert not torch.equal(gates[0], gates[1]) and torch.equal(gates[1], gates[2])


def test_the_balance_loss_by_hand():
    loads = torch.tensor([[[3.0, 1.0], [0, 0]], [[2.0, 2.0], [0, 0]]])
    assert balance_loss(loads) == 0.25


def test_models_share_the_backbones_weights_and_leave_it_as_it_is(tiny):
    backbone = load_backbone(tiny["model"], 16)
    first, second = (Network(resolve(tiny), 3, backbone) for _ in range(2))
    frozen = backbone.vit.blocks[0].attn.qkv
    assert type(frozen) is torch.nn.Linear
    assert all(
        n.vit.adapter(Slot(1, "qkv")).frozen.weight is frozen.weight for n in (first, second)
    )
    assert not set(map(id, first.parameters())) & set(map(id, second.parameters()))
    assert all(parameter.requires_grad for parameter in first.parameters())
    assert not any(block.training for block in first.train().vit.vit.blocks)


def test_lora_is_the_backbone_with_its_weights_moved(tiny):
    given = tiny | {"method": "lora", "private_blocks_count": 0, "adapter_blocks": "all"}
    model = random_network(resolve(given | {"lora_alpha": 4, "where": "every"}))
    backbone, arrays = load_backbone(tiny["model"], 16), model.tensors()
    for slot in model.vit.layout.slots:
        layer = getattr(backbone.vit.blocks[slot.block - 1].attn, slot.layer)
        layer.weight += 4 / 8 * (arrays[slot.array("a")] @ arrays[slot.array("b")]).T
    pixels = torch.rand(3, 3, 16, 16, generator=torch.Generator().manual_seed(0))
    expected = backbone.vit.forward_features(2 * pixels - 1)[:, 0]
    torch.testing.assert_close(model.encoder(pixels).features, expected, atol=1e-4, rtol=0)
    assert len(model.vit.layout.slots) == 12
