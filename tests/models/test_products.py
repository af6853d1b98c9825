import numpy as np
import onnxruntime
import pytest
import torch
from torch import nn

import scope_flwr
from scope_flwr.models import products
from scope_flwr.training import runtime
from tests.helpers import picture, tensors, write_tiny_vit

pytestmark = pytest.mark.skipif(not products.has_onednn(), reason="needs an x86 CPU")


def output_and_gradient(layer, x, pull):
    x = x.clone().requires_grad_()
    out = layer(x)
    return out.detach(), torch.autograd.grad(out, x, pull)[0]


@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize(("halved", "error"), [(False, 1e-5), (True, 0.03)])
def test_a_frozen_product_is_torchs_own(bias, halved, error):
    torch.manual_seed(0)
    plain = nn.Linear(384, 512, bias).requires_grad_(False)
    layers = nn.Sequential(plain, nn.Linear(8, 8))
    products.speed_up(layers, halved)
    assert [type(layer) for layer in layers] == [products.FrozenLinear, nn.Linear]
    assert layers[0].state_dict().keys() == plain.state_dict().keys()
    x, pull = torch.randn(3, 17, 384), torch.randn(3, 17, 512)
    found, right = (output_and_gradient(layer, x, pull) for layer in (layers[0], plain))
    torch.testing.assert_close(found, right, atol=error, rtol=0)
    with torch.no_grad():  # an answer is never in bfloat16
        torch.testing.assert_close(layers[0](x), plain(x), atol=1e-5, rtol=0)


def test_only_auto_trains_in_bfloat16_and_only_where_the_cpu_has_it(monkeypatch):
    choose = runtime.choose_runtime.__wrapped__
    for has in (True, False):
        monkeypatch.setattr(products, "has_bfloat16", lambda own=has: own)
        assert choose("cpu", "auto").halves_training == has
        assert not choose("cpu", "float32").halves_training


def test_a_model_trained_on_these_products_is_stored_and_exported_as_any_other(
    run, finished, tmp_path, monkeypatch
):
    monkeypatch.setattr(products, "FEWEST_WEIGHTS", 0)
    done = run(model=str(write_tiny_vit(tmp_path / "vit")))
    assert tensors(done).keys() == tensors(finished).keys()
    rng = np.random.default_rng(0)
    images = np.stack([picture("grey", label % 3, rng) for label in range(6)])
    answers = scope_flwr.load(done.path, adapt=False).predict(images)
    found = [list(one.probabilities.values()) for one in answers]

    graph = scope_flwr.export(done.path, tmp_path / "export", onnx=True) / "model.onnx"
    session = onnxruntime.InferenceSession(graph)
    (exported,) = session.run(None, {session.get_inputs()[0].name: images})
    np.testing.assert_allclose(found, exported, atol=1e-4)
