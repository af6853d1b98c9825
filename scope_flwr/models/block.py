"""One timm ViT block, run with adapters and without changing the block itself."""

from typing import Any

from torch import Tensor
from torch.nn import functional as F

from scope_flwr.models.adapter import AdapterWeights, Rule, adapted_linear

# Keyed by layer, "qkv" or "proj": the weights and the router's noise.
BlockAdapters = dict[str, tuple[AdapterWeights, Tensor | None]]


def run_block(
    block: Any, x: Tensor, adapters: BlockAdapters, rule: Rule, class_token_only: bool
) -> tuple[Tensor, list[Tensor]]:
    """Return the block's output and its adapters' loads.

    With `class_token_only` the other tokens give keys and values and are then dropped, which
    saves three quarters of a block whose other outputs nobody reads.
    """
    attention = block.attn
    loads = []

    def linear(layer: str, inputs: Tensor) -> Tensor:
        frozen = getattr(attention, layer)
        if layer not in adapters:
            return frozen(inputs)
        weights, noise = adapters[layer]
        out, load = adapted_linear(inputs, frozen, weights, rule, noise)
        loads.append(load)
        return out

    qkv = linear("qkv", block.norm1(x)).unflatten(2, (3, attention.num_heads, -1))
    q, k, v = (part.transpose(1, 2) for part in qkv.unbind(2))
    if class_token_only:
        x, q = x[:, :1], q[:, :, :1]
    mixed = F.scaled_dot_product_attention(attention.q_norm(q), attention.k_norm(k), v)
    x = x + block.ls1(linear("proj", attention.norm(mixed.transpose(1, 2).flatten(2))))
    return x + block.ls2(block.mlp(block.norm2(x))), loads
