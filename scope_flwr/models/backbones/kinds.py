"""The two kinds of frozen backbone: any network with pooled features, and a plain ViT."""

import itertools
from dataclasses import dataclass
from typing import Any

import torch

from scope_flwr.models.backbones.families import PooledViT, family_of
from scope_flwr.models.backbones.text_tower import TextTower


@dataclass(frozen=True, eq=False)
class Backbone:
    """A pretrained network whose weights never change.

    Attributes:
        module: Turns normalised pixels, batch × 3 × size × size, into batch × `feature_width`.
        mean: What is taken from each channel of pixels in [0, 1] to normalise them.
        std: What each channel is then divided by.
        fingerprint: A hash of the stored weights and of how they are read. It is the same at
            every image size.
        feature_width: The width of the features that the head reads.
        text: The text tower, if there is one whose output can be compared with the features.
        code: What identifies its computation besides the weights, for the cache of features.
    """

    module: Any  # timm's attributes are untyped.
    mean: tuple[float, ...]
    std: tuple[float, ...]
    fingerprint: str
    feature_width: int
    text: TextTower | None = None
    code: str = ""

    @property
    def width(self) -> int:
        """The width of its blocks, or without blocks that of its features."""
        return self.feature_width

    @property
    def depth(self) -> int:
        """The number of blocks that can take adapters."""
        return 0

    @property
    def device(self) -> torch.device | None:
        """Where its weights lie, if it has any."""
        tensors = itertools.chain(self.module.parameters(), self.module.buffers())
        return next((tensor.device for tensor in tensors), None)


@dataclass(frozen=True, eq=False)
class ViTBackbone(Backbone):
    """One of timm's VisionTransformers or Evas, whose blocks can take adapters."""

    @classmethod
    def of(
        cls,
        vit: Any,
        normalisation: tuple[tuple[float, ...], tuple[float, ...]],
        fingerprint: str,
        text: TextTower | None = None,
    ) -> "ViTBackbone":
        """Describe `vit`, whose `head` is its projection if it has one."""
        width = int(getattr(vit.head, "out_features", vit.embed_dim))
        return cls(vit, *normalisation, fingerprint, width, text)

    @property
    def vit(self) -> Any:
        """The timm model."""
        return self.module

    @property
    def family(self) -> PooledViT:
        """How it embeds an image, runs a block and pools its tokens."""
        return family_of(self.vit)

    @property
    def width(self) -> int:
        return int(self.vit.embed_dim)

    @property
    def depth(self) -> int:
        return len(self.vit.blocks)

    @property
    def tokens(self) -> int:
        """The number of tokens that one image becomes."""
        return int(self.vit.patch_embed.num_patches + self.vit.num_prefix_tokens)
