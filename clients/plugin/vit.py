"""SCOPE's adapters on a user's own timm ViT, as an ordinary torch module."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

import numpy as np
import torch
from timm.layers import Attention
from timm.models.vision_transformer import VisionTransformer
from torch import Tensor, nn

from scope_flwr.algorithms.elma import ExpertAxes
from scope_flwr.algorithms.layout import Layout, Slot
from scope_flwr.algorithms.start import fixed_rule, starting_values
from scope_flwr.errors import ScopeError
from scope_flwr.models.adapted_vit import AdaptedViT
from scope_flwr.models.adapter import AdapterWeights, balance_loss
from scope_flwr.models.attached import AttachedPart
from scope_flwr.models.backbones.kinds import ViTBackbone
from scope_flwr.parts.experts import SLICES, KroneckerExperts

_LAYERS = {"every_qkv": ("qkv",), "every": ("qkv", "proj")}


class Output(NamedTuple):
    """What `ScopeViT.run` gives. `features` holds batch × width for each shared block."""

    logits: Tensor
    features: dict[str, Tensor]
    balance_loss: Tensor


class ScopeViT(AdaptedViT):
    """What `attach_adapters` returns. Calling it gives the ViT's logits."""

    def __init__(self, vit: Any, layout: Layout, seed: int) -> None:
        vit.requires_grad_(False).head.requires_grad_(True)
        # The rule is never sent, so it must not depend on a seed that sites could set differently.
        values = starting_values(layout, seed) | fixed_rule(0)
        super().__init__(ViTBackbone.of(vit, ((0, 0, 0), (1, 1, 1)), ""), layout, values)

    def train(self, mode: bool = True) -> "ScopeViT":
        """Switch the user's ViT too, with whatever dropout it has."""
        self.training = mode
        self.vit.train(mode)
        return self

    def forward(self, images: Tensor) -> Tensor:
        return self.vit(images)

    def run(self, images: Tensor) -> Output:
        """One pass that also gives DRIFT's features and the load-balancing loss."""
        features: list[Tensor] = []

        def keep(block: nn.Module, inputs: Any, tokens: Tensor) -> None:
            features.append(self.summary(tokens))

        # The ViT's own forward pass runs, so that its pooling and checkpointing stay as they are.
        with self.watching_loads(), ExitStack() as hooks:
            for block in self.vit.blocks[self.layout.private_blocks :]:
                hooks.enter_context(block.register_forward_hook(keep))
            logits, loads = self(images), self.take_loads()
        named = dict(zip(self.drift_features, features, strict=True))
        return Output(logits, named, balance_loss(torch.stack(loads)))

    @property
    def expert_layers(self) -> list[ExpertAxes]:
        """The shared adapters, under the names of `shared_state_dict`."""
        slots = self.layout.shared_slots
        paths = {s.array(f): f"{_path(s)}.{f}" for s in slots for f in AdapterWeights._fields}
        return [
            ExpertAxes(
                layer.name,
                paths[layer.signatures],
                {paths[name]: axis for name, axis in layer.axes.items()},
            )
            for layer in self.layout.expert_layers(slots)
        ]

    @property
    def drift_features(self) -> dict[str, int]:
        """The name and width of each feature that `run` gives for DRIFT."""
        layout = self.layout
        shared = range(layout.private_blocks + 1, layout.depth + 1)
        return {f"block{number}": layout.width for number in shared}

    def shared_state_dict(self) -> dict[str, Tensor]:
        """What a site uploads: the shared adapters and the head."""
        head = self.vit.head.state_dict(prefix="vit.head.")
        return self._adapters(self.layout.shared_slots) | head

    def private_state_dict(self) -> dict[str, Tensor]:
        """What a site keeps for itself between rounds."""
        return self._adapters(self.layout.private_slots)

    def load_shared(self, arrays: Mapping[str, Any] | Sequence[Any]) -> None:
        """Load a state_dict, an ArrayRecord, or a list in the order of `shared_state_dict`."""
        _load("shared", self.shared_state_dict(), arrays)

    def load_private(self, arrays: Mapping[str, Any] | Sequence[Any]) -> None:
        """Load arrays that are named or ordered as in `private_state_dict`."""
        _load("private", self.private_state_dict(), arrays)

    def _adapters(self, slots: Sequence[Slot]) -> dict[str, Tensor]:
        names = [f"{_path(slot)}.{field}" for slot in slots for field in AdapterWeights._fields]
        return {name: self.get_parameter(name).detach() for name in names}


def attach_adapters(
    vit: nn.Module,
    *,
    blocks: Sequence[int] | None = None,
    private_blocks_count: int = 4,
    num_experts: int = 4,
    expert_rank: int = 8,
    where: str = "every_qkv",
    avg_tokens: bool = False,
    seed: int = 0,
) -> ScopeViT:
    """Freeze `vit` but for its head, and put adapters into it, in place.

    `blocks` are counted from 1, and are the odd ones by default. The adapters start at zero, so
    the output is unchanged until they are trained.
    """
    if not isinstance(vit, VisionTransformer):
        raise ScopeError(f"Adapters need a timm VisionTransformer, not a {type(vit).__name__}.")
    width, depth = vit.embed_dim, len(vit.blocks)
    chosen = tuple(range(1, depth + 1, 2) if blocks is None else sorted(set(blocks)))
    if width % SLICES:
        raise ScopeError(f"The ViT's width, {width}, must be a multiple of {SLICES}.")
    if not chosen or not all(isinstance(block, int) and 1 <= block <= depth for block in chosen):
        raise ScopeError(f"blocks must be numbers from 1 to {depth}, not {blocks!r}.")
    if not 0 <= private_blocks_count < depth:
        raise ScopeError(
            f"private_blocks_count must be from 0 to {depth - 1}: the ViT has {depth} blocks, "
            "and at least one is shared."
        )
    if num_experts < 2 or expert_rank < 1:
        raise ScopeError("num_experts must be 2 or more, and expert_rank 1 or more.")
    if where not in _LAYERS:
        raise ScopeError(f"where must be 'every_qkv' or 'every', not {where!r}.")
    if vit.cls_token is None and not avg_tokens:
        raise ScopeError("This ViT has no class token: pass avg_tokens=True.")
    if any(isinstance(module, AttachedPart) for module in vit.modules()):
        raise ScopeError("This ViT already has adapters.")
    layout = Layout(
        width=width,
        depth=depth,
        classes=vit.num_classes,
        blocks=chosen,
        private_blocks=private_blocks_count,
        part=KroneckerExperts(_LAYERS[where], width, num_experts, expert_rank),
        avg_tokens=avg_tokens,
    )
    for slot in layout.slots:
        _check_layer(vit.blocks[slot.block - 1], slot, layout)
    return ScopeViT(vit, layout, seed)


def _check_layer(block: nn.Module, slot: Slot, layout: Layout) -> None:
    attention = getattr(block, "attn", None)
    linear = getattr(attention, slot.layer, None) if isinstance(attention, Attention) else None
    shape = (*layout.fields(slot)["bias"], layout.width)
    if not isinstance(linear, nn.Linear) or linear.weight.shape != shape:
        raise ScopeError(f"Block {slot.block} does not have timm's standard attention.")
    if linear.weight.dtype != torch.float32:
        raise ScopeError(f"The ViT is in {linear.weight.dtype}: keep float32, and use autocast.")


def _path(slot: Slot) -> str:
    return f"vit.blocks.{slot.block - 1}.attn.{slot.layer}"


def _load(part: str, held: dict[str, Tensor], arrays: Mapping[str, Any] | Sequence[Any]) -> None:
    if not isinstance(arrays, Mapping):
        if len(arrays) != len(held):
            raise ScopeError(f"The model has {len(held)} {part} arrays, but got {len(arrays)}.")
        arrays = dict(zip(held, arrays, strict=True))
    for name in sorted(held.keys() ^ arrays.keys()):
        problem = "is missing from" if name in held else "is not one of"
        raise ScopeError(f"'{name}' {problem} the {part} arrays.")
    tensors = {name: _tensor(value) for name, value in arrays.items()}
    for name, tensor in tensors.items():
        if tensor.shape != held[name].shape:
            raise ScopeError(f"'{name}' is {tuple(tensor.shape)}, not {tuple(held[name].shape)}.")
    for name, tensor in tensors.items():
        held[name].copy_(tensor)


def _tensor(value: Any) -> Tensor:
    if isinstance(value, Tensor):
        return value.detach()
    return torch.from_numpy(np.array(value.numpy() if hasattr(value, "numpy") else value))
