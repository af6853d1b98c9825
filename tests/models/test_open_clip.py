"""OpenCLIP's folders, whose config states what the tensors cannot."""

import json

import pytest
import timm
import torch
from safetensors.torch import save_file

import scope_flwr
from scope_flwr.errors import ScopeError
from scope_flwr.models.backbone import fingerprint_of, load_backbone
from scope_flwr.models.backbones.facts import StatedFacts
from tests.models.helpers import TIMM, assert_close, features, pixels, timm_model

PIXELS = {"mean": [0.1, 0.2, 0.3], "std": [0.4, 0.5, 0.6]}
PROJECTION = torch.linspace(-1, 1, 24 * 64).view(24, 64)
OWN_NAMES = {
    "patch_embed.proj": "conv1",
    "blocks": "transformer.resblocks",
    "norm_pre": "ln_pre",
    "fc_norm.": "ln_post.",
    "norm1": "ln_1",
    "norm2": "ln_2",
    "norm.": "ln_post.",
    "qkv.": "in_proj_",
    "attn.proj": "attn.out_proj",
    "fc1": "c_fc",
    "fc2": "c_proj",
}


def write_folder(folder, state, tower, preprocess=PIXELS, **model):
    folder.mkdir(exist_ok=True)
    save_file(state | {"logit_scale": torch.ones(())}, folder / "open_clip_model.safetensors")
    config = {"model_cfg": {"vision_cfg": tower, **model}, "preprocess_cfg": preprocess}
    (folder / "open_clip_config.json").write_text(json.dumps(config))
    return folder


def write_trunk(folder, name="vit_tiny_patch16_224", preprocess=PIXELS, head=None, **tower):
    model = timm_model(name)
    state = {f"visual.trunk.{key}": one for key, one in model.state_dict().items()}
    head = {"weight": PROJECTION} if head is None else head
    state |= {f"visual.head.proj.{key}": one for key, one in head.items()}
    tower = {"timm_model_name": name, "timm_model_kwargs": TIMM, "timm_pool": ""} | tower
    write_folder(folder, state, tower, preprocess)
    return model


def in_own_names(model):
    state = {}
    for key, tensor in model.state_dict().items():
        for old, new in OWN_NAMES.items():
            key = key.replace(old, new)
        state[f"visual.{key}"] = tensor
    state["visual.class_embedding"] = state.pop("visual.cls_token")[0, 0]
    state["visual.positional_embedding"] = state.pop("visual.pos_embed")[0]
    return state | {"visual.proj": PROJECTION.T.contiguous()}


def test_a_timm_trunk_gives_its_projected_features_and_normalisation(tmp_path):
    model = write_trunk(tmp_path)
    for given in (tmp_path, tmp_path / "open_clip_model.safetensors"):
        assert_close(features(given), model(pixels()) @ PROJECTION.T)
        backbone = load_backbone(str(given), 16)
        assert (backbone.mean, backbone.std) == ((0.1, 0.2, 0.3), (0.4, 0.5, 0.6))
    assert_close(features(tmp_path, projection=False), model(pixels()))


def test_the_pooling_and_the_projections_bias_are_read(tmp_path):
    bias = torch.arange(24.0)
    model = write_trunk(tmp_path, timm_pool="avg", head={"weight": PROJECTION, "bias": bias})
    pooled = model.forward_features(pixels())[:, 1:].mean(dim=1)
    assert_close(features(tmp_path), pooled @ PROJECTION.T + bias)
    siglip = "vit_base_patch16_siglip_224"
    model = write_trunk(tmp_path, siglip, head={}, timm_pool="map", timm_proj="none")
    assert_close(features(tmp_path), model(pixels()))


@pytest.mark.parametrize(
    ("arguments", "tower", "quick_gelu"),
    [
        ({"act_layer": "quick_gelu"}, {}, True),
        ({"global_pool": "avg"}, {"pool_type": "avg", "final_ln_after_pool": True}, False),
    ],
)
def test_openclips_own_vit_gets_its_heads_and_activation(tmp_path, arguments, tower, quick_gelu):
    model = timm_model("vit_base_patch16_clip_224", num_heads=4, **arguments)
    tower = tower | {"width": 64, "head_width": 16}
    write_folder(tmp_path, in_own_names(model), tower, quick_gelu=quick_gelu)
    assert_close(features(tmp_path), model(pixels()) @ PROJECTION.T)


def test_what_its_config_lacks_or_we_cannot_build_is_refused(tmp_path):
    write_trunk(tmp_path, preprocess={})
    with pytest.raises(ScopeError, match=r"backbone_normalisation=0\.48145466\+"):
        features(tmp_path)
    assert load_backbone(str(tmp_path), 16, StatedFacts(normalisation="clip")).mean == (
        timm.data.OPENAI_CLIP_MEAN
    )
    write_trunk(tmp_path, timm_proj="mlp")
    with pytest.raises(ScopeError, match="backbone_projection=false"):
        features(tmp_path)


def test_an_earlier_releases_model_keeps_its_guesses_and_fingerprint(tmp_path):
    write_trunk(tmp_path)
    file, guessed = tmp_path / "open_clip_model.safetensors", timm_model("vit_tiny_patch16_224")
    for block in guessed.blocks:
        block.attn.num_heads, block.attn.head_dim, block.attn.scale = 1, 64, 1 / 8
    assert_close(features(file, guesses=True), guessed(pixels()))
    whole = {f"visual.trunk.{key}": one for key, one in guessed.state_dict().items()}
    whole |= {"visual.head.proj.weight": PROJECTION, "logit_scale": torch.ones(())}
    then = load_backbone(str(file), 16, StatedFacts(guesses=True))
    assert (then.fingerprint, then.mean) == (fingerprint_of(whole), (0.5, 0.5, 0.5))


def test_an_export_keeps_the_config(tiny, run, tmp_path):
    write_trunk(folder := tmp_path / "clip")
    changes = {"method": "frozen", "adapter_blocks": "none", "comm": 0, "private_blocks_count": 0}
    done, images = run(model=str(folder), **changes), f"{tiny['dataset']}/grey/plain"
    expected = scope_flwr.load(done.path).predict(images)
    scope_flwr.export(done.path, tmp_path / "export")
    folder.rename(tmp_path / "gone")
    assert scope_flwr.load(tmp_path / "export").predict(images) == expected
