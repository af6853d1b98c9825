"""Measure how large a frozen backbone's numbers usually are, on images that are nobody's."""

import dataclasses
import functools
from typing import Any

import torch

from scope_flwr.algorithms.layout import Layout
from scope_flwr.algorithms.start import fixed_rule
from scope_flwr.config import VIT, Settings
from scope_flwr.models.adapted_vit import AdaptedViT
from scope_flwr.protocol.sizes import Scale
from scope_flwr.training.optimizer import USUAL_WEIGHT_SIZE
from scope_flwr.training.runtime import Runtime, choose_runtime


def scale_of(settings: Settings, backbone: Any) -> Scale | None:
    """None for a network that is trained whole. It is measured once in each process."""
    if settings.network != VIT:
        return None
    layout = Layout.of(settings, backbone.width, backbone.depth, 2, backbone.feature_width)
    bare = dataclasses.replace(layout, blocks=(), private_blocks=0, train_rule=False)
    runtime = choose_runtime(settings.device, settings.precision)
    return _measured(backbone, bare, settings.image_size, runtime)


@functools.lru_cache(maxsize=1)
@torch.no_grad()
def _measured(backbone: Any, layout: Layout, size: int, runtime: Runtime) -> Scale:
    noise = torch.rand(3, size, size, generator=torch.Generator().manual_seed(0))
    ramp = torch.linspace(0, 1, size).expand(3, size, size)
    with runtime.autocast():
        vit = AdaptedViT.beside(backbone, layout, fixed_rule(0)).to(runtime.device)
        encoding = vit(torch.stack([noise, ramp]).to(runtime.device))
    weights = [own for block in backbone.vit.blocks for own in block.attn.parameters()]
    largest = max(own.float().square().mean().sqrt().item() for own in weights if own.ndim == 2)
    return Scale(
        feature_length=encoding.features.norm(dim=-1).max().item(),
        token_size=encoding.blocks.square().mean(dim=-1).sqrt().max().item(),
        rate=largest / USUAL_WEIGHT_SIZE,
    )
