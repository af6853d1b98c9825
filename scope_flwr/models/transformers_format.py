"""Read Transformers' ViT and DINOv2 checkpoints as timm's VisionTransformer."""

import functools
from typing import Any

import torch
from timm.layers import GluMlp
from torch import Tensor, nn
from torch.nn import functional as F

from scope_flwr.errors import ScopeError

State = dict[str, Tensor]

_ACTIVATIONS = {"gelu": "gelu", "gelu_pytorch_tanh": "gelu_tanh", "gelu_new": "gelu_tanh"}
_UNUSED = ("classifier.", "pooler.", "embeddings.mask_token", "decoder.")
_OUTER_NAMES = {
    "embeddings.cls_token": "cls_token",
    "embeddings.position_embeddings": "pos_embed",
    "embeddings.patch_embeddings.projection": "patch_embed.proj",
    "layernorm": "norm",
    "encoder.layer": "blocks",
}
_BLOCK_NAMES = {
    "layernorm_before": "norm1",
    "layernorm_after": "norm2",
    "attention.attention": "attn",
    "attention.output.dense": "attn.proj",
    "intermediate.dense": "mlp.fc1",
    "output.dense": "mlp.fc2",
    "mlp.weights_in": "mlp.fc1",
    "mlp.weights_out": "mlp.fc2",
    "layer_scale1.lambda1": "ls1.gamma",
    "layer_scale2.lambda1": "ls2.gamma",
}


def is_transformers_state(state: State) -> bool:
    return any(name.endswith("embeddings.cls_token") for name in state)


def arguments(config: dict[str, Any]) -> dict[str, Any]:
    """VisionTransformer's arguments for a config.json."""
    kind = config["model_type"]
    if kind not in ("vit", "dinov2"):
        raise ScopeError(f"It is a '{kind}' model; of Transformers' formats, vit and dinov2 load.")
    activation = config.get("hidden_act", "gelu")
    if activation not in _ACTIVATIONS:
        raise ScopeError(f"Its activation, {activation}, is not supported.")
    width = config["hidden_size"]
    eps = config.get("layer_norm_eps", 1e-12 if kind == "vit" else 1e-6)
    found = {
        "patch_size": config["patch_size"],
        "embed_dim": width,
        "depth": config["num_hidden_layers"],
        "num_heads": config["num_attention_heads"],
        "qkv_bias": config.get("qkv_bias", True),
        "norm_layer": functools.partial(nn.LayerNorm, eps=eps),
        "act_layer": _ACTIVATIONS[activation],
    }
    hidden = config["intermediate_size"] if kind == "vit" else int(width * config["mlp_ratio"])
    if kind == "dinov2":
        found["init_values"] = 1.0
    if config.get("use_swiglu_ffn"):
        hidden = 2 * ((int(hidden * 2 / 3) + 7) // 8 * 8)
        found |= {"mlp_layer": functools.partial(GluMlp, gate_last=False), "act_layer": "silu"}
    # timm rounds width × ratio down, so aim half a unit high.
    return found | {"mlp_ratio": (hidden + 0.5) / width}


def to_timm_names(state: State) -> State:
    """Rename the tensors, drop the heads, and join query, key and value."""
    renamed = {}
    for name, tensor in state.items():
        name = name.removeprefix("vit.").removeprefix("dinov2.")
        if name.startswith(_UNUSED):
            continue
        name = _replace_start(name, _OUTER_NAMES)
        if name.startswith("blocks."):
            _, number, rest = name.split(".", 2)
            name = f"blocks.{number}.{_replace_start(rest, _BLOCK_NAMES)}"
        renamed[name] = tensor
    for name in [name for name in renamed if ".query." in name]:
        parts = [name.replace("query", part) for part in ("query", "key", "value")]
        if all(part in renamed for part in parts):
            renamed[name.replace("query", "qkv")] = torch.cat([renamed.pop(p) for p in parts])
    return renamed


def resize_positions(positions: Tensor, side: int) -> Tensor:
    """Interpolate as Transformers does. timm's own way antialiases, and gives other features."""
    old = round((positions.shape[1] - 1) ** 0.5)
    if old == side:
        return positions
    grid = positions[:, 1:].unflatten(1, (old, old)).permute(0, 3, 1, 2)
    grid = F.interpolate(grid, size=(side, side), mode="bicubic", align_corners=False)
    return torch.cat([positions[:, :1], grid.flatten(2).transpose(1, 2)], dim=1)


def _replace_start(name: str, replacements: dict[str, str]) -> str:
    for old, new in replacements.items():
        if name.startswith(old):
            return new + name.removeprefix(old)
    return name
