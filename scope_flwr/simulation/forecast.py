"""Say how long a simulated run will take, before its first round."""

import time
from typing import Any

import torch

from scope_flwr.config import Settings
from scope_flwr.models.adapted_vit import FEWEST_THINNED
from scope_flwr.store.metrics import duration
from scope_flwr.training.course import EARLY_ROUNDS
from scope_flwr.training.runtime import choose_runtime

# A run's whole time, over that of its training's matrix products at the speed of one large one.
_OVERHEAD = 2
_SIDE = 768  # of that large matrix


def forecast(settings: Settings, images: list[int], classes: int, backbone: Any) -> str:
    """Return a line with a round's steps and, for a ViT on this machine's CPU, the run's time.

    `images` holds the number of training images at each site.
    """
    steps = [settings.round_steps(count, classes) for count in images]
    fewest, most = min(steps), max(steps)
    each = f"{fewest:,}" if fewest == most else f"{fewest:,} to {most:,}"
    views = min(settings.views or 1, settings.train_views)
    samples = "scans" if settings.views else "images"
    plan = f"plan: a site takes {each} steps of {settings.batch_size} {samples} in a round"
    if (
        choose_runtime(settings.on_server().device).device.type != "cpu"
        or settings.device == "cuda"
        or not backbone.depth
        or (settings.has_attention and settings.adapter_blocks == "none")
    ):
        return plan
    kept = 1 if settings.is_dense or backbone.tokens < FEWEST_THINNED else settings.token_keep
    share = settings.client_fraction * (EARLY_ROUNDS * kept + 1 - EARLY_ROUNDS)
    tokens = share * settings.comm * sum(steps) * settings.batch_size * views * backbone.tokens
    # A block has 12 width² weights, and each is multiplied forwards and backwards.
    products = tokens * backbone.depth * 24 * backbone.width**2
    return f"{plan}. On this CPU, expect {duration(_OVERHEAD * products / _products_a_second())}"


def _products_a_second() -> float:
    matrix, seconds = torch.ones(_SIDE, _SIDE), []
    for _ in range(3):
        started = time.perf_counter()
        matrix @ matrix
        seconds.append(time.perf_counter() - started)
    return _SIDE**3 / min(seconds)
