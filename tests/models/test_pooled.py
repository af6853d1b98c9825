"""Backbones that are used for their features alone: timm's CNNs, and a user's own."""

import json

import numpy as np
import onnxruntime
import pytest
import timm
import torch
from safetensors.torch import load_file, save_file
from torch.nn import functional as F

import scope_flwr
from scope_flwr.config import resolve
from scope_flwr.errors import ScopeError
from scope_flwr.models.backbone import load_backbone
from scope_flwr.models.backbones.facts import StatedFacts
from scope_flwr.models.network import Network
from scope_flwr.models.opening import StoredBackbone, backbone_for_counting, open_backbone
from scope_flwr.training.runtime import backbone_of
from tests.helpers import tensors
from tests.models.helpers import likely_facts, shaken

SMALL = {
    "resnet10t": {"channels": (8, 8, 16, 24)},
    "convnext_atto": {"depths": (1, 1, 1, 1), "dims": (8, 8, 16, 24)},
    "deit_tiny_distilled_patch16_224": {"embed_dim": 24, "depth": 1, "img_size": 32},
}
FROZEN = {"method": "frozen", "image_size": 32}
MINE = """
from dataclasses import dataclass
import torch
from torch import nn

@dataclass
class Edges:
    edge_count: int = 8
    def __call__(self):
        layer = nn.Conv2d(3, self.edge_count, 3)
        for tensor in layer.parameters():
            nn.init.normal_(tensor, generator=torch.Generator().manual_seed(0))
        return nn.Sequential(layer, nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten())

def maps():
    return nn.Conv2d(3, 4, 3)

def nothing():
    pass
"""


def saved(folder, name="resnet10t"):
    torch.manual_seed(0)
    model = shaken(timm.create_model(name, num_classes=5, **SMALL[name]))
    save_file(model.state_dict(), folder / "model.safetensors")
    config = {"architecture": name, "model_args": SMALL[name]}
    config["pretrained_cfg"] = {"mean": [0.4] * 3, "std": [0.3] * 3}
    (folder / "config.json").write_text(json.dumps(config))
    return model


@pytest.fixture(scope="module")
def cnn(tmp_path_factory):
    saved(folder := tmp_path_factory.mktemp("cnn"))
    return str(folder)


@pytest.fixture
def mine(tmp_path):
    (tmp_path / "mine.py").write_text(MINE)
    return tmp_path / "mine.py"


@pytest.mark.parametrize("name", SMALL)
def test_the_features_are_timms_at_one_length_even_in_training(tmp_path, name):
    reference, pixels = saved(tmp_path, name), torch.rand(3, 3, 32, 32)
    settings = resolve(FROZEN | {"model": str(tmp_path)})
    network = Network(settings, 2, open_backbone(settings)).train()
    expected = reference.forward_head(reference.forward_features((pixels - 0.4) / 0.3), True)
    torch.testing.assert_close(network.encoder(pixels).features, F.normalize(expected) * 24**0.5)
    assert network.shapes() == {"head.weight": (2, 24), "head.bias": (2,)}
    assert backbone_for_counting(settings, full_size=False)[0].feature_width == 24


def test_a_cnn_loads_whole_and_with_a_stated_normalisation_or_not_at_all(tmp_path):
    saved(tmp_path)
    with pytest.raises(ScopeError, match="backbone_heads is for a plain ViT"):
        load_backbone(str(tmp_path), 32, StatedFacts(heads=2))
    config = {"architecture": "resnet10t", "model_args": SMALL["resnet10t"]}
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert likely_facts(tmp_path) == {"normalisation": "0.485+0.456+0.406/0.229+0.224+0.225"}
    state = {k: v.clone() for k, v in load_file(tmp_path / "model.safetensors").items()}
    del state["bn1.running_var"]
    save_file(state, tmp_path / "model.safetensors")
    with pytest.raises(ScopeError, match=r"bn1\.running_var"):
        load_backbone(str(tmp_path), 32)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({}, "Give method=frozen"),
        ({"method": "lora"}, "Give method=frozen"),
        ({"adapter_blocks": "none"}, "Give method=frozen"),
        ({"method": "frozen", "task": "segmentation"}, "reads a plain ViT's patches"),
    ],
)
def test_what_needs_a_vit_is_refused(cnn, given, message):
    settings = resolve({"model": cnn, "image_size": 32} | given)
    with pytest.raises(ScopeError, match=message):
        Network(settings, 2, open_backbone(settings))


def test_a_head_is_solved_and_then_trained_on_a_cnn(run, cnn):
    given = {"model": cnn, "private_blocks_count": 0, "adapter_blocks": "none", "image_size": 32}
    solved = tensors(run(method="frozen", comm=0, **given))
    trained = tensors(run(method="fedavg", comm=1, select_by="last", **given))
    (name,) = (name for name in solved if name.endswith("head.weight"))
    assert 0 < np.linalg.norm(trained[name] - solved[name]) < 0.2 * np.linalg.norm(solved[name])


@pytest.mark.parametrize("source", ["model", "backbone"])
def test_a_frozen_head_is_exported_with_the_same_answers(run, cnn, mine, tmp_path, source):
    given = {"model": cnn} if source == "model" else {"backbone": f"{mine}:Edges"}
    done = run(**FROZEN | given, private_blocks_count=0, adapter_blocks="none", comm=0)
    folder = scope_flwr.export(done.path, tmp_path / "export", onnx=True, code=mine)
    images = np.random.default_rng(0).integers(0, 256, (3, 32, 32, 3), np.uint8)
    trained, exported = (scope_flwr.load(f, code=mine).predict(images) for f in (done.path, folder))
    assert trained == exported
    (graphs,) = onnxruntime.InferenceSession(folder / "model.onnx").run(None, {"images": images})
    np.testing.assert_allclose(graphs, [list(p.probabilities.values()) for p in trained], atol=1e-4)


def test_a_heatmap_marks_the_only_place_that_has_an_edge(mine):
    settings = resolve(FROZEN | {"backbone": f"{mine}:Edges"})
    encoder = Network(settings, 2, open_backbone(settings)).frozen
    encoder.body[0].bias.zero_()
    pixels = torch.zeros(1, 3, 32, 32)
    pixels[:, :, 20, 5] = 1
    (heat,) = encoder.relevance(lambda: encoder.unscaled(pixels.requires_grad_()).sum())
    assert heat[18:21, 3:6].max() == 1 and heat[18:21, 3:6].sum() == pytest.approx(heat.sum())


def test_a_users_backbone_follows_its_settings_and_its_file(mine):
    settings = resolve(FROZEN | {"backbone": f"{mine}:Edges", "edge_count": 5})
    first = backbone_of(settings)
    assert first.feature_width == 5 and backbone_of(settings) is first
    assert backbone_of(settings.replace(edge_count=6)).feature_width == 6
    stored = StoredBackbone(first.fingerprint, first.mean, first.std)
    mine.write_text(MINE.replace("ReLU", "Tanh"))
    assert open_backbone(settings, stored=stored).code != first.code
    mine.write_text(MINE.replace("manual_seed(0)", "manual_seed(1)"))
    with pytest.raises(ScopeError, match="no longer gives the weights"):
        open_backbone(settings, stored=stored)


@pytest.mark.parametrize(
    ("name", "message"),
    [("maps", r"two images gave \(2, 4, 30, 30\)"), ("nothing", "not a NoneType")],
)
def test_a_faulty_backbone_is_refused_with_its_fault(mine, name, message):
    with pytest.raises(ScopeError, match=message):
        open_backbone(resolve(FROZEN | {"backbone": f"{mine}:{name}"}))
