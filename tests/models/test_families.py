"""Each family gives its own library's features, and trains with the adapters."""

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers.models.siglip2.image_processing_siglip2 import convert_image_to_patches

import scope_flwr
from scope_flwr.config import resolve
from scope_flwr.errors import ScopeError
from scope_flwr.experiments.traffic import count_uploads
from scope_flwr.models.backbone import fingerprint_of, load_backbone
from scope_flwr.models.backbones.facts import StatedFacts
from scope_flwr.store import model_file
from tests.helpers import random_network, tensors
from tests.models.helpers import (
    assert_close,
    features,
    likely_facts,
    pixels,
    save_timm,
    save_transformers,
    timm_model,
    transformers_model,
)

OPENAI = "vit_base_patch16_clip_224.openai"
TIMM_MODELS = {
    "vit_base_patch16_siglip_224": {},
    "vit_so400m_patch16_siglip_gap_256": {},
    "vit_small_patch14_reg4_dinov2": {},
    "vit_giant_patch14_dinov2": {"mlp_ratio": 3},  # SwiGLU
    "vit_medium_patch16_reg4_gap_256": {},  # no class token
    "vit_tiny_patch16_224": {"global_pool": "avg"},
    "vit_small_patch16_rope_mixed_ape_224": {},
    "vit_base_patch16_rope_reg1_gap_256": {},
    "vit_small_patch16_dinov3_qkvb": {},
    "eva02_tiny_patch14_224": {},
    "eva02_base_patch14_224": {},  # query, key and value apart
}


def source_features(model, kind, size):
    images = pixels(size)
    if kind == "registers":
        return model(images).pooler_output
    if kind == "siglip2":
        patches = torch.stack([convert_image_to_patches(image, 8) for image in images])
        mask, grid = torch.ones(patches.shape[:2]), torch.tensor([[size // 8] * 2] * 2)
        return model.get_image_features(patches, mask, grid).pooler_output
    run = getattr(model, "get_image_features", model)
    output = run(images, interpolate_pos_encoding=True)
    return output.image_embeds if kind == "clip_projected" else output.pooler_output


@pytest.mark.parametrize(
    "kind",
    ["clip", "clip_vision", "clip_projected", "siglip", "siglip_vision", "siglip2", "registers"],
)
def test_transformers_features(tmp_path, kind):
    model = transformers_model(kind)
    save_transformers(tmp_path, model)
    for size in (16, 24, 32):
        assert_close(features(tmp_path, size), source_features(model, kind, size))


@pytest.mark.parametrize("name", TIMM_MODELS)
def test_timms_features_and_an_adapter_in_every_layer(tiny, tmp_path, name):
    model = timm_model(name, **TIMM_MODELS[name])
    save_timm(tmp_path, model, name, TIMM_MODELS[name])
    assert_close(features(tmp_path), model(pixels()))
    changes = {"adapter_blocks": "1+2", "where": "every", "private_blocks_count": 1}
    network = random_network(resolve(tiny | changes | {"model": str(tmp_path)}))
    network.head(network.encoder(pixels()).features).square().sum().backward()
    adapters = [network.vit.adapter(slot) for slot in network.vit.layout.slots]
    assert all(adapter.b.grad.any() for adapter in adapters) and len(adapters) == 4


def test_timms_clip_keeps_its_projection_and_the_activation_that_timm_only_notes(tmp_path):
    model = timm_model("vit_base_patch16_clip_quickgelu_224", num_classes=512)
    assert_close(features(save_timm(tmp_path, model, OPENAI)), model(pixels()))
    assert features(tmp_path, projection=False).shape == (2, 64)


def test_a_fine_tuned_clip_loses_its_classifier(tmp_path):
    model = timm_model("vit_base_patch16_clip_224", num_classes=10)
    expected = model.forward_features(pixels())[:, 0]
    assert_close(features(save_timm(tmp_path, model, f"{OPENAI}_ft_in1k")), expected)
    # These weights are not those that the tag names, so nothing says what their last layer is.
    save_timm(tmp_path, model, "vit_base_patch16_clip_224.laion2b")
    assert_close(features(tmp_path, **likely_facts(tmp_path)), expected)


@pytest.mark.parametrize(
    ("kind", "method"),
    [("siglip", "scope"), ("vit_small_patch16_dinov3_qkvb", "scope"), ("clip", "scope")],
)
def test_it_trains_is_counted_and_exported(tiny, run, tmp_path, kind, method):
    folder = tmp_path / "vit"
    if kind.startswith("vit"):
        save_timm(folder, timm_model(kind), kind)
    else:
        save_transformers(folder, transformers_model(kind))
    changes = {"model": str(folder), "method": method, "adapter_blocks": "1+2", "comm": 1}
    changes["private_blocks_count"] = int(method == "scope")
    done = run(**changes)
    assert tensors(done)["shared/block2_qkv.b"].any()
    assert tensors(done)["shared/head.weight"].shape == (3, 40 if kind == "clip" else 64)
    counted = count_uploads(resolve(tiny | changes), 3).each_round
    assert sum(counted.values()) == done.result()["upload_values"]

    model, images = scope_flwr.load(done.path), f"{tiny['dataset']}/grey/plain"
    scope_flwr.export(done.path, tmp_path / "export")
    folder.rename(tmp_path / "gone")
    assert scope_flwr.load(tmp_path / "export").predict(images) == model.predict(images)
    bundled = load_file(tmp_path / "export/backbone/model.safetensors")
    assert not [name for name in bundled if name.startswith("text_")]


@pytest.mark.parametrize(
    ("name", "arguments"), [(OPENAI, {}), ("vit_tiny_patch16_224", {"global_pool": "avg"})]
)
def test_a_model_of_the_first_release_keeps_its_reading(tiny, run, tmp_path, name, arguments):
    """That release took the class token, with GELU and without a projection."""
    model = timm_model(name, num_classes=512, **arguments)
    folder = save_timm(tmp_path / "vit", model, name, arguments)
    then = model.fc_norm(model.forward_features(pixels())[:, 0])
    assert_close(features(folder, reading="first_release"), then)

    # Its fingerprint was that of the tensors alone, less the head.
    headless = {k: v for k, v in model.state_dict().items() if not k.startswith("head.")}
    old = load_backbone(str(folder), 16, StatedFacts(reading="first_release")).fingerprint
    assert old == fingerprint_of(headless) != load_backbone(str(folder), 16).fingerprint

    changes = {"method": "frozen", "adapter_blocks": "none", "comm": 0, "private_blocks_count": 0}
    done = run(model=str(folder), backbone_reading="first_release", **changes)
    images = f"{tiny['dataset']}/grey/plain"
    expected = scope_flwr.load(done.path).predict(images)
    trained, description = model_file.load_model(done.model)
    for key in [key for key in description.settings if key.startswith("backbone_")]:
        del description.settings[key]
    model_file.save_model(done.model, trained, description)
    assert scope_flwr.load(done.path).predict(images) == expected


def test_a_model_refuses_another_projection(run, tmp_path):
    save_transformers(tmp_path, transformers_model("clip"))
    changes = {"method": "frozen", "adapter_blocks": "none", "comm": 0, "private_blocks_count": 0}
    done = run(model=str(tmp_path), **changes)
    state = {k: v.clone() for k, v in load_file(tmp_path / "model.safetensors").items()}
    state["visual_projection.weight"] *= 2
    save_file(state, tmp_path / "model.safetensors")
    with pytest.raises(ScopeError, match="not those that this model was trained on"):
        scope_flwr.load(done.path)


@pytest.mark.parametrize(
    ("name", "size", "warned"),
    [
        ("vit_base_patch16_siglip_224", 64, True),
        ("vit_base_patch16_siglip_224", 96, False),
        ("vit_base_patch16_siglip_224", 256, True),
        ("vit_small_patch14_dinov2", 32, False),
        ("vit_small_patch14_dinov2", 16, True),
        ("vit_tiny_patch16_224", 64, False),
        ("vit_tiny_patch16_224", 32, True),
    ],
)
def test_a_size_far_from_its_own_is_named(tmp_path, caplog, name, size, warned):
    load_backbone(str(save_timm(tmp_path, timm_model(name, 128), name)), size)
    assert (f"image_size={size} is far from the 128 px" in caplog.text) == warned
    assert "assumed" not in caplog.text
