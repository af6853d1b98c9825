"""Read open_clip_config.json, whose image tower is OpenCLIP's own ViT or one of timm's."""

import dataclasses
from typing import Any

import torch

from scope_flwr.errors import ScopeError
from scope_flwr.models.backbones import State
from scope_flwr.models.backbones.facts import StatedFacts
from scope_flwr.models.weight_files import OPEN_CLIP, WeightFiles

_POOLINGS = {"tok": "class_token", "token": "class_token", "avg": "mean", "map": "attention"}


def applied(files: WeightFiles, facts: StatedFacts) -> tuple[WeightFiles, StatedFacts]:
    """Restate OpenCLIP's config as timm's config and as facts. A fact that is given wins.

    A key that the tower's config leaves out has the default of OpenCLIP's `CLIPVisionCfg`.
    """
    described = files.config[OPEN_CLIP]
    model = described.get(
        "model_cfg", described
    )  # the configs that OpenCLIP ships have no outer level
    if not isinstance(tower := model.get("vision_cfg"), dict):
        raise ScopeError("Its open_clip_config.json has no vision_cfg.")
    if tower.get("attentional_pool") or tower.get("timm_pool") in ("abs_attn", "rot_attn"):
        raise ScopeError("Its image tower ends in a kind of attention pooling that is not read.")
    pixels = described.get("preprocess_cfg") or {}
    config: dict[str, Any] = {
        OPEN_CLIP: described,
        "pretrained_cfg": {key: pixels[key] for key in ("mean", "std") if pixels.get(key)},
    }
    if name := tower.get("timm_model_name"):
        config |= {"architecture": name.partition(".")[0], "model_args": _timm_arguments(tower)}
        stated = _timm_facts(tower, facts)
    else:
        stated = _native_facts(tower, bool(model.get("quick_gelu")))
    unstated = {fact: value for fact, value in stated.items() if getattr(facts, fact) is None}
    files = dataclasses.replace(files, config=config, preprocessor={})
    return files, dataclasses.replace(facts, **unstated)


def finished(state: State, config: dict[str, Any]) -> State:
    """Finish what timm's renaming of OpenCLIP's own ViT leaves undone."""
    described = config[OPEN_CLIP]
    tower = described.get("model_cfg", described)["vision_cfg"]
    if tower.get("timm_model_name"):
        return state
    state = dict(state)
    if tower.get("no_ln_pre"):  # timm then expects a bias on the patches
        state["patch_embed.proj.bias"] = torch.zeros(len(state["patch_embed.proj.weight"]))
    if tower.get("final_ln_after_pool"):
        state |= {f"fc_norm.{part}": state.pop(f"norm.{part}") for part in ("weight", "bias")}
    return state


def _timm_arguments(tower: dict[str, Any]) -> dict[str, Any]:
    arguments = dict(tower.get("timm_model_kwargs") or {})
    pooling = tower.get("timm_pool", "avg")
    # Only a tower without a projection of OpenCLIP's is built for its pooling, norms included.
    if pooling and tower.get("timm_proj", "linear") not in ("linear", "mlp"):
        arguments["global_pool"] = pooling
    return arguments


def _timm_facts(tower: dict[str, Any], facts: StatedFacts) -> dict[str, Any]:
    projection, pooling = tower.get("timm_proj", "linear"), tower.get("timm_pool", "avg")
    if projection == "mlp" and facts.projection is not False:
        raise ScopeError(
            "Its projection is an MLP, which is not read. Give backbone_projection=false to take "
            "the feature before it."
        )
    return {
        "architecture": tower["timm_model_name"].partition(".")[0],
        "pooling": _pooling(pooling) if pooling else None,
        "projection": projection != "none",
    }


def _native_facts(tower: dict[str, Any], quick_gelu: bool) -> dict[str, Any]:
    is_tanh = (tower.get("act_kwargs") or {}).get("approximate") == "tanh"
    return {
        "heads": tower.get("width", 768) // tower.get("head_width", 64),
        "activation": "quick_gelu" if quick_gelu else "gelu_tanh" if is_tanh else "gelu",
        "norm_eps": (tower.get("norm_kwargs") or {}).get("eps", 1e-5),
        "pooling": _pooling(tower.get("pool_type", "tok")),
        "projection": True,
    }


def _pooling(name: str) -> str:
    if name not in _POOLINGS:
        raise ScopeError(f"Its pooling, {name}, is not supported.")
    return _POOLINGS[name]
