"""LayerNorm tuning, and a user's own trainable part."""

import numpy as np
import onnxruntime
import pytest
import torch

import scope_flwr
from scope_flwr.algorithms import elma
from scope_flwr.algorithms.layout import Layout
from scope_flwr.config import resolve
from scope_flwr.errors import ScopeError
from scope_flwr.models.backbone import load_backbone
from scope_flwr.models.network import Network
from tests.helpers import ROOT, picture, random_network, resume, same, tensors
from tests.models.helpers import save_timm, timm_model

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


@pytest.fixture(scope="module")
def example(tmp_path_factory):
    """Settings that train the example's part on a ViT of two blocks."""
    name, folder = "vit_tiny_patch16_224", tmp_path_factory.mktemp("vit")
    given = {"model": str(save_timm(folder, timm_model(name), name)), "adapter_blocks": "all"}
    given |= {"private_blocks_count": 1, "select_by": "last", "lr_policy": "constant"}
    return given | {"adapter": BOTTLENECK, "bottleneck_width": 3}


def test_scope_trains_resumes_blends_and_exports_the_example(tiny, run, example, tmp_path):
    done = run(**example)
    model = tensors(done)
    assert model["shared/block2_mlp.up"].shape == (3, 64) and model["shared/block2_mlp.up"].any()
    assert "library/2/block2_mlp.up" in model and "shared/block1_mlp.up" not in model
    assert same(tensors(resume(run(**example, comm=1), comm=2)), model)

    code = BOTTLENECK.rpartition(":")[0]
    images = np.stack([picture("grey", n % 3, np.random.default_rng(n)) for n in range(6)])
    plain, blended = (
        [list(one.probabilities.values()) for one in loaded.predict(images)]
        for loaded in (scope_flwr.load(done.path, code=code, adapt=on) for on in (False, True))
    )
    assert plain != blended
    folder = scope_flwr.export(done.path, tmp_path / "export", onnx=True, code=code)
    (exported,) = onnxruntime.InferenceSession(folder / "model.onnx").run(None, {"images": images})
    np.testing.assert_allclose(exported, plain, atol=1e-4)


def test_a_secure_sum_gives_fedavg_the_same_part_to_rounding(run, example):
    given = example | {"method": "fedavg", "private_blocks_count": 0, "comm": 1}
    clear, secure = (
        tensors(run(**given, secure_aggregation=on))["shared/block2_mlp.up"] for on in (False, True)
    )
    assert 0 < np.linalg.norm(secure - clear) < 0.05 * np.linalg.norm(clear)


@pytest.mark.parametrize(("adapter", "array"), [("lora", "qkv.b"), ("norms", "norm2.gain")])
def test_scope_takes_a_part_without_experts(run, example, adapter, array):
    given = {key: value for key, value in example.items() if key != "bottleneck_width"}
    model = tensors(run(**given | {"adapter": adapter, "comm": 1}))
    sites = [model[f"library/{site}/block2_{array}"] for site in range(3)]
    assert not np.array_equal(sites[0], sites[1])
    np.testing.assert_allclose(model[f"shared/block2_{array}"], np.mean(sites, axis=0), atol=1e-7)
