"""LoRA (Hu et al., 2021): one low-rank addition to each adapted layer."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from scope_flwr.parts.base import TrainablePart


@dataclass(frozen=True)
class Lora(TrainablePart):
    """layer(x) + (alpha / rank) · x A B, where B starts at zero."""

    layers: tuple[str, ...]
    rank: int
    alpha: float

    relative_arrays = ("a", "b")
    output_arrays = ("b",)
    needs_all_tokens = False

    def shapes(self, inputs: int, outputs: int) -> dict[str, tuple[int, ...]]:
        return {"a": (inputs, self.rank), "b": (self.rank, outputs)}

    def start(self, name: str, shape: tuple[int, ...], rng: np.random.Generator) -> np.ndarray:
        bound = 1 / math.sqrt(shape[0])
        return rng.uniform(-bound, bound, shape) if name == "a" else np.zeros(shape)

    def forward(self, layer: Any, x: Any, arrays: Mapping[str, Any]) -> Any:
        tokens = x.flatten(0, -2)
        out = layer(tokens).addmm(tokens @ arrays["a"], arrays["b"], alpha=self.alpha / self.rank)
        return out.unflatten(0, x.shape[:-1])
