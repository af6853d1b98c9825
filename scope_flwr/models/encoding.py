"""What every encoder gives, and the compiler that any of them can use."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Encoding(NamedTuple):
    features: (
        Tensor  # batch × width: what the head reads. To segment, batch × rows × columns × width
    )
    blocks: Tensor | None = None  # of a ViT. Shared blocks × batch × width
    loads: Tensor | None = None  # of adapters. Adapters × 2 × experts, as `route` gives them
    pixels: Tensor | None = None  # what was encoded, for a decoder


@functools.cache
def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """It draws torch's own random numbers, so that compiling changes only the rounding."""
    return torch.compile(function, dynamic=False, options={"fallback_random": True})
