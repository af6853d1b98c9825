"""Measure how large a frozen backbone's numbers usually are, on images that are nobody's."""

import functools
from typing import Any

import torch

from scope_flwr.algorithms.layout import Layout
from scope_flwr.config import VIT, Settings
from scope_flwr.models.adapted_vit import frozen_encoder
from scope_flwr.protocol.sizes import Scale
from scope_flwr.training.optimizer import USUAL_WEIGHT_SIZE
from scope_flwr.training.runtime import Runtime, choose_runtime


def scale_of(settings: Settings, backbone: Any) -> Scale | None:
    """Measure the backbone, once in each process. A network that is trained whole gives None."""
    if settings.network != VIT:
        return None
    layout = Layout.of(settings, backbone.width, backbone.depth, 2, backbone.feature_width)
    runtime = choose_runtime(settings.device, settings.precision)
    return _measured(backbone, layout.without_adapters(), settings.image_size, runtime)


@functools.lru_cache(maxsize=1)
@torch.no_grad()
def _measured(backbone: Any, layout: Layout, size: int, runtime: Runtime) -> Scale:
    if not layout.depth:  # Its features have one length, and it has no tokens and no adapters.
        return Scale(feature_length=layout.head_inputs**0.5, token_size=0, rate=1)
    noise = torch.rand(3, size, size, generator=torch.Generator().manual_seed(0))
    ramp = torch.linspace(0, 1, size).expand(3, size, size)
    with runtime.autocast():
        vit = frozen_encoder(backbone, layout, {}).to(runtime.device)
        encoding = vit(torch.stack([noise, ramp]).to(runtime.device))
    weights = [one for block in backbone.vit.blocks for one in block.attn.parameters()]
    largest = max(one.float().square().mean().sqrt().item() for one in weights if one.ndim == 2)
    return Scale(
        feature_length=encoding.features.norm(dim=-1).max().item(),
        token_size=encoding.blocks.square().mean(dim=-1).sqrt().max().item(),
        rate=largest / USUAL_WEIGHT_SIZE,
    )
