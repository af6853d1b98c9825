"""A frozen ViT with adapters swapped into its own blocks."""

import copy
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from scope_flwr.algorithms import Arrays
from scope_flwr.algorithms.layout import RULE_U, RULE_V, Layout, Slot
from scope_flwr.models.adapter import AdaptedLinear, AdapterWeights, LowRankExperts, Rule
from scope_flwr.models.backbone import Backbone
from scope_flwr.models.encoding import Encoding, compiled
from scope_flwr.models.lora import LoraLinear

FEWEST_THINNED = 64  # patches. With fewer, each holds too much of the image


class Pass(NamedTuple):
    """What a run through some blocks gives."""

    tokens: Tensor
    summaries: list[Tensor]  # batch × width, for each shared block that ran
    loads: list[Tensor]  # 2 × experts, for each adapter that ran
    taps: list[Tensor]  # the tokens of each earlier block that the head reads besides the last


class AdaptedViT(nn.Module):
    """Changes `backbone.vit` in place. `values` are its first arrays, by their `Layout` names."""

    mean: Tensor
    std: Tensor

    def __init__(self, backbone: Backbone, layout: Layout, values: Arrays) -> None:
        super().__init__()
        self.vit, self.family, self.layout = backbone.vit, backbone.family, layout
        self.width, self.compiles = layout.head_inputs, False
        self._kept: int | None = None  # patches
        device = next(self.vit.parameters()).device
        for name in ("mean", "std"):
            moment = torch.tensor(getattr(backbone, name), device=device).view(3, 1, 1)
            self.register_buffer(name, moment, persistent=False)
        u, v = (torch.tensor(values[name], device=device) for name in (RULE_U, RULE_V))
        self._rule = Rule(nn.Parameter(u), nn.Parameter(v)) if layout.train_rule else Rule(u, v)
        experts = LowRankExperts if layout.low_rank else AdaptedLinear
        for slot in layout.slots:
            attention = self.vit.blocks[slot.block - 1].attn
            start = (
                torch.tensor(values[slot.array(f)], device=device) for f in layout.fields(slot)
            )
            frozen = getattr(attention, slot.layer)
            adapted = (
                LoraLinear(frozen, next(start), next(start), layout.lora_scale)
                if layout.lora_scale
                else experts(frozen, AdapterWeights(*start), self._rule)
            )
            setattr(attention, slot.layer, adapted.train(self.vit.training))
        self.training = self.vit.training

    @classmethod
    def beside(cls, backbone: Backbone, layout: Layout, values: Arrays) -> "AdaptedViT":
        """Leave the backbone as it is, and share its weights."""
        weights = itertools.chain(backbone.vit.parameters(), backbone.vit.buffers())
        return cls(copy.deepcopy(backbone, {id(one): one for one in weights}), layout, values)

    @property
    def work(self) -> int:
        """What one image costs, in the units of `should_compile`."""
        return int(self.vit.patch_embed.num_patches + 1) * self.layout.width * self.layout.depth

    @property
    def is_bare(self) -> bool:
        """Whether no adapter adds anything just now, as before the first round."""
        return all(self.adapter(slot).is_idle for slot in self.layout.slots)

    def adapter(self, slot: Slot) -> AdaptedLinear | LoraLinear:
        return getattr(self.vit.blocks[slot.block - 1].attn, slot.layer)

    def tensors(self) -> dict[str, Tensor]:
        """The adapters and the rule, by their `Layout` names."""
        return {
            slot.array(field): getattr(self.adapter(slot), field)
            for slot in self.layout.slots
            for field in self.layout.fields(slot)
        } | {RULE_U: self._rule.u, RULE_V: self._rule.v}

    def train(self, mode: bool = True) -> "AdaptedViT":
        """Only the routers' noise is turned on: the frozen blocks drop nothing out."""
        self.training = mode
        for slot in self.layout.slots:
            self.adapter(slot).training = mode
        return self

    @contextmanager
    def using(self, slots: Iterable[Slot]) -> Iterator[None]:
        """Skip the adapters of the other slots, so that their layers act as the backbone's own."""
        with _flagged(map(self.adapter, set(self.layout.slots) - set(slots)), "skipped"):
            yield

    @contextmanager
    def thinned(self, share: float) -> Iterator[None]:
        """Have each pass see only a random share of each image's patches."""
        patches = self.vit.patch_embed.num_patches
        if self.family.can_drop_tokens and patches >= FEWEST_THINNED:
            self._kept = max(round(share * patches), 1)
        try:
            yield
        finally:
            self._kept = None

    @contextmanager
    def watching_loads(self) -> Iterator[None]:
        """Have each adapter keep its load for `take_loads`. Nothing stays attached afterwards."""
        try:
            with _flagged(map(self.adapter, self.layout.slots), "watched"):
                yield
        finally:
            self.take_loads()

    def take_loads(self) -> list[Tensor]:
        loads = [self.adapter(slot).take_load() for slot in self.layout.slots]
        return [load for load in loads if load is not None]

    def summary(self, tokens: Tensor) -> Tensor:
        if self.layout.dense:
            return tokens[:, self.vit.num_prefix_tokens :].mean(dim=1)
        return tokens.mean(dim=1) if self.layout.avg_tokens else self.family.summary(tokens)

    def embed(self, pixels: Tensor) -> Tensor:
        """Turn batch × 3 × size × size pixels in [0, 1] into tokens."""
        tokens = self.family.embed(self.vit, (pixels - self.mean) / self.std)
        if self._kept is None:
            return tokens
        prefix, patches = tokens.tensor_split([self.vit.num_prefix_tokens], dim=1)
        kept = torch.rand(patches.shape[:2], device=tokens.device).topk(self._kept).indices
        return torch.cat([prefix, patches.take_along_dim(kept[:, :, None], dim=1)], dim=1)

    def through(self, tokens: Tensor, first: int = 1, last: int | None = None) -> Pass:
        """Run the tokens through blocks `first` to `last`, counted from 1."""
        layout, summaries, taps = self.layout, [], []
        # The last block's shortcut would hide most tokens from a mean, or from a router.
        shortcut = not (layout.avg_tokens or layout.dense) and (
            layout.low_rank or Slot(layout.depth, "proj") not in layout.slots
        )
        # All blocks share one compiled function, whose variants are few.
        call = compiled(_call) if self.compiles else _call
        with self.watching_loads():
            for number in range(first, (layout.depth if last is None else last) + 1):
                is_last = shortcut and number == layout.depth
                run = self.family.run_last_block if is_last else self.family.run_block
                tokens = call(run, self.vit.blocks[number - 1], tokens)
                if number > layout.private_blocks:
                    summaries.append(self.summary(tokens))
                taps += [tokens] * layout.tapped_blocks[:-1].count(number)
            return Pass(tokens, summaries, self.take_loads(), taps)

    def pool(self, tokens: Tensor, taps: Sequence[Tensor] = ()) -> Tensor:
        """The features that the head reads, from the last block's tokens and a pass's `taps`."""
        if self.layout.dense:
            first = self.vit.num_prefix_tokens
            maps = [self.vit.norm(tokens[:, first:]).float()]
            # The backbone's own norm is fitted to its last block.
            maps += [F.layer_norm(own[:, first:].float(), own.shape[2:]) for own in taps]
            return torch.cat(maps, dim=2).unflatten(1, self.vit.patch_embed.grid_size)
        return self.with_length(self.family.pool(self.vit, tokens).float())

    def with_length(self, features: Tensor) -> Tensor:
        return F.normalize(features) * self.width**0.5 if self.layout.fixed_length else features

    def forward(self, pixels: Tensor) -> Any:
        tokens, summaries, loads, taps = self.through(self.embed(pixels))
        stacked = torch.stack(loads) if loads else None
        return Encoding(self.pool(tokens, taps), torch.stack(summaries).float(), stacked)


def _call(run: Callable[[Any, Tensor], Tensor], block: Any, tokens: Tensor) -> Tensor:
    return run(block, tokens)


@contextmanager
def _flagged(adapters: Iterable[nn.Module], flag: str) -> Iterator[None]:
    before = {adapter: getattr(adapter, flag) for adapter in adapters}
    try:
        for adapter in before:
            setattr(adapter, flag, True)
        yield
    finally:
        for adapter, was in before.items():
            setattr(adapter, flag, was)
