"""The architecture of a plain ViT, as far as its tensors' names and shapes give it."""

import math
from typing import Any

from timm.layers import Mlp, SwiGLU, SwiGLUPacked

from scope_flwr.models.backbones import State

# The usual ViTs of these widths have heads that are wider than 64.
_HEADS_BY_WIDTH = {1152: 16, 1280: 16, 1408: 16, 1664: 16}


def arguments(state: State) -> dict[str, Any]:
    """Return VisionTransformer's arguments. A KeyError names a tensor that every plain ViT has."""
    width, _, patch, _ = state["patch_embed.proj.weight"].shape
    has_class_token = "cls_token" in state
    registers = state["reg_token"].shape[1] if "reg_token" in state else 0
    positions = state["pos_embed"].shape[1]
    hidden = state["blocks.0.mlp.fc2.weight"].shape[1]
    mlp: Any = Mlp
    if "blocks.0.mlp.fc1_g.weight" in state:
        mlp = SwiGLU
    elif len(state["blocks.0.mlp.fc1.weight"]) == 2 * hidden:
        mlp, hidden = SwiGLUPacked, 2 * hidden
    # Training gives a ViT the norm `fc_norm` when it pools by the mean.
    by_mean = "fc_norm.weight" in state or not has_class_token
    return {
        "patch_size": patch,
        "embed_dim": width,
        "depth": sum(name.endswith("attn.qkv.weight") for name in state),
        "mlp_layer": mlp,
        "mlp_ratio": ratio(hidden, width),
        "qkv_bias": "blocks.0.attn.qkv.bias" in state,
        "qk_norm": "blocks.0.attn.q_norm.weight" in state,
        "init_values": 1.0 if "blocks.0.ls1.gamma" in state else None,
        "class_token": has_class_token,
        "reg_tokens": registers,
        "no_embed_class": math.isqrt(positions) ** 2 == positions,
        "pre_norm": "norm_pre.weight" in state,
        "fc_norm": "fc_norm.weight" in state,
        "global_pool": "map" if "attn_pool.latent" in state else "avg" if by_mean else "token",
    }


def ratio(hidden: int, width: int) -> float:
    """Return the MLP's ratio. timm rounds width × ratio down, so this aims half a unit high."""
    return (hidden + 0.5) / width


def usual_heads(width: int) -> int:
    """Return the number of attention heads that ViTs of this width usually have."""
    return _HEADS_BY_WIDTH.get(width, max(width // 64, 1))
