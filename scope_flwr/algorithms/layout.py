"""The names and shapes of the arrays that are trained on a frozen backbone.

Sites and the server work them out alike, from the settings and the backbone's sizes.
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import NamedTuple

from scope_flwr.algorithms.elma import ExpertAxes
from scope_flwr.config import Settings
from scope_flwr.errors import ScopeError
from scope_flwr.parts import TrainablePart, part_of
from scope_flwr.parts.experts import SLICES, KroneckerExperts
from scope_flwr.parts.norms import NormTuning

DEEP_TAPS = 3  # The blocks that a deep decoder reads, and its head too.
SUBCELLS = 4  # The decoder unfolds each patch into this many cells a side.
HEAD_WEIGHT, HEAD_BIAS, RULE_U, RULE_V = "head.weight", "head.bias", "rule.u", "rule.v"
POOLING = "pooling.weight"

Shapes = dict[str, tuple[int, ...]]


class Slot(NamedTuple):
    """The place of one adapter: a block, counted from 1, and one of its layers, such as "qkv"."""

    block: int
    layer: str

    @property
    def name(self) -> str:
        """The adapter's name in reports and stored files, such as "block3_qkv"."""
        return f"block{self.block}_{self.layer}"

    def array(self, field: str) -> str:
        """Return the full name of one of the adapter's arrays."""
        return f"{self.name}.{field}"


@dataclass(frozen=True)
class Layout:
    """Where a run's adapters sit, and what its head reads.

    Attributes:
        width: The width of the backbone's blocks.
        depth: The number of blocks that can take adapters. It is 0 if the backbone is not a ViT.
        classes: The number of the head's outputs.
        blocks: The blocks that have adapters, counted from 1.
        private_blocks: The number of first blocks whose adapters stay at their site.
        part: The kind of adapter.
        avg_tokens: Whether a block is summarised by the mean of its tokens.
        has_rule: Whether the model's arrays include the Kronecker rule (u, v).
        feature_width: The width of the features, if a projection makes it differ from `width`.
        fixed_length: Whether the features are scaled to the length √width.
        dense: Whether the head reads each patch, to segment.
        decoder_width: The channels of a segmentation's decoder, or 0 without one.
        taps: The number of blocks whose tokens are the features, side by side.
        has_attention: Whether a scan's views are weighed by a trained vector.
    """

    width: int
    depth: int
    classes: int
    blocks: tuple[int, ...]
    private_blocks: int
    part: TrainablePart
    avg_tokens: bool
    has_rule: bool = True
    feature_width: int | None = None
    fixed_length: bool = False
    dense: bool = False
    decoder_width: int = 0
    taps: int = 1
    has_attention: bool = False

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
        if not depth:
            _check_without_blocks(settings)
        elif settings.private_blocks_count >= depth:
            raise ScopeError(
                f"private_blocks_count must be from 0 to {depth - 1}: the backbone has "
                f"{depth} blocks, and at least one is shared."
            )
        layout = cls(
            width=width,
            depth=depth,
            classes=classes,
            blocks=_adapted_blocks(settings.adapter_blocks, depth),
            private_blocks=settings.private_blocks_count,
            part=part_of(settings, width),
            avg_tokens=settings.avg_tokens,
            # Only Kronecker experts read it, but stored models of all these kinds hold it.
            has_rule=depth > 0 and settings.adapter in ("experts", "lora"),
            feature_width=None if settings.is_dense else feature_width,
            # A ViT's features come out of a normalisation, and the head's defaults rely on that.
            fixed_length=settings.fixes_length or not depth,
            dense=settings.is_dense,
            decoder_width=settings.decoder_width * settings.is_dense,
            taps=taps_of(settings),
            has_attention=settings.has_attention,
        )
        for slot in layout.slots[: len(layout.part.layers)]:
            _check_arrays(layout.part, layout.fields(slot), settings.adapter)
        return layout

    def without_adapters(self) -> "Layout":
        """Return the layout of the bare backbone, with every block shared."""
        return replace(self, blocks=(), private_blocks=0, part=NormTuning(), has_rule=False)

    @property
    def train_rule(self) -> bool:
        """Whether the Kronecker rule is trained and uploaded, and not derived from the seed."""
        return isinstance(self.part, KroneckerExperts) and self.part.train_rule and bool(self.slots)

    @property
    def needs_all_tokens(self) -> bool:
        """Whether anything reads more than the class token after the last block's attention."""
        late = (s for s in self.slots if s.block == self.depth and s.layer not in ("norm1", "qkv"))
        return self.avg_tokens or self.dense or (self.part.needs_all_tokens and any(late))

    @property
    def head_inputs(self) -> int:
        """The width of the features that the head reads."""
        return self.feature_width or self.taps * self.width

    @property
    def tapped_blocks(self) -> list[int]:
        """The blocks that the head reads. They are evenly spaced, and end with the last."""
        return [-(-self.depth * number // self.taps) for number in range(1, self.taps + 1)]

    @property
    def decoder_shapes(self) -> Shapes:
        """The arrays of a segmentation's decoder, if there is one."""
        return decoder_shapes(self.head_inputs, self.decoder_width, self.classes, self.taps > 1)

    @property
    def slots(self) -> list[Slot]:
        """Every adapter's place, from the first block to the last."""
        return [Slot(block, layer) for block in self.blocks for layer in self.part.layers]

    @property
    def private_slots(self) -> list[Slot]:
        """The places of the private trunk, whose adapters stay at their site."""
        return [slot for slot in self.slots if slot.block <= self.private_blocks]

    @property
    def shared_slots(self) -> list[Slot]:
        """The places of the adapters that the sites upload."""
        return [slot for slot in self.slots if slot.block > self.private_blocks]

    def fields(self, slot: Slot) -> Shapes:
        """Return the shapes of one adapter's arrays, by their short names."""
        return self.part.shapes(self.width, 3 * self.width if slot.layer == "qkv" else self.width)

    def adapter_shapes(self, slots: Iterable[Slot]) -> Shapes:
        """Return the shapes of these adapters' arrays, by their full names."""
        return {
            slot.array(field): shape for slot in slots for field, shape in self.fields(slot).items()
        }

    def shared_shapes(self) -> Shapes:
        """Return the shapes of all the arrays that a site uploads."""
        shapes = self.adapter_shapes(self.shared_slots)
        shapes |= {HEAD_WEIGHT: (self.classes, self.head_inputs), HEAD_BIAS: (self.classes,)}
        shapes |= self.decoder_shapes
        if self.has_attention:
            shapes[POOLING] = (self.head_inputs,)
        if self.train_rule:
            shapes |= dict.fromkeys((RULE_U, RULE_V), (SLICES, SLICES))
        return shapes

    def moment_shapes(self) -> Shapes:
        """Return the shapes of DRIFT's moments, which have a row for each shared block."""
        return dict.fromkeys(("mean", "var"), (self.depth - self.private_blocks, self.width))

    def expert_layers(self, slots: Iterable[Slot]) -> list[ExpertAxes]:
        """Return what ELMA matches in these adapters, which is nothing without experts."""
        if not (axes := self.part.expert_axes):
            return []
        compared = next(iter(axes))
        return [
            ExpertAxes(slot.name, slot.array(compared), {slot.array(k): axes[k] for k in axes})
            for slot in slots
        ]


def _adapted_blocks(choice: str, depth: int) -> tuple[int, ...]:
    named: dict[str, Iterable[int]] = {
        "none": (),
        "all": range(1, depth + 1),
        "odd": range(1, depth + 1, 2),
        # Styles differ most in the first blocks.
        "early": (1, min(2, depth), *range(1, 3 * depth // 4 + 1, 2)),
    }
    blocks = sorted(set(named[choice] if choice in named else map(int, choice.split("+"))))
    if blocks and blocks[-1] > depth:
        raise ScopeError(f"adapter_blocks={choice}, but the backbone has {depth} blocks.")
    return tuple(blocks)


def _check_without_blocks(settings: Settings) -> None:
    named = f"backbone={settings.backbone}" if settings.backbone else f"model={settings.model}"
    if settings.is_dense:
        raise ScopeError(f"task={settings.task} reads a plain ViT's patches, and {named} is none.")
    if settings.adapter_blocks != "none" or settings.shares_moments:
        raise ScopeError(
            f"method={settings.traits.name} works on the blocks of a plain ViT, and {named} is "
            "used only for its features. Give method=frozen for the closed-form head, or "
            "method=fedavg adapter_blocks=none to train the head as well."
        )


def _check_arrays(part: TrainablePart, shapes: Shapes, name: str) -> None:
    """Refuse what would otherwise fail in the middle of a run."""
    named = (*part.expert_axes, *part.relative_arrays, *part.output_arrays)
    if not shapes or not all(key.isidentifier() and shape for key, shape in shapes.items()):
        raise ScopeError(
            f"adapter={name} must give at least one array in `shapes`, each with a plain name and "
            "at least one axis."
        )
    if missing := sorted(set(named) - shapes.keys()):
        raise ScopeError(f"adapter={name} names the array '{missing[0]}', which `shapes` lacks.")
    if len({shapes[key][axis] for key, axis in part.expert_axes.items()}) > 1:
        raise ScopeError(f"adapter={name} has `expert_axes` of different lengths.")


def taps_of(settings: Settings) -> int:
    """Return the number of blocks whose tokens the head reads."""
    return DEEP_TAPS if settings.is_dense and settings.decoder == "deep" else 1


def decoder_shapes(width: int, channels: int, classes: int, deep: bool) -> Shapes:
    """Return the arrays of a decoder with that many channels, for features of that width."""
    n = channels  # Each convolution is listed with its outputs, its inputs and its side.
    layers = {"cells": (n * SUBCELLS**2, width, 1), "stem": (n, 3, 3), "down": (n, n, 3)}
    layers |= {"mix": (2 * n, 2 * n, 3), "narrow": (n, 2 * n, 3), "join": (n, 2 * n, 1)}
    if deep:
        layers |= {"stem": (n, 3, 5), "fine": (n, n, 3), "join": (n, 2 * n, 3)}
    shapes: Shapes = {}
    for name, (outputs, inputs, side) in (layers | {"out": (classes, n, 3)}).items() if n else ():
        shapes[f"decoder.{name}.weight"] = (outputs, inputs, side, side)
        shapes[f"decoder.{name}.bias"] = (outputs,)
    return shapes
