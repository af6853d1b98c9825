"""How a family of ViTs embeds an image, runs a block and pools its tokens."""

from typing import Any

import torch
from timm.models.eva import Eva
from torch import Tensor
from torch.nn import functional as F


class PooledViT:
    """timm's VisionTransformer, whose feature is pooled from all its tokens, as in SigLIP."""

    can_drop_tokens = True

    def embed(self, vit: Any, pixels: Tensor) -> Tensor:
        """Turn normalised pixels into batch × tokens × width."""
        return vit.norm_pre(vit._pos_embed(vit.patch_embed(pixels)))

    def run_block(self, block: Any, tokens: Tensor) -> Tensor:
        """Run the tokens through one block."""
        return block(tokens)

    def run_last_block(self, block: Any, tokens: Tensor) -> Tensor:
        """Run the last block, and return at least the tokens that `summary` and `pool` read."""
        return self.run_block(block, tokens)

    def summary(self, tokens: Tensor) -> Tensor:
        """Reduce a block's output to one vector for each image, for DRIFT and L-TTA."""
        return tokens.mean(dim=1)

    def pool(self, vit: Any, tokens: Tensor) -> Tensor:
        """Return the features that the head reads, from the last block's output."""
        return vit.forward_head(vit.norm(tokens))


class ClassTokenViT(PooledViT):
    """A ViT whose feature is its class token. `vit.head` is its projection, if it has one."""

    def run_last_block(self, block: Any, tokens: Tensor) -> Tensor:
        """Compute only the class token, which saves three quarters of the block's work."""
        attention = block.attn
        qkv = attention.qkv(block.norm1(tokens)).unflatten(2, (3, attention.num_heads, -1))
        q, k, v = (part.transpose(1, 2) for part in qkv.unbind(2))
        q, k = attention.q_norm(q[:, :, :1]), attention.k_norm(k)
        # On a single query cuDNN's fused backward pass has failed, and a CPU's is slow in bfloat16.
        if tokens.device.type != "cpu" or q.dtype == torch.bfloat16:
            mixed = (q * q.shape[3] ** -0.5 @ k.mT).softmax(dim=3) @ v
        else:
            mixed = F.scaled_dot_product_attention(q, k, v)
        attended = attention.proj(attention.norm(mixed.transpose(1, 2).flatten(2)))
        tokens = tokens[:, :1] + block.ls1(attended)
        return tokens + block.ls2(block.mlp(block.norm2(tokens)))

    def summary(self, tokens: Tensor) -> Tensor:
        return tokens[:, 0].clone()  # a view would keep all the tokens alive

    def pool(self, vit: Any, tokens: Tensor) -> Tensor:
        return vit.head(vit.fc_norm(vit.norm(tokens[:, 0])))


class RotaryViT(PooledViT):
    """timm's Eva after `rotary.prepare`: EVA-02, DINOv3, RoPE-ViT and the Perception Encoder."""

    can_drop_tokens = False  # its rotations are of the whole grid

    def embed(self, vit: Any, pixels: Tensor) -> Tensor:
        return vit.norm_pre(vit._pos_embed(vit.patch_embed(pixels))[0])

    def run_block(self, block: Any, tokens: Tensor) -> Tensor:
        return block(tokens, rope=block.rotations)


def family_of(vit: Any) -> PooledViT:
    """Return the family that a timm model belongs to."""
    if isinstance(vit, Eva):
        return RotaryViT()
    return ClassTokenViT() if vit.global_pool == "token" else PooledViT()
