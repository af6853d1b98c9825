"""SCOPE's mixtures of experts. Their routers and products need torch: see `models.adapter`."""

import math
from dataclasses import dataclass
from types import MappingProxyType
from typing import ClassVar

import numpy as np

from scope_flwr.errors import ScopeError
from scope_flwr.parts.base import TrainablePart

SLICES = 64  # p, the number of Kronecker terms


@dataclass(frozen=True)
class ExpertMixture(TrainablePart):
    """Several experts (a, b), a cosine router that weighs them for each token, and a bias.

    Attributes:
        width: The width of the ViT's blocks.
        count: The number of experts in each layer.
        rank: The rank of each expert's matrices.
        router_width: The size of the space in which tokens meet the experts' signatures.
        signature_spread: The standard deviation of the signatures' starting values.
    """

    layers: tuple[str, ...]
    width: int
    count: int
    rank: int

    router_width: ClassVar[int]
    signature_spread: ClassVar[float]
    expert_axes = MappingProxyType({"signatures": 1, "a": 0, "b": 0})
    relative_arrays = ("a", "b")
    output_arrays = ("b", "bias")

    def shapes(self, inputs: int, outputs: int) -> dict[str, tuple[int, ...]]:
        return {
            "router_weight": (inputs, self.router_width),
            "router_bias": (self.router_width,),
            "signatures": (self.router_width, self.count),
            "temperature": (1,),
            "bias": (outputs,),
        }

    def start(self, name: str, shape: tuple[int, ...], rng: np.random.Generator) -> np.ndarray:
        if name in ("router_weight", "router_bias"):
            return rng.uniform(-1 / math.sqrt(self.width), 1 / math.sqrt(self.width), shape)
        if name == "signatures":
            return rng.normal(0, self.signature_spread, shape)
        return np.full(shape, math.log(2) if name == "temperature" else 0.0)


@dataclass(frozen=True)
class LowRankExperts(ExpertMixture):
    """Plain low-rank experts, all of which serve every token in the router's proportions."""

    router_width = 16  # The published width would cost more than these experts do.
    signature_spread = 1  # Ones as small as the published would be turned round by every step.
    needs_all_tokens = False

    def shapes(self, inputs: int, outputs: int) -> dict[str, tuple[int, ...]]:
        experts = {"a": (self.count, self.rank, inputs), "b": (self.count, self.rank, outputs)}
        return {**experts, **super().shapes(inputs, outputs)}

    def start(self, name: str, shape: tuple[int, ...], rng: np.random.Generator) -> np.ndarray:
        bound = math.sqrt(3) * (1 / math.sqrt(self.width))  # A then keeps a token's size.
        return rng.uniform(-bound, bound, shape) if name == "a" else super().start(name, shape, rng)


@dataclass(frozen=True)
class KroneckerExperts(ExpertMixture):
    """The published experts: sums of Kronecker products, of which each token gets the best.

    Attributes:
        train_rule: Whether the rule (u, v) is trained. It then starts near zero and mutes the
            experts, as published. A fixed rule is orthogonal, so there B starts at zero instead.
    """

    train_rule: bool = False

    router_width = 256
    signature_spread = 0.01

    def shapes(self, inputs: int, outputs: int) -> dict[str, tuple[int, ...]]:
        if inputs % SLICES:
            raise ScopeError(
                f"With expert_form=kronecker, the backbone's width must be a multiple of {SLICES}, "
                f"and it is {inputs}."
            )
        a = (self.count, SLICES, inputs // SLICES, self.rank)
        b = (self.count, SLICES, self.rank, outputs // SLICES)
        return {"a": a, "b": b, **super().shapes(inputs, outputs)}

    def start(self, name: str, shape: tuple[int, ...], rng: np.random.Generator) -> np.ndarray:
        if name not in ("a", "b"):
            return super().start(name, shape, rng)
        scale = 1.0 if self.train_rule else 0.5 * (name == "a")
        bound = scale * math.sqrt(12 / sum(shape[2:]))  # Glorot with gain √2, slice by slice
        return rng.uniform(-bound, bound, shape)
