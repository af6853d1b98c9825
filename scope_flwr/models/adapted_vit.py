"""A frozen ViT with adapters and a linear head."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from scope_flwr.algorithms import Arrays
from scope_flwr.algorithms.layout import (
    HEAD_BIAS,
    HEAD_WEIGHT,
    RULE_U,
    RULE_V,
    SLICES,
    Layout,
    Slot,
)
from scope_flwr.models.adapter import AdapterWeights, Rule
from scope_flwr.models.backbone import Backbone
from scope_flwr.models.block import BlockAdapters, run_block

Adapters = Mapping[Slot, AdapterWeights]


class Pass(NamedTuple):
    """What a run through some blocks gives."""

    tokens: Tensor
    features: list[Tensor]  # batch × width, for each shared block that ran
    loads: list[Tensor]  # 2 × experts, for each adapter that ran


class AdaptedViT:
    """Holds the trainable tensors by their `Layout` names, beside a backbone it never changes.

    Each pass is told which adapters to use, so the same model runs with the private trunk,
    without it, or with blended adapters.
    """

    def __init__(self, backbone: Backbone, layout: Layout) -> None:
        self.backbone, self.layout = backbone, layout
        self.device = backbone.vit.cls_token.device
        shapes = layout.shared_shapes() | layout.adapter_shapes(layout.private_slots)
        self.trainable = {
            name: nn.Parameter(torch.zeros(shape, device=self.device))
            for name, shape in shapes.items()
        }
        rule = {name: torch.eye(SLICES, device=self.device) for name in (RULE_U, RULE_V)}
        self.tensors: dict[str, Tensor] = rule | self.trainable
        self.rule = Rule(self.tensors[RULE_U], self.tensors[RULE_V])
        self._mean = torch.tensor(backbone.mean, device=self.device).view(3, 1, 1)
        self._std = torch.tensor(backbone.std, device=self.device).view(3, 1, 1)

    @torch.no_grad()
    def load(self, arrays: Arrays) -> None:
        """Copy in place: a captured CUDA graph reads these very tensors."""
        for name, array in arrays.items():
            self.tensors[name].copy_(torch.tensor(array))

    def arrays(self, names: Iterable[str]) -> Arrays:
        return {name: self.tensors[name].detach().cpu().numpy().copy() for name in names}

    def adapters(self, slots: Iterable[Slot]) -> dict[Slot, AdapterWeights]:
        return {
            slot: AdapterWeights(*(self.tensors[slot.array(f)] for f in AdapterWeights._fields))
            for slot in slots
        }

    def embed(self, pixels: Tensor) -> Tensor:
        """Turn batch × 3 × size × size pixels in [0, 1] into tokens."""
        vit = self.backbone.vit
        return vit.norm_pre(vit._pos_embed(vit.patch_embed((pixels - self._mean) / self._std)))

    def run(
        self,
        x: Tensor,
        adapters: Adapters,
        *,
        first: int = 1,
        last: int | None = None,
        noisy: bool = False,
        block_fn: Callable[..., Any] = run_block,
    ) -> Pass:
        """Run the tokens through blocks `first` to `last`, counted from 1."""
        layout = self.layout
        features, loads = [], []
        for number in range(first, (layout.depth if last is None else last) + 1):
            here: BlockAdapters = {
                layer: (adapters[Slot(number, layer)], self._noise(x) if noisy else None)
                for layer in layout.layers
                if Slot(number, layer) in adapters
            }
            class_only = number == layout.depth and not layout.avg_tokens and "proj" not in here
            block = self.backbone.vit.blocks[number - 1]
            x, block_loads = block_fn(block, x, here, self.rule, class_only)
            loads += block_loads
            if number > layout.private_blocks:
                # A copy, since a view of the class token would keep all the tokens alive.
                features.append(x.mean(dim=1) if layout.avg_tokens else x[:, 0].clone())
        return Pass(x, features, loads)

    def pooled(self, tokens: Tensor) -> Tensor:
        """The final normalised class token."""
        vit = self.backbone.vit
        return vit.fc_norm(vit.norm(tokens[:, 0])).float()

    def logits(self, pooled: Tensor) -> Tensor:
        with torch.autocast("cuda" if pooled.is_cuda else "cpu", enabled=False):
            return F.linear(pooled, self.tensors[HEAD_WEIGHT], self.tensors[HEAD_BIAS])

    def _noise(self, x: Tensor) -> Tensor:
        experts = self.layout.experts
        return torch.randn(x.shape[0] * x.shape[1], experts, device=x.device) / experts
