"""Checkpoints as training leaves them, and the facts that they do not state."""

import argparse
import json
import pathlib

import numpy as np
import pytest
import timm
import torch
from safetensors.torch import save_file
from timm.layers import SwiGLU, SwiGLUPacked

import scope_flwr
from scope_flwr.config import resolve
from scope_flwr.errors import ScopeError
from scope_flwr.models.backbone import fingerprint_of, load_backbone
from scope_flwr.models.backbones.facts import StatedFacts
from scope_flwr.store import model_file
from tests.models.helpers import assert_close, features, likely_facts, pixels, save_timm, timm_model

PLAIN = "vit_tiny_patch16_224"
IMAGENET = timm.data.IMAGENET_DEFAULT_MEAN
USUAL = {"heads": 1, "activation": "gelu", "norm_eps": 1e-6, "normalisation": "half"}


def plain(**arguments):
    return timm_model(PLAIN, **{"num_heads": 1} | arguments)


def under(key, model, scale=1):
    return {key + name: scale * tensor for name, tensor in model.state_dict().items()}


def saved(tmp_path, content, **options):
    torch.save(content, tmp_path / "weights.pth", **options)
    return tmp_path / "weights.pth"


LAYOUTS = {
    "teacher": lambda m: {
        "student": under("module.backbone.", m, 2),
        "teacher": under("backbone.", m) | {"dino_head.last.weight": torch.ones(2, 2)},
    },
    "moco": lambda m: {
        "state_dict": under("module.momentum_encoder.", m, 2) | under("module.base_encoder.", m)
    },
    "mae": lambda m: {
        "model": under("", m)
        | dict.fromkeys(("mask_token", "decoder_embed.weight"), torch.ones(1)),
        "optimizer": {"state": {0: {"exp_avg": torch.ones(3)}}},
        "args": argparse.Namespace(out=pathlib.PurePosixPath("runs")),
    },
    "lightning": lambda m: {"state_dict": under("net._orig_mod.", m), "best": np.float64(0.5)},
    "ema": lambda m: {"model_ema": under("", m, 2), "model": under("", m)},
    "chunks": lambda m: {k.replace("blocks.", "blocks.0."): v for k, v in under("", m).items()},
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_vit_is_found_in_a_training_checkpoint(tmp_path, layout):
    model = plain()
    file = saved(tmp_path, LAYOUTS[layout](model))
    assert_close(features(file, **(facts := likely_facts(file))), model(pixels()))
    mean = IMAGENET if layout in ("teacher", "moco", "mae") else (0.5,) * 3
    assert load_backbone(str(file), 16, StatedFacts(**facts)).mean == mean


def test_one_of_several_is_named_or_asked_for(tmp_path):
    model = plain()
    file = saved(tmp_path, {"teacher": under("", model, 2), "student": under("vit.", model)})
    with pytest.raises(ScopeError, match=r"(?s)student\.vit.*backbone_key=teacher"):
        load_backbone(str(file), 16)
    assert_close(features(file, **USUAL, key="student"), model(pixels()))
    file = saved(tmp_path, {"left": under("", model), "right": under("", model)})
    for key in (None, "middle"):
        with pytest.raises(ScopeError, match=r"backbone_key.*left, right"):
            features(file, key=key)


def touch(name):
    pathlib.Path(name).touch()


class Touches:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return touch, (str(self.path),)


def test_nothing_that_a_pickle_names_is_run(tmp_path):
    model, trace = plain(), tmp_path / "trace"
    content = {"model": model.state_dict(), "hook": Touches(trace)}
    assert_close(features(saved(tmp_path, content), **USUAL), model(pixels()))
    with pytest.raises(ScopeError, match=r"GLOBAL.*Save its tensors alone"):
        features(saved(tmp_path, content, _use_new_zipfile_serialization=False))
    assert not trace.exists()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"net": {"layer1.conv.weight": torch.ones(1)}}, "names start with net.layer1.conv"),
        (torch.nn.Linear(2, 2), "state_dict"),
        ([1, 2], "holds no tensors"),
    ],
)
def test_a_refusal_shows_what_was_found(tmp_path, content, message):
    with pytest.raises(ScopeError, match=message):
        features(saved(tmp_path, content))


@pytest.mark.parametrize(
    "arguments",
    [
        {"init_values": 0.1},
        {"mlp_layer": SwiGLUPacked, "act_layer": "silu", "reg_tokens": 8, "no_embed_class": True},
        {"mlp_layer": SwiGLU, "act_layer": "silu", "reg_tokens": 2, "qk_norm": True},
        {"global_pool": "avg"},
        {"global_pool": "map", "class_token": False},
    ],
    ids=lambda arguments: "+".join(arguments),
)
def test_the_weights_give_the_layers_with_no_config_or_against_one(tmp_path, caplog, arguments):
    model = plain(**arguments)
    file = saved(tmp_path, model.state_dict())
    assert_close(features(file, **likely_facts(file)), model(pixels()))
    folder = save_timm(tmp_path / "named", model, PLAIN, {"num_heads": 1})
    facts = likely_facts(folder) if "mlp_layer" in arguments else {}
    assert_close(features(folder, **facts), model(pixels()))
    assert "taken from their shapes" in caplog.text


@pytest.mark.parametrize(
    ("arguments", "facts", "printed"),
    [
        ({"num_heads": 4}, {"heads": 4}, "backbone_heads=1"),
        ({"act_layer": "quick_gelu"}, {"activation": "quick_gelu"}, "backbone_activation=gelu"),
        (
            {"norm_layer": lambda width, **_: torch.nn.LayerNorm(width, eps=0.1)},
            {"norm_eps": 0.1},
            "backbone_norm_eps=1e-06",
        ),
        ({"fc_norm": True}, {"pooling": "class_token"}, "backbone_pooling=mean"),
        ({"pre_norm": True, "num_classes": 8}, {"projection": True}, "backbone_projection=false"),
    ],
)
def test_an_unstated_fact_is_refused_until_it_is_given(tmp_path, arguments, facts, printed):
    model = plain(**arguments)
    file = saved(tmp_path, model.state_dict())
    likely = likely_facts(file)
    with pytest.raises(ScopeError, match=printed):
        load_backbone(
            str(file), 16, StatedFacts(**{k: v for k, v in likely.items() if k not in facts})
        )
    eps = {"norm_eps": 1e-6} if "pre_norm" in arguments else {}
    assert_close(features(file, **likely | facts | eps), model(pixels()))
    wrong, right = (
        load_backbone(str(file), 16, StatedFacts(**likely | own)) for own in ({}, facts)
    )
    assert wrong.fingerprint != right.fingerprint


def test_a_files_name_or_a_config_without_it_does_not_give_the_normalisation(tmp_path):
    save_file(timm.create_model(PLAIN).state_dict(), file := tmp_path / f"{PLAIN}.safetensors")
    assert likely_facts(file).keys() == {"normalisation"}
    folder = save_timm(tmp_path / "named", plain(), PLAIN, {"num_heads": 1})
    config = json.loads((folder / "config.json").read_text()) | {"pretrained_cfg": {}}
    (folder / "config.json").write_text(json.dumps(config))
    assert likely_facts(folder).keys() == {"normalisation"}


def test_a_stored_model_that_was_trained_on_guesses_still_answers(tiny, run, tmp_path):
    file, images = saved(tmp_path, plain().state_dict()), f"{tiny['dataset']}/grey/plain"
    changes = {"method": "frozen", "adapter_blocks": "none", "comm": 0, "private_blocks_count": 0}
    done = run(model=str(file), backbone_guesses=True, **changes)
    expected = scope_flwr.load(done.path).predict(images)
    trained, description = model_file.load_model(done.model)
    assert description.backbone["fingerprint"] == fingerprint_of(plain().state_dict())
    del description.settings["backbone_guesses"]
    model_file.save_model(done.model, trained, description)
    assert scope_flwr.load(done.path).predict(images) == expected


def test_the_heads_are_taken_from_the_training_arguments(tmp_path):
    model = plain(num_heads=4)
    file = saved(tmp_path, {"model": model.state_dict(), "args": argparse.Namespace(num_heads=4)})
    assert_close(features(file, **(facts := likely_facts(file))), model(pixels()))
    assert "heads" not in facts


def test_bare_rotary_weights_need_their_architecture(tmp_path):
    name = "vit_tiny_patch16_dinov3_qkvb"
    model = timm.create_model(name, img_size=32).eval()
    save_file(model.state_dict(), tmp_path / "model.safetensors")
    with pytest.raises(ScopeError, match="backbone_architecture"):
        features(tmp_path, 32)
    assert_close(features(tmp_path, 32, architecture=name, normalisation="half"), model(pixels(32)))


def test_stated_facts_reach_a_run_and_its_export(tiny, run, tmp_path):
    file = saved(tmp_path, LAYOUTS["teacher"](plain(num_heads=4)))
    facts = {f"backbone_{fact}": value for fact, value in likely_facts(file).items()}
    assert facts["backbone_normalisation"] == "0.485+0.456+0.406/0.229+0.224+0.225"
    facts |= {"backbone_heads": 4, "backbone_normalisation": "0.1+0.2+0.3/1+1+2"}
    done = run(model=str(file), private_blocks_count=1, comm=1, **facts)
    model, images = scope_flwr.load(done.path), f"{tiny['dataset']}/grey/plain"
    scope_flwr.export(done.path, tmp_path / "export")
    file.unlink()
    exported = scope_flwr.load(tmp_path / "export")
    assert exported.predict(images) == model.predict(images)
    vit = exported.model.loaded().network.vit
    assert vit.vit.blocks[0].attn.num_heads == 4 and vit.std.flatten().tolist() == [1, 1, 2]


def test_facts_that_cannot_hold_are_refused(tmp_path):
    file = saved(tmp_path, plain().state_dict())
    for facts, message in [
        ({"heads": 5}, "divisible by num_heads"),
        ({"pooling": "attention"}, "no attention pooling"),
        ({"projection": True}, "hold no projection"),
        ({"normalisation": "0+0+0/1+0+1"}, "deviation of 0"),
        ({"architecture": "vit_smal_patch16_224"}, "Did you mean"),
    ]:
        with pytest.raises(ScopeError, match=message):
            features(file, **facts)
    with pytest.raises(ScopeError, match="imagenet"):
        resolve({"backbone_normalisation": "0.5"})
