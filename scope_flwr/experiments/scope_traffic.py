"""What SCOPE's client uploads and computes on a well-known backbone, worked out without torch.

A test holds these figures to those that `traffic` counts on a real client.
"""

import math
from dataclasses import dataclass

from scope_flwr.algorithms.layout import Layout, Slot
from scope_flwr.config import VIT, Settings, method_of
from scope_flwr.config.registry import is_ours
from scope_flwr.experiments.uploads import Uploads
from scope_flwr.parts.experts import SLICES
from scope_flwr.strategies.context import RunContext
from scope_flwr.strategies.scope import ScopeStrategy


@dataclass(frozen=True)
class BackboneSizes:
    """Stands in for a ViT of which only the sizes are needed."""

    width: int
    patch: int
    depth: int = 12
    fingerprint: str = ""

    @property
    def feature_width(self) -> int:
        """The length of what the head reads, which is a token's."""
        return self.width


KNOWN = {
    "facebook/dinov2-small": BackboneSizes(384, 14),
    "facebook/dinov2-base": BackboneSizes(768, 14),
    "google/vit-base-patch16-224": BackboneSizes(768, 16),
    "clip_moe_style": BackboneSizes(768, 16),
}


def worked_out(settings: Settings, classes: int) -> Uploads | None:
    """Return SCOPE's uploads on a well-known backbone, or None if they must be counted."""
    sizes, method = KNOWN.get(settings.model), method_of(settings)
    is_scope = is_ours(method.files[0]) and settings.traits.name == "scope"
    is_plain = settings.network == VIT and settings.adapter == "experts" and not settings.is_dense
    is_projected = settings.model == "clip_moe_style" and settings.backbone_projection is not False
    if not (sizes and is_scope and is_plain) or is_projected or settings.dp_epsilon:
        return None
    if settings.ttablend_target == "both" or settings.backbone_architecture or settings.backbone:
        return None
    task = RunContext(
        settings.replace(comm=min(settings.comm, 1)), {"site": 1}, [""] * classes, sizes
    )
    strategy, uploads = ScopeStrategy(task, lambda event: None), Uploads()
    for step in strategy.steps:
        stage = strategy.stage(step)
        uploads.add(stage.exchange, stage.uploads(step, "site"), 1, settings)
    if settings.comm:
        forward, backward = _products(strategy.layout, sizes, settings)
        passes = 2 if settings.shares_moments and settings.moments == "exact" else 1
        uploads.flops = 2.0 * (passes * forward + backward)
    return uploads


def _products(layout: Layout, sizes: BackboneSizes, settings: Settings) -> tuple[int, int]:
    """One image's multiplications: forward through all blocks, and back to the first adapter."""
    is_low_rank = settings.expert_form == "low_rank"
    patches, d = (settings.image_size // sizes.patch) ** 2, sizes.width
    tokens, first = patches + 1, min(layout.blocks, default=sizes.depth + 1)
    forward, backward = patches * 3 * sizes.patch**2 * d, 0
    last_proj = Slot(sizes.depth, "proj")
    needs_all_tokens = layout.needs_all_tokens
    for block in range(1, sizes.depth + 1):
        queries = tokens if block < sizes.depth or needs_all_tokens else 1
        qkv, attention, rest = tokens * 3 * d * d, queries * 2 * tokens * d, queries * 9 * d * d
        forward += qkv + attention + rest
        backward += qkv * (block > first) + (2 * attention + rest) * (block >= first)
    for slot in layout.slots:
        shapes = layout.fields(slot)
        if is_low_rank:
            rows = 1 if slot == last_proj and not needs_all_tokens else tokens
            trained = rows * sum(math.prod(shapes[name]) for name in ("a", "b", "router_weight"))
            forward, backward = forward + trained, backward + 2 * trained
            continue
        m, n = shapes["a"][2], shapes["b"][3]
        trained = tokens * (math.prod(shapes["router_weight"]) + SLICES * m * n)
        rule = tokens * SLICES**2 * (m + n)
        forward += trained + rule
        backward += 2 * trained + (1 + layout.train_rule) * rule
    return forward, backward
