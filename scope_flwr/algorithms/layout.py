"""The names and shapes of SCOPE's trainable arrays, known to clients and server alike."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from scope_flwr.algorithms.elma import ExpertLayer
from scope_flwr.config import Settings
from scope_flwr.errors import ScopeError

SLICES = 64  # p, the number of Kronecker terms
ROUTER_WIDTH = 256
LOW_RANK_ROUTER_WIDTH = 16  # The published width would cost more than these experts do.
DEEP_TAPS = 3  # The blocks that a deep decoder reads, and its head too.
SUBCELLS = 4  # a side: what the decoder unfolds each patch into
HEAD_WEIGHT, HEAD_BIAS, RULE_U, RULE_V = "head.weight", "head.bias", "rule.u", "rule.v"

Shapes = dict[str, tuple[int, ...]]


class Slot(NamedTuple):
    """The place of one adapter: a block, counted from 1, and its "qkv" or "proj" layer."""

    block: int
    layer: str

    @property
    def name(self) -> str:
        return f"block{self.block}_{self.layer}"

    def array(self, field: str) -> str:
        return f"{self.name}.{field}"


@dataclass(frozen=True)
class Layout:
    width: int
    depth: int
    classes: int
    blocks: tuple[int, ...]
    private_blocks: int
    layers: tuple[str, ...]
    experts: int
    rank: int
    train_rule: bool
    avg_tokens: bool
    feature_width: int | None = None  # if a projection makes it differ from the blocks' width
    fixed_length: bool = False  # of the features, for a head that compares directions
    lora_scale: float | None = None  # if the adapters are LoRA's, and not mixtures of experts
    dense: bool = False  # whether the head reads each patch
    decoder_width: int = 0
    low_rank: bool = False  # whether the experts are plain low-rank ones, and not Kronecker sums
    taps: int = 1  # the number of blocks whose tokens are the features, side by side

    @classmethod
    def of(
        cls,
        settings: Settings,
        width: int,
        depth: int,
        classes: int,
        feature_width: int | None = None,
    ) -> "Layout":
        """Fit the settings to a backbone, or raise a ScopeError saying why they do not fit."""
        if settings.adapter_blocks == "odd":
            blocks = list(range(1, depth + 1, 2))
        elif settings.adapter_blocks == "early":  # styles differ most in the first blocks
            blocks = sorted({1, min(2, depth), *range(1, 3 * depth // 4 + 1, 2)})
        elif settings.adapter_blocks == "all":
            blocks = list(range(1, depth + 1))
        elif settings.adapter_blocks == "none":
            blocks = []
        else:
            blocks = sorted({int(block) for block in settings.adapter_blocks.split("+")})
        if width % SLICES:
            raise ScopeError(f"The backbone's width, {width}, must be a multiple of {SLICES}.")
        if blocks and blocks[-1] > depth:
            raise ScopeError(
                f"adapter_blocks={settings.adapter_blocks}, but the backbone has {depth} blocks."
            )
        if settings.private_blocks_count >= depth:
            raise ScopeError(
                f"private_blocks_count must be from 0 to {depth - 1}: the backbone has "
                f"{depth} blocks, and at least one is shared."
            )
        is_lora = settings.adapter == "lora"
        low_rank = settings.expert_form == "low_rank" and not is_lora
        return cls(
            width=width,
            depth=depth,
            classes=classes,
            blocks=tuple(blocks),
            private_blocks=settings.private_blocks_count,
            layers=("qkv", "proj") if settings.where == "every" else ("qkv",),
            experts=settings.num_experts,
            rank=settings.expert_rank,
            train_rule=settings.train_rule and bool(blocks) and not (is_lora or low_rank),
            avg_tokens=settings.avg_tokens,
            feature_width=None if settings.is_dense else feature_width,
            fixed_length=settings.fixes_length,
            lora_scale=settings.lora_alpha / settings.expert_rank if is_lora else None,
            dense=settings.is_dense,
            decoder_width=settings.decoder_width * settings.is_dense,
            low_rank=low_rank,
            taps=taps_of(settings),
        )

    @property
    def head_inputs(self) -> int:
        return self.feature_width or self.taps * self.width

    @property
    def tapped_blocks(self) -> list[int]:
        """Evenly spaced, and ending with the last."""
        return [-(-self.depth * number // self.taps) for number in range(1, self.taps + 1)]

    @property
    def decoder_shapes(self) -> Shapes:
        return decoder_shapes(self.head_inputs, self.decoder_width, self.classes, self.taps > 1)

    @property
    def slots(self) -> list[Slot]:
        return [Slot(block, layer) for block in self.blocks for layer in self.layers]

    @property
    def private_slots(self) -> list[Slot]:
        return [slot for slot in self.slots if slot.block <= self.private_blocks]

    @property
    def shared_slots(self) -> list[Slot]:
        return [slot for slot in self.slots if slot.block > self.private_blocks]

    def fields(self, slot: Slot) -> Shapes:
        """One adapter's arrays."""
        m = self.width // SLICES
        n = 3 * m if slot.layer == "qkv" else m
        if self.lora_scale:
            return {"a": (self.width, self.rank), "b": (self.rank, SLICES * n)}
        experts, rank = self.experts, self.rank
        router = LOW_RANK_ROUTER_WIDTH if self.low_rank else ROUTER_WIDTH
        return {
            "a": (experts, rank, self.width) if self.low_rank else (experts, SLICES, m, rank),
            "b": (experts, rank, SLICES * n) if self.low_rank else (experts, SLICES, rank, n),
            "router_weight": (self.width, router),
            "router_bias": (router,),
            "signatures": (router, experts),
            "temperature": (1,),
            "bias": (SLICES * n,),
        }

    def adapter_shapes(self, slots: Iterable[Slot]) -> Shapes:
        return {
            slot.array(field): shape for slot in slots for field, shape in self.fields(slot).items()
        }

    def shared_shapes(self) -> Shapes:
        """The parameters that a client uploads."""
        shapes = self.adapter_shapes(self.shared_slots)
        shapes |= {HEAD_WEIGHT: (self.classes, self.head_inputs), HEAD_BIAS: (self.classes,)}
        shapes |= self.decoder_shapes
        if self.train_rule:
            shapes |= dict.fromkeys((RULE_U, RULE_V), (SLICES, SLICES))
        return shapes

    def moment_shapes(self) -> Shapes:
        return dict.fromkeys(("mean", "var"), (self.depth - self.private_blocks, self.width))


def taps_of(settings: Settings) -> int:
    return DEEP_TAPS if settings.is_dense and settings.decoder == "deep" else 1


def decoder_shapes(width: int, channels: int, classes: int, deep: bool) -> Shapes:
    """Its convolutions, by their outputs, inputs and side."""
    n = channels
    layers = {"cells": (n * SUBCELLS**2, width, 1), "stem": (n, 3, 3), "down": (n, n, 3)}
    layers |= {"mix": (2 * n, 2 * n, 3), "narrow": (n, 2 * n, 3), "join": (n, 2 * n, 1)}
    if deep:
        layers |= {"stem": (n, 3, 5), "fine": (n, n, 3), "join": (n, 2 * n, 3)}
    shapes: Shapes = {}
    for name, (outputs, inputs, side) in (layers | {"out": (classes, n, 3)}).items() if n else ():
        shapes[f"decoder.{name}.weight"] = (outputs, inputs, side, side)
        shapes[f"decoder.{name}.bias"] = (outputs,)
    return shapes


def expert_layers(slots: Iterable[Slot]) -> list[ExpertLayer]:
    return [
        ExpertLayer(
            slot.name,
            slot.array("signatures"),
            {slot.array("a"): 0, slot.array("b"): 0, slot.array("signatures"): 1},
        )
        for slot in slots
    ]
