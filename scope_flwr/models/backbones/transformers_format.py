"""Read Transformers' ViT, DINOv2, CLIP and SigLIP checkpoints as timm's VisionTransformer."""

import functools
import math
from typing import Any

import torch
from timm.layers import GluMlp
from torch import nn
from torch.nn import functional as F

from scope_flwr.errors import ScopeError
from scope_flwr.models.backbones import State, shapes

WITH_TEXT = ("clip", "siglip", "siglip2")

_KINDS = ("vit", "dinov2", "dinov2_with_registers", *WITH_TEXT)
_ACTIVATIONS = {
    "gelu": "gelu",
    "gelu_pytorch_tanh": "gelu_tanh",
    "gelu_new": "gelu_tanh",
    "quick_gelu": "quick_gelu",
    "relu": "relu",
    "silu": "silu",
}
# config.json leaves out what equals these defaults of Transformers' configuration classes.
_BASE = {"hidden_size": 768, "intermediate_size": 3072, "num_hidden_layers": 12}
_BASE |= {"num_attention_heads": 12, "patch_size": 16}
_SIGLIP = _BASE | {"hidden_act": "gelu_pytorch_tanh", "layer_norm_eps": 1e-6}
_CLIP = _BASE | {"hidden_act": "quick_gelu", "layer_norm_eps": 1e-5, "patch_size": 32}
_CLIP_TEXT = {"hidden_size": 512, "intermediate_size": 2048, "num_attention_heads": 8}

_UNUSED = ("classifier.", "pooler.", "embeddings.mask_token", "embeddings.position_ids", "decoder.")
_OUTER_NAMES = {
    "embeddings.cls_token": "cls_token",
    "embeddings.class_embedding": "cls_token",
    "embeddings.register_tokens": "register_tokens",
    "embeddings.position_embeddings": "pos_embed",
    "embeddings.position_embedding.weight": "pos_embed",
    "embeddings.patch_embeddings.projection": "patch_embed.proj",
    "embeddings.patch_embedding": "patch_embed.proj",
    "pre_layrnorm": "norm_pre",  # so spelled in every CLIP checkpoint
    "post_layernorm": "norm",
    "layernorm": "norm",
    "encoder.layers": "blocks",
    "encoder.layer": "blocks",
    "head.probe": "attn_pool.latent",
    "head.attention.out_proj": "attn_pool.proj",
    "head.attention": "attn_pool",
    "head.layernorm": "attn_pool.norm",
    "head.mlp": "attn_pool.mlp",
}
_BLOCK_NAMES = {
    "layernorm_before": "norm1",
    "layernorm_after": "norm2",
    "layer_norm": "norm",
    "attention.attention": "attn",
    "attention.output.dense": "attn.proj",
    "self_attn.q_proj": "attn.query",
    "self_attn.k_proj": "attn.key",
    "self_attn.v_proj": "attn.value",
    "self_attn.out_proj": "attn.proj",
    "intermediate.dense": "mlp.fc1",
    "output.dense": "mlp.fc2",
    "mlp.weights_in": "mlp.fc1",
    "mlp.weights_out": "mlp.fc2",
    "layer_scale1.lambda1": "ls1.gamma",
    "layer_scale2.lambda1": "ls2.gamma",
}


def is_transformers_state(state: State) -> bool:
    """Whether the tensors have the names that Transformers gives them."""
    return any(name.startswith("embeddings.patch_embedding") for name in state)


def kind_of(config: dict[str, Any]) -> str:
    """Return the config's `model_type`, which is the same for a model and its image tower."""
    return str(config.get("model_type", "")).removesuffix("_vision_model")


def tower(config: dict[str, Any], which: str) -> dict[str, Any]:
    """Return the "vision" or "text" part of a config.json, with its defaults."""
    kind = kind_of(config)
    if kind not in _KINDS:
        raise ScopeError(
            f"It is a '{kind}' model; of Transformers' formats, {', '.join(_KINDS)} load."
        )
    usual: dict[str, Any] = {"hidden_act": "gelu", "layer_norm_eps": 1e-6}
    if kind == "vit":
        usual["layer_norm_eps"] = 1e-12
    elif kind == "clip":
        usual = _CLIP | (_CLIP_TEXT if which == "text" else {})
    elif kind.startswith("siglip"):
        usual = _SIGLIP
    # Early CLIP checkpoints have both keys, and Transformers lets the first win.
    part = config.get(f"{which}_config_dict") or config.get(f"{which}_config")
    return usual | (part or (config if which == "vision" else {}))


def block_arguments(spec: dict[str, Any]) -> dict[str, Any]:
    """Return what timm's Block and VisionTransformer both take, for one `tower`."""
    if spec["hidden_act"] not in _ACTIVATIONS:
        raise ScopeError(f"Its activation, {spec['hidden_act']}, is not supported.")
    width = spec["hidden_size"]
    hidden = int(width * spec["mlp_ratio"]) if "mlp_ratio" in spec else spec["intermediate_size"]
    options = {
        "num_heads": spec["num_attention_heads"],
        "qkv_bias": spec.get("qkv_bias", True),
        "norm_layer": functools.partial(nn.LayerNorm, eps=spec["layer_norm_eps"]),
        "act_layer": _ACTIVATIONS[spec["hidden_act"]],
    }
    if spec.get("use_swiglu_ffn"):
        hidden = 2 * ((int(hidden * 2 / 3) + 7) // 8 * 8)
        options |= {"mlp_layer": functools.partial(GluMlp, gate_last=False), "act_layer": "silu"}
    return options | {"mlp_ratio": shapes.ratio(hidden, width)}


def arguments(config: dict[str, Any]) -> dict[str, Any]:
    """Return VisionTransformer's arguments for a config.json."""
    kind, spec = kind_of(config), tower(config, "vision")
    if kind == "vit":
        spec.pop("mlp_ratio", None)  # some configs have the key, and Transformers ignores it
    options = block_arguments(spec) | {
        "patch_size": spec["patch_size"],
        "embed_dim": spec["hidden_size"],
        "depth": spec["num_hidden_layers"],
    }
    if kind.startswith("dinov2"):
        options["init_values"] = 1.0
    if kind == "dinov2_with_registers":
        options |= {"reg_tokens": spec.get("num_register_tokens", 4), "no_embed_class": True}
    if kind == "clip":
        options["pre_norm"] = True
    if kind.startswith("siglip"):
        pooling = "map" if spec.get("vision_use_head", True) else "avg"
        options |= {"class_token": False, "global_pool": pooling, "fc_norm": False}
    return options


def to_timm_names(state: State) -> State:
    """Rename the tensors, drop the classifiers, and join query, key and value."""
    renamed = {}
    for name, tensor in state.items():
        if name.startswith(_UNUSED):
            continue
        name = _replace_start(name, _OUTER_NAMES)
        if name.startswith("head."):  # a classifier of the user's own
            continue
        if name.startswith("blocks."):
            _, number, rest = name.split(".", 2)
            name = f"blocks.{number}.{_replace_start(rest, _BLOCK_NAMES)}"
        renamed[name] = tensor
    for name in [name for name in renamed if ".query." in name]:
        parts = [name.replace("query", part) for part in ("query", "key", "value")]
        if all(part in renamed for part in parts):
            renamed[name.replace("query", "qkv")] = torch.cat([renamed.pop(p) for p in parts])
    for field in ("weight", "bias"):
        if (joined := renamed.pop(f"attn_pool.in_proj_{field}", None)) is not None:
            third = len(joined) // 3
            renamed[f"attn_pool.q.{field}"] = joined[:third]
            renamed[f"attn_pool.kv.{field}"] = joined[third:]
    return renamed


def to_timm_shapes(state: State) -> State:
    """Give CLIP's and SigLIP's embeddings the leading axes that timm's have."""
    state = dict(state)
    for name in state.keys() & {"cls_token", "pos_embed"}:
        state[name] = state[name].reshape(1, -1, state[name].shape[-1])
    if (patches := state["patch_embed.proj.weight"]).ndim == 2:  # NaFlex: rows, columns, colours
        side = math.isqrt(patches.shape[1] // 3)
        unfolded = patches.unflatten(1, (side, side, 3)).permute(0, 3, 1, 2)
        state["patch_embed.proj.weight"] = unfolded.contiguous()
    return state


def resize_positions(positions: torch.Tensor, side: int, kind: str) -> torch.Tensor:
    """Interpolate as Transformers does for this kind. timm's own way gives other features."""
    old = math.isqrt(positions.shape[1])
    if old == side:
        return positions
    leading = positions.shape[1] - old**2
    grid = F.interpolate(
        positions[:, leading:].unflatten(1, (old, old)).permute(0, 3, 1, 2),
        size=(side, side),
        mode="bilinear" if kind == "siglip2" else "bicubic",
        align_corners=False,
        antialias=kind in ("siglip2", "dinov2_with_registers"),
    )
    return torch.cat([positions[:, :leading], grid.flatten(2).transpose(1, 2)], dim=1)


def _replace_start(name: str, replacements: dict[str, str]) -> str:
    for old, new in replacements.items():
        if name.startswith(old):
            return new + name.removeprefix(old)
    return name
