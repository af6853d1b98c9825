"""A frozen ViT with adapters swapped into its own blocks."""

import copy
import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from scope_flwr.algorithms import Arrays
from scope_flwr.algorithms.layout import RULE_U, RULE_V, Layout, Slot
from scope_flwr.errors import SharedError, explain
from scope_flwr.models.adapter import KroneckerLinear, LowRankLinear, Rule
from scope_flwr.models.attached import AttachedPart
from scope_flwr.models.backbones.kinds import Backbone, ViTBackbone
from scope_flwr.models.encoding import Encoding, FrozenEncoder, compiled
from scope_flwr.models.products import around_products
from scope_flwr.parts import LAYERS
from scope_flwr.parts.experts import KroneckerExperts, LowRankExperts

FEWEST_THINNED = 64  # With fewer patches, each holds too much of the image to be left out.


class BlockOutputs(NamedTuple):
    """What a run through some blocks gives.

    Attributes:
        tokens: The last block's output, as batch × tokens × width.
        summaries: For each shared block that ran, batch × width.
        loads: For each router that ran, 2 × experts.
        taps: The tokens of each earlier block that the head reads besides the last.
    """

    tokens: Tensor
    summaries: list[Tensor]
    loads: list[Tensor]
    taps: list[Tensor]


class AdaptedViT(FrozenEncoder):
    """Puts the layout's adapters into `backbone.vit`, in place.

    `values` are the adapters' first arrays, by their names in the layout.
    """

    def __init__(self, backbone: ViTBackbone, layout: Layout, values: Arrays) -> None:
        super().__init__(backbone, layout)
        self._kept: int | None = None  # The number of patches that a thinned pass keeps.
        self._rule: dict[str, Tensor] = {}
        for name in (RULE_U, RULE_V) if layout.has_rule else ():
            matrix = torch.tensor(values[name], device=backbone.device)
            self._rule[name] = nn.Parameter(matrix) if layout.train_rule else matrix
        self._by_slot: dict[Slot, AttachedPart] = {}
        for slot in layout.slots:
            start = {
                field: torch.tensor(values[slot.array(field)], device=backbone.device)
                for field in layout.fields(slot)
            }
            block, path = self.vit.blocks[slot.block - 1], LAYERS[slot.layer]
            adapter = self._attached(block.get_submodule(path), start)
            block.set_submodule(path, adapter.train(self.vit.training))
            self._by_slot[slot] = adapter
        self.training = self.vit.training

    def _hold(self, backbone: ViTBackbone) -> None:
        self.vit, self.family = backbone.vit, backbone.family

    def _attached(self, frozen: Any, start: dict[str, Tensor]) -> AttachedPart:
        part = self.layout.part
        if isinstance(part, KroneckerExperts):
            return KroneckerLinear(frozen, part, start, Rule(*self._rule.values()))
        kind = LowRankLinear if isinstance(part, LowRankExperts) else AttachedPart
        return kind(frozen, part, start)

    @property
    def work(self) -> int:
        return int(self.vit.patch_embed.num_patches + 1) * self.layout.width * self.layout.depth

    @property
    def is_bare(self) -> bool:
        return all(self.adapter(slot).is_idle for slot in self.layout.slots)

    def adapter(self, slot: Slot) -> AttachedPart:
        """Return the module that has taken the place of the slot's layer."""
        return self._by_slot[slot]

    @functools.cached_property
    def frozen_sizes(self) -> dict[Slot, float]:
        """The root mean square of the frozen weights that each adapter adds to."""
        weights = {slot: next(one.frozen.parameters()) for slot, one in self._by_slot.items()}
        return {slot: one.float().square().mean().sqrt().item() for slot, one in weights.items()}

    def tensors(self) -> dict[str, Tensor]:
        return {
            slot.array(field): tensor
            for slot in self.layout.slots
            for field, tensor in self.adapter(slot).arrays.items()
        } | self._rule

    @torch.no_grad()
    def check_part(self, name: str) -> None:
        """Try a user's part on made-up tokens, so that its mistakes show before any training."""
        shape = (2, self.vit.patch_embed.num_patches + self.vit.num_prefix_tokens, -1)
        x = torch.arange(shape[0] * shape[1] * self.layout.width, device=self.mean.device).sin()
        x, is_halved = x.view(shape), self.vit.patch_embed.proj.weight.dtype == torch.bfloat16
        for slot in self.layout.slots[: len(self.layout.part.layers)]:
            with torch.autocast(x.device.type, torch.bfloat16, enabled=is_halved):
                plain = self.adapter(slot).frozen(x).float()
                try:
                    adapted = self.adapter(slot)(x)
                except Exception as error:  # A user's part can raise anything.
                    raise SharedError(f"adapter={name} fails. {explain(error)}") from error
            if not isinstance(adapted, Tensor) or adapted.shape != plain.shape:
                raise SharedError(
                    f"adapter={name} must return a tensor of the shape that its layer "
                    f"'{slot.layer}' gives, here {tuple(plain.shape)}."
                )
            if not (adapted - plain).norm() <= 0.05 * plain.norm():
                raise SharedError(
                    f"adapter={name} changes the output of '{slot.layer}' before any training, "
                    "and the head is made for the frozen backbone. Start its last array at zero."
                )

    def train(self, mode: bool = True) -> "AdaptedViT":
        """Turn on only the routers' noise. The frozen blocks drop nothing out."""
        self.training = mode
        for slot in self.layout.slots:
            self.adapter(slot).training = mode
        return self

    @contextmanager
    def using(self, slots: Iterable[Slot]) -> Iterator[None]:
        with _flagged(map(self.adapter, set(self.layout.slots) - set(slots)), "skipped"):
            yield

    @contextmanager
    def thinned(self, share: float) -> Iterator[None]:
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
        """Return the load of each router that has run, and forget them."""
        loads = [self.adapter(slot).take_load() for slot in self.layout.slots]
        return [load for load in loads if load is not None]

    def summary(self, tokens: Tensor) -> Tensor:
        """Reduce a block's tokens to batch × width, for DRIFT and L-TTA."""
        if self.layout.dense:
            return tokens[:, self.vit.num_prefix_tokens :].mean(dim=1)
        return tokens.mean(dim=1) if self.layout.avg_tokens else self.family.summary(tokens)

    def embed(self, pixels: Tensor) -> Tensor:
        """Turn batch × 3 × size × size pixels in [0, 1] into tokens."""
        tokens = self.family.embed(self.vit, self.normalised(pixels))
        if self._kept is None:
            return tokens
        prefix, patches = tokens.tensor_split([self.vit.num_prefix_tokens], dim=1)
        kept = torch.rand(patches.shape[:2], device=tokens.device).topk(self._kept).indices
        return torch.cat([prefix, patches.take_along_dim(kept[:, :, None], dim=1)], dim=1)

    def through(self, tokens: Tensor, first: int = 1, last: int | None = None) -> BlockOutputs:
        """Run the tokens through blocks `first` to `last`, counted from 1."""
        layout, summaries, taps = self.layout, [], []
        shortcut = not layout.needs_all_tokens
        # All blocks share one compiled function, whose variants are few.
        call = compiled(_call) if self.compiles else _call
        precision = nullcontext() if self.compiles else around_products(self.vit.blocks[0])
        with self.watching_loads(), precision:
            for number in range(first, (layout.depth if last is None else last) + 1):
                is_last = shortcut and number == layout.depth
                run = self.family.run_last_block if is_last else self.family.run_block
                tokens = call(run, self.vit.blocks[number - 1], tokens)
                if number > layout.private_blocks:
                    summaries.append(self.summary(tokens))
                taps += [tokens] * layout.tapped_blocks[:-1].count(number)
            return BlockOutputs(tokens, summaries, self.take_loads(), taps)

    def pool(self, tokens: Tensor, taps: Sequence[Tensor] = ()) -> Tensor:
        """Return what the head reads, from the last block's tokens and a pass's `taps`."""
        if self.layout.dense:
            first = self.vit.num_prefix_tokens
            maps = [self.vit.norm(tokens[:, first:]).float()]
            # The backbone's own norm is fitted to its last block.
            maps += [F.layer_norm(tap[:, first:].float(), tap.shape[2:]) for tap in taps]
            return torch.cat(maps, dim=2).unflatten(1, self.vit.patch_embed.grid_size)
        return self.with_length(self.family.pool(self.vit, tokens).float())

    def unscaled(self, pixels: Tensor) -> Tensor:
        return self.family.pool(self.vit, self.through(self.embed(pixels)).tokens).float()

    def forward(self, pixels: Tensor) -> Any:
        tokens, summaries, loads, taps = self.through(self.embed(pixels))
        stacked = torch.stack(loads) if loads else None
        return Encoding(self.pool(tokens, taps), torch.stack(summaries).float(), stacked)

    def _watched_layers(self) -> list[nn.Module]:
        return [block.norm1 for block in self.vit.blocks[-max(1, self.layout.depth // 3) :]]

    def _worth_drawing(self, outputs: list[Tensor]) -> list[Tensor]:
        return outputs

    def _as_map(self, product: Tensor) -> Tensor:
        patches = product[:, self.vit.num_prefix_tokens :].sum(dim=2)
        return patches.unflatten(1, self.vit.patch_embed.grid_size)


def frozen_encoder(backbone: Backbone, layout: Layout, values: Arrays) -> FrozenEncoder:
    """Return an encoder that shares the backbone's weights, and leaves the backbone as it is."""
    if isinstance(backbone, ViTBackbone):
        return AdaptedViT(dataclasses.replace(backbone, module=_twin(backbone.vit)), layout, values)
    weights = itertools.chain(backbone.module.parameters(), backbone.module.buffers())
    return FrozenEncoder(copy.deepcopy(backbone, {id(one): one for one in weights}), layout)


def _twin(module: nn.Module) -> nn.Module:
    """Copy a tree of timm's modules but not its tensors, in a fraction of deepcopy's time."""
    twin = copy.copy(module)
    # The dictionaries and sets hold its children, parameters, buffers and hooks.
    vars(twin).update({k: v.copy() for k, v in vars(module).items() if isinstance(v, dict | set)})
    for name, child in module._modules.items():
        twin._modules[name] = None if child is None else _twin(child)
    return twin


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
