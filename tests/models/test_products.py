import copy

import numpy as np
import onnxruntime
import pytest
import torch
from timm.layers import Attention, Mlp
from timm.models.vision_transformer import Block
from torch import nn

import scope_flwr
from scope_flwr.models import products
from scope_flwr.training import runtime
from tests.helpers import picture
from tests.models.helpers import save_timm, timm_model

pytestmark = pytest.mark.skipif(not products.has_onednn(), reason="needs an x86 CPU")


def output_and_gradient(layer, x, pull):
    x = x.clone().requires_grad_()
    out = layer(x)
    return out.detach(), torch.autograd.grad(out, x, pull)[0]


needs_bfloat16 = pytest.mark.skipif(not products.has_bfloat16(), reason="needs bfloat16")


@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize(
    ("halving", "on_amd", "error"),
    [
        ("never", False, 1e-5),
        ("never", True, 1e-5),
        pytest.param("in training", True, 0.03, marks=needs_bfloat16),
    ],
)
def test_a_frozen_product_is_torchs_own(bias, halving, on_amd, error, monkeypatch):
    monkeypatch.setattr(products, "mkl_is_slow", lambda: on_amd)
    torch.manual_seed(0)
    plain = nn.Linear(384, 512, bias).requires_grad_(False)
    layers = nn.Sequential(plain, nn.Linear(8, 8))
    products.speed_up(layers, halving)
    assert [type(layer) for layer in layers] == [products.FrozenLinear, nn.Linear]
    assert layers[0].state_dict().keys() == plain.state_dict().keys()
    x, pull = torch.randn(3, 17, 384), torch.randn(3, 17, 512)
    found, right = (output_and_gradient(layer, x, pull) for layer in (layers[0], plain))
    torch.testing.assert_close(found, right, atol=error, rtol=0)
    with torch.no_grad():  # an answer is not in bfloat16
        torch.testing.assert_close(layers[0](x), plain(x), atol=1e-5, rtol=0)


@pytest.mark.parametrize(
    ("halving", "error"), [("never", 1e-5), pytest.param("always", 0.01, marks=needs_bfloat16)]
)
def test_an_adapters_bias_learns_through_the_product(halving, error, monkeypatch):
    monkeypatch.setattr(products, "mkl_is_slow", lambda: True)
    layer = products.FrozenLinear(nn.Linear(16, 8).requires_grad_(False), halving)
    bias, pull = torch.zeros(8, requires_grad=True), torch.randn(5, 8)
    (found,) = torch.autograd.grad(products.product(layer, torch.randn(5, 16), bias), bias, pull)
    torch.testing.assert_close(found, pull.sum(dim=0), atol=error, rtol=0)


@needs_bfloat16
def test_an_mlp_in_bfloat16_takes_and_gives_float32():
    torch.manual_seed(0)
    plain = Mlp(192, 768).requires_grad_(False)
    products.speed_up(halved := copy.deepcopy(plain), "in training")
    x, pull = torch.randn(3, 17, 192), torch.randn(3, 17, 192)
    found, right = (output_and_gradient(mlp, x, pull) for mlp in (halved, plain))
    torch.testing.assert_close(found, right, atol=0.02, rtol=0)
    with torch.no_grad(), products.in_training_precision():
        assert torch.equal(copy.deepcopy(halved)(x), found[0])


@needs_bfloat16
@pytest.mark.parametrize("tokens", [17, 65])
def test_attention_is_in_bfloat16_only_where_the_products_are(tokens):
    torch.manual_seed(0)
    plain = Attention(384, 6, qkv_bias=True, qk_norm=True, norm_layer=nn.LayerNorm)
    products.speed_up(halved := copy.deepcopy(plain.requires_grad_(False)), "in training")
    x, pull = 3 * torch.randn(2, tokens, 384), torch.randn(2, tokens, 384)
    found, right = (output_and_gradient(layer, x, pull) for layer in (halved, plain))
    assert type(halved) is products.HalvedAttention
    for ours, theirs in zip(found, right, strict=True):
        assert 0 < (ours - theirs).norm() < 0.02 * theirs.norm()
    with torch.no_grad():
        torch.testing.assert_close(halved(x), right[0], atol=1e-5, rtol=0)


@needs_bfloat16
def test_what_the_keys_share_does_not_blur_attention_in_bfloat16():
    torch.manual_seed(0)
    plain = Attention(384, 6, qkv_bias=True).requires_grad_(False)
    plain.qkv.bias[:768] = 3  # Each logit is then near 70, where bfloat16's step is a half.
    products.speed_up(halved := copy.deepcopy(plain), "always")
    x = torch.randn(2, 65, 384)
    assert (halved(x) - plain(x)).norm() < 0.03 * plain(x).norm()


@needs_bfloat16
def test_a_block_in_training_precision_keeps_its_sums_in_float32():
    torch.manual_seed(0)
    plain = Block(384, 6, qkv_bias=True).requires_grad_(False)
    products.speed_up(halved := copy.deepcopy(plain), "in training")
    x = 1000 + torch.randn(2, 17, 384)  # bfloat16 would round these to multiples of 4.
    with products.around_products(halved):
        assert halved.mlp(x).dtype == torch.bfloat16
        torch.testing.assert_close(halved(x), plain(x), atol=0.02, rtol=0)
    with torch.no_grad(), products.around_products(halved):
        assert halved.mlp(x).dtype == torch.float32


@needs_bfloat16
def test_only_a_fast_prediction_is_in_bfloat16(finished, monkeypatch):
    monkeypatch.setattr(products, "FEWEST_WEIGHTS", 0)
    rng = np.random.default_rng(0)
    images = np.stack([picture("grey", label % 3, rng) for label in range(6)])

    def answers(**options):
        found = scope_flwr.load(finished.path, adapt=False, **options).predict(images)
        return np.array([list(one.probabilities.values()) for one in found])

    usual, fast = answers(), answers(fast=True)
    assert 0 < np.abs(fast - usual).max() < 0.05
    monkeypatch.setattr(products, "FEWEST_WEIGHTS", np.inf)
    np.testing.assert_allclose(usual, answers(), atol=1e-5)


def test_bfloat16_is_used_only_where_the_cpu_has_it(monkeypatch):
    choose = runtime.choose_runtime.__wrapped__
    for has in (True, False):
        monkeypatch.setattr(products, "has_bfloat16", lambda own=has: own)
        found = [choose("cpu", precision).halving for precision in ("auto", "fast", "float32")]
        assert found == (["in training", "always", "never"] if has else ["never"] * 3)


def test_a_model_trained_on_these_products_is_stored_and_exported_as_any_other(
    run, tmp_path, monkeypatch
):
    monkeypatch.setattr(products, "FEWEST_WEIGHTS", 0)
    folder = save_timm(tmp_path / "vit", timm_model("vit_tiny_patch16_224"), "vit_tiny_patch16_224")
    done = run(model=str(folder), private_blocks_count=0, comm=1, select_by="last")
    rng = np.random.default_rng(0)
    images = np.stack([picture("grey", label % 3, rng) for label in range(6)])
    answers = scope_flwr.load(done.path, adapt=False).predict(images)
    found = [list(one.probabilities.values()) for one in answers]

    graph = scope_flwr.export(done.path, tmp_path / "export", onnx=True) / "model.onnx"
    session = onnxruntime.InferenceSession(graph)
    (exported,) = session.run(None, {session.get_inputs()[0].name: images})
    np.testing.assert_allclose(found, exported, atol=1e-4)
