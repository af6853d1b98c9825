import json
import shutil

import pytest
import timm
import torch
import transformers
from huggingface_hub import constants
from safetensors.torch import load_file, save_file

from scope_flwr.errors import ScopeError
from scope_flwr.models.backbone import load_backbone
from scope_flwr.models.backbones.facts import StatedFacts
from scope_flwr.models.weight_files import find_weights
from tests.models.helpers import likely_facts, save_transformers


def assert_same_features(name, size, reference):
    pixels = torch.randn(2, 3, size, size, generator=torch.Generator().manual_seed(0))
    options = {"interpolate_pos_encoding": True} if reference.config.model_type == "vit" else {}
    with torch.no_grad():
        expected = reference.eval()(pixels, **options).last_hidden_state
        found = load_backbone(name, size).vit.forward_features(pixels)
    torch.testing.assert_close(found, expected, atol=2e-3, rtol=1e-3)


@pytest.mark.parametrize(
    ("name", "sizes", "mean"),
    [("facebook/dinov2-small", (56, 224), 0.485), ("google/vit-base-patch16-224", (96,), 0.5)],
)
def test_pretrained_weights_give_the_features_that_transformers_gives(name, sizes, mean):
    reference = transformers.AutoModel.from_pretrained(name)
    for size in sizes:
        assert_same_features(name, size, reference)
    assert load_backbone(name, sizes[0]).mean[0] == mean


@pytest.mark.parametrize("kind", ["vit", "dinov2", "swiglu"])
def test_a_folder_saved_by_transformers_loads_from_its_shards(tmp_path, kind):
    sizes = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
    sizes |= {"image_size": 24, "patch_size": 8, "initializer_range": 0.2}
    if kind == "vit":
        config = transformers.ViTConfig(intermediate_size=100, qkv_bias=False, **sizes)
    else:
        config = transformers.Dinov2Config(
            use_swiglu_ffn=kind == "swiglu", layerscale_value=0.5, **sizes
        )
    reference = transformers.AutoModel.from_config(config)
    save_transformers(tmp_path, reference, max_shard_size="100KB")
    assert_same_features(str(tmp_path), 32, reference)


@pytest.mark.parametrize("stem", ["vit_base_patch16_clip_224.laion2b", "weights"])
def test_the_papers_clip_architecture_loads_from_a_bare_file(tmp_path, stem):
    reference = timm.create_model("vit_base_patch16_clip_224.laion2b", img_size=32).eval()
    save_file(reference.state_dict(), tmp_path / f"{stem}.safetensors")
    file = tmp_path / f"{stem}.safetensors"
    facts = likely_facts(file, 32) if stem == "weights" else {}
    backbone = load_backbone(str(file), 32, StatedFacts(**facts))
    file.unlink()
    pixels = torch.randn(1, 3, 32, 32)
    with torch.no_grad():
        found, expected = backbone.vit.forward_features(pixels), reference.forward_features(pixels)
    torch.testing.assert_close(found, expected)
    assert backbone.mean == timm.data.OPENAI_CLIP_MEAN


def test_a_timm_name_is_read_from_the_hubs_cache(tmp_path, monkeypatch):
    name = "vit_tiny_patch16_224.augreg_in21k_ft_in1k"
    repository = tmp_path / f"models--timm--{name}"
    (repository / "snapshots" / "abc").mkdir(parents=True)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text("abc")
    state = timm.create_model(name).state_dict()
    save_file(state, repository / "snapshots" / "abc" / "model.safetensors")
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    small, large = load_backbone("vit_tiny_patch16_224", 32), load_backbone(name, 64)
    assert torch.equal(small.vit.blocks[3].mlp.fc1.weight, state["blocks.3.mlp.fc1.weight"])
    assert (small.tokens, large.tokens) == (5, 17)
    assert small.fingerprint == large.fingerprint


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda state: state.pop("blocks.2.mlp.fc1.weight"), "blocks.2.mlp.fc1.weight"),
        (lambda state: state.update(stray=torch.zeros(1)), "stray"),
        (lambda state: state.update({"norm.weight": torch.zeros(3)}), "size mismatch"),
        (lambda state: state["norm.weight"].fill_(torch.nan), "NaN"),
    ],
)
def test_weights_that_do_not_load_whole_are_an_error(tiny, tmp_path, damage, message):
    folder = shutil.copytree(tiny["model"], tmp_path / "vit")
    state = {name: value.clone() for name, value in load_file(folder / "model.safetensors").items()}
    damage(state)
    save_file(state, folder / "model.safetensors")
    with pytest.raises(ScopeError, match=message):
        load_backbone(str(folder), 16)


@pytest.mark.parametrize(
    "name", ["../own.safetensors", "a/../../own.safetensors", "{own}", "..\\own.bin", "a.toml", 7]
)
def test_an_index_cannot_name_a_file_outside_the_model(tiny, tmp_path, name):
    own = shutil.copy(f"{tiny['model']}/model.safetensors", tmp_path / "own.safetensors")
    (tmp_path / "vit" / "a").mkdir(parents=True)
    shards = {"weight_map": {"cls_token": str(own) if name == "{own}" else name}}
    (tmp_path / "vit" / "model.safetensors.index.json").write_text(json.dumps(shards))
    with pytest.raises(ScopeError, match="not a weights file inside the model's own folder"):
        find_weights(str(tmp_path / "vit"))


def test_a_config_cannot_make_timm_open_another_file(tiny, tmp_path):
    folder = shutil.copytree(tiny["model"], tmp_path / "vit")
    config = json.loads((folder / "config.json").read_text())
    config["model_args"]["checkpoint_path"] = str(tmp_path / "own.pth")
    (folder / "config.json").write_text(json.dumps(config))
    with pytest.raises(ScopeError, match="sets checkpoint_path"):
        load_backbone(str(folder), 16)


def test_other_mistakes_name_their_cause(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    cut = shutil.copytree(tiny["model"], tmp_path / "cut")
    (cut / "model.safetensors").write_bytes((cut / "model.safetensors").read_bytes()[:5000])
    cnn = shutil.copytree(tiny["model"], tmp_path / "cnn")
    (cnn / "config.json").write_text(json.dumps({"architecture": "resnet18"}))
    for model, size, message in [
        (cut, 16, "not a readable weights file"),
        (cnn, 16, "Its weights do not fit resnet18"),
        (tmp_path, 16, "holds no weights"),
        (tiny["model"], 20, "Try 16 or 24"),
        ("vit_smal_patch16_224", 16, "Did you mean 'vit_small_patch16_224'"),
        (tmp_path / "gone", 16, "no such file or folder"),
        ("nobody/nothing", 16, "scope-flwr fetch"),
    ]:
        with pytest.raises(ScopeError, match=message):
            load_backbone(str(model), size)
