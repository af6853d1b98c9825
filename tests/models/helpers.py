"""Tiny random models of each family, saved as their own libraries save them."""

import json

import pytest
import timm
import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from scope_flwr.config.groups import SHARED
from scope_flwr.errors import ScopeError
from scope_flwr.models.backbone import load_backbone
from scope_flwr.models.backbones.facts import StatedFacts

SIZES = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
VISION = SIZES | {"image_size": 24, "patch_size": 8, "intermediate_size": 80}
TEXT = SIZES | {"intermediate_size": 72, "vocab_size": 32, "max_position_embeddings": 12}
TEXT |= {"bos_token_id": 3, "eos_token_id": 4, "pad_token_id": 0}
TIMM = {"embed_dim": 64, "depth": 2, "num_heads": 2, "patch_size": 8}


def shaken(model):
    """Far from the start, where zeros and ones would hide a tensor in the wrong place."""
    generator = torch.Generator().manual_seed(0)
    for tensor in model.parameters():
        tensor.data += 0.1 * torch.randn(tensor.shape, generator=generator)
    return model.eval()


def transformers_model(kind):
    import transformers  # slow, and most tests that come here never need it

    torch.manual_seed(0)
    both = {"vision_config": VISION, "text_config": TEXT}
    make = {
        "clip": lambda t: t.CLIPModel(t.CLIPConfig(projection_dim=40, **both)),
        "clip_vision": lambda t: t.CLIPVisionModel(t.CLIPVisionConfig(**VISION)),
        "clip_projected": lambda t: t.CLIPVisionModelWithProjection(
            t.CLIPVisionConfig(projection_dim=40, **VISION)
        ),
        "siglip": lambda t: t.SiglipModel(t.SiglipConfig(**both)),
        "siglip_vision": lambda t: t.SiglipVisionModel(t.SiglipVisionConfig(**VISION)),
        "siglip2": lambda t: t.Siglip2Model(
            t.Siglip2Config(vision_config=VISION | {"num_patches": 9}, text_config=TEXT)
        ),
        "registers": lambda t: t.Dinov2WithRegistersModel(
            t.Dinov2WithRegistersConfig(num_register_tokens=3, use_swiglu_ffn=True, **VISION)
        ),
    }
    return shaken(make[kind](transformers))


def save_transformers(folder, model, **options):
    model.save_pretrained(folder, **options)
    pixels = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
    (folder / "preprocessor_config.json").write_text(json.dumps(pixels))
    return folder


def tokenizer():
    words = ["<unk>", "<pad>", ".", "<start>", "<end>", "an", "a", "image", "of"]
    words += ["across", "down", "plain", "stripes", "flat"]
    made = Tokenizer(models.WordLevel({word: n for n, word in enumerate(words)}, "<unk>"))
    made.pre_tokenizer = pre_tokenizers.Whitespace()
    ends = [("<start>", 3), ("<end>", 4)]
    made.post_processor = processors.TemplateProcessing("<start> $A <end>", special_tokens=ends)
    return made


def write_with_text(folder, kind):
    if not folder.exists():
        save_transformers(folder, transformers_model(kind))
        tokenizer().save(str(folder / "tokenizer.json"))
        (folder / "tokenizer_config.json").write_text(json.dumps({"pad_token": "<pad>"}))
    return folder


def timm_model(name, size=16, **arguments):
    torch.manual_seed(0)
    return shaken(timm.create_model(name, img_size=size, **{"num_classes": 0} | TIMM | arguments))


def save_timm(folder, model, name, arguments=None, **config):
    folder.mkdir(exist_ok=True)
    save_file(model.state_dict(), folder / "model.safetensors")
    architecture, _, tag = name.partition(".")
    stated = {"mean": [0.4] * 3, "std": [0.3] * 3, "tag": tag}
    config |= {"architecture": architecture, "model_args": TIMM | (arguments or {})}
    (folder / "config.json").write_text(json.dumps(config | {"pretrained_cfg": stated}))
    return folder


def pixels(size=16):
    return torch.randn(2, 3, size, size, generator=torch.Generator().manual_seed(1))


@torch.no_grad()
def features(model, size=16, **facts):
    """By the steps that training takes, the last block's shortcut included."""
    backbone = load_backbone(str(model), size, StatedFacts(**facts))
    vit, family = backbone.vit, backbone.family
    tokens = family.embed(vit, pixels(size))
    for block in vit.blocks[:-1]:
        tokens = family.run_block(block, tokens)
    found = family.pool(vit, family.run_last_block(vit.blocks[-1], tokens))
    assert found.shape[1] == backbone.feature_width
    return found


def likely_facts(model, size=16):
    """Those that the refusal of `model` offers, read as the settings would read them."""
    with pytest.raises(ScopeError, match="do not state every fact") as refusal:
        load_backbone(str(model), size)
    pairs = (word.split("=") for word in str(refusal.value).splitlines()[-1].split())
    return {key.removeprefix("backbone_"): SHARED[key].convert(value) for key, value in pairs}


def assert_close(found, expected):
    torch.testing.assert_close(found, expected.detach(), atol=2e-5, rtol=1e-4)
