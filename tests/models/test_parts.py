"""LayerNorm tuning, and a user's own trainable part."""

import numpy as np
import pytest
import torch

from scope_flwr.algorithms import elma
from scope_flwr.algorithms.layout import Layout
from scope_flwr.config import resolve
from scope_flwr.errors import ScopeError
from scope_flwr.models.backbone import load_backbone
from scope_flwr.models.network import Network
from tests.helpers import ROOT, random_network, tensors

BOTTLENECK = f"{ROOT}/examples/extensions/part.py:Bottleneck"
PIXELS = torch.rand(3, 3, 16, 16, generator=torch.Generator().manual_seed(0))
MINE = """
from dataclasses import dataclass
import numpy as np
from scope_flwr.parts import TrainablePart

class Shifts(TrainablePart):
    layers = ("proj",)
    expert_axes = {"keys": 1, "values": 0}
    def shapes(self, inputs, outputs):
        return {"keys": (inputs, 3), "values": (3, outputs)}
    def forward(self, layer, x, arrays):
        return layer(x) + (x @ arrays["keys"]).softmax(-1) @ arrays["values"]

class Mixing(Shifts):
    def forward(self, layer, x, arrays):
        return layer(x) + x.mean(1, keepdim=True) * arrays["values"][0]

@dataclass
class Unrelated:
    pass
class Nowhere(Shifts):
    layers = "proj"
class Uneven(Shifts):
    expert_axes = {"keys": 0, "values": 0}
class Misnamed(Shifts):
    expert_axes = {"key": 1}
class Misshapen(Shifts):
    def start(self, name, shape, rng):
        return np.zeros(2)
class Loud(Shifts):
    def start(self, name, shape, rng):
        return np.ones(shape)
class Narrow(Shifts):
    def forward(self, layer, x, arrays):
        return layer(x)[:, :1]
class Failing(Shifts):
    def forward(self, layer, x, arrays):
        return arrays["absent"]
"""


@pytest.fixture(scope="module")
def mine(tmp_path_factory):
    (file := tmp_path_factory.mktemp("part") / "mine.py").write_text(MINE)
    return file


def test_norm_tuning_is_the_backbone_with_other_layer_norms(tiny):
    model = random_network(resolve(tiny | {"adapter": "norms", "adapter_blocks": "1+6"}))
    backbone, arrays = load_backbone(tiny["model"], 16), model.tensors()
    for block in (1, 6):
        for name in ("norm1", "norm2"):
            norm = getattr(backbone.vit.blocks[block - 1], name)
            gain, shift = (arrays[f"block{block}_{name}.{field}"] for field in ("gain", "shift"))
            norm.weight *= 1 + gain
            norm.bias.copy_(norm.bias * (1 + gain) + shift)
    expected = backbone.vit.forward_features(2 * PIXELS - 1)[:, 0]
    torch.testing.assert_close(model.encoder(PIXELS).features, expected)
    assert len(arrays) == 2 * 2 * 2 + 2


def test_a_part_that_mixes_tokens_sees_them_all_in_the_last_block(tiny, mine):
    model = random_network(resolve(tiny | {"adapter": f"{mine}:Mixing", "adapter_blocks": "6"}))
    expected = model.vit.vit.forward_features(2 * PIXELS - 1)[:, 0]
    torch.testing.assert_close(model.encoder(PIXELS).features, expected)


def test_elma_undoes_a_renumbering_of_a_users_experts(tiny, mine):
    network = random_network(resolve(tiny | {"adapter": f"{mine}:Shifts"}))
    arrays, layers = network.arrays(), network.expert_layers
    keys, values, order = "block5_proj.keys", "block5_proj.values", [2, 0, 1]
    mixed = arrays | {keys: arrays[keys][:, order], values: arrays[values][order]}
    restored = elma.permute(mixed, layers, elma.match(arrays, mixed, layers))
    assert all(np.array_equal(restored[name], arrays[name]) for name in arrays)


def test_only_kronecker_experts_need_a_width_of_whole_slices():
    assert Layout.of(resolve({}), 96, 4, 2).shared_shapes()["block2_qkv.b"] == (4, 8, 288)
    with pytest.raises(ScopeError, match="multiple of 64, and it is 96"):
        Layout.of(resolve({"expert_form": "kronecker"}), 96, 4, 2)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("Unrelated", "must be a subclass"),
        ("Nowhere", "a tuple of some of norm1, qkv"),
        ("Uneven", "different lengths"),
        ("Misnamed", "the array 'key'"),
        ("Misshapen", r"starts 'keys' with the shape \(2,\)"),
        ("Loud", "before any training"),
        ("Narrow", r"here \(2, 5, 128\)"),
        ("Failing", "absent"),
    ],
)
def test_a_faulty_part_is_refused_with_its_fault(tiny, mine, name, message):
    with pytest.raises(ScopeError, match=message):
        Network(resolve(tiny | {"adapter": f"{mine}:{name}"}), 3, load_backbone(tiny["model"], 16))


def test_the_example_trains_with_its_own_setting(run):
    given = {"method": "fedavg", "private_blocks_count": 0, "select_by": "last", "comm": 1}
    model = tensors(run(adapter=BOTTLENECK, bottleneck_width=3, **given))
    ups = [array for name, array in model.items() if name.endswith("block5_mlp.up")]
    assert [array.shape for array in ups] == [(3, 128)] and ups[0].any()
