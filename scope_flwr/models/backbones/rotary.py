"""Make timm's Eva, the class of its ViTs with rotary positions, ready for adapters."""

from typing import Any

import torch
from torch import nn

from scope_flwr.errors import ScopeError


@torch.no_grad()
def prepare(vit: Any) -> None:
    """Give each block one `qkv` layer that it really calls, and its table of rotations."""
    side = vit.patch_embed.img_size[0]
    _, table = vit._pos_embed(vit.patch_embed(torch.zeros(1, 3, side, side)))
    for number, block in enumerate(vit.blocks):
        rotations = table[number] if getattr(vit, "rope_mixed", False) else table
        block.register_buffer("rotations", rotations, persistent=False)
        _join_qkv(block.attn)


def _join_qkv(attention: Any) -> None:
    if attention.qkv is None:
        parts = [attention.q_proj, attention.k_proj, attention.v_proj]
        if len({part.out_features for part in parts}) > 1:
            raise ScopeError("Its attention has grouped queries, which the adapters do not fit.")
        attention.qkv = nn.Linear(parts[0].in_features, 3 * parts[0].out_features, device="meta")
        weight = torch.cat([part.weight for part in parts])
        attention.qkv.weight = nn.Parameter(weight)
        biases = [torch.zeros(p.out_features) if p.bias is None else p.bias for p in parts]
        attention.q_proj = attention.k_proj = attention.v_proj = None
    elif getattr(attention, "q_bias", None) is not None:
        # With these apart, timm reads the layer's weight and would pass an adapter by.
        biases = [attention.q_bias, attention.k_bias, attention.v_bias]
        attention.q_bias = attention.k_bias = attention.v_bias = None
    else:
        return
    attention.qkv.bias = nn.Parameter(torch.cat(biases))
