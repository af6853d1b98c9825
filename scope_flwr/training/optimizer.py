"""The optimiser and its rate schedule."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from scope_flwr.algorithms.layout import POOLING
from scope_flwr.config import Settings
from scope_flwr.config.groups import TrainingSettings
from scope_flwr.models.adapted_vit import AdaptedViT
from scope_flwr.models.network import Network
from scope_flwr.training.muon import Muon

USUAL_WEIGHT_SIZE = 0.02  # the root mean square at which relative_lr leaves the rate as it is

# With Muon:
# Past this many steps in each of this many rounds, the rate falls with the root of the length.
FULL_RATE_STEPS, USUAL_ROUNDS = 25, 6
BESIDE_MUON = 0.1  # The rate of the routers and the biases, which AdamW moves, over `lr`.
DECODER_RATE = 25  # The decoder starts from noise, where the adapters have a backbone to keep.
_NOT_HIDDEN = ("head.", "decoder.out", "router_", "signatures", "rule")


class Optimizer:
    """A site's optimiser. It starts afresh each round, since ELMA renumbers the experts."""

    def __init__(
        self,
        parameters: Mapping[str, Tensor],
        settings: TrainingSettings,
        scales: Mapping[str, float],
    ) -> None:
        """`scales` multiplies the rate of the parameters that it names."""
        self._parameters = list(parameters.values())
        self._settings = settings

        def groups(names: Iterable[str]) -> list[dict[str, Any]]:
            by_rate: dict[float, list[Tensor]] = {}
            for name in names:
                by_rate.setdefault(settings.lr * scales.get(name, 1), []).append(parameters[name])
            return [{"params": group, "full_lr": rate} for rate, group in by_rate.items()]

        decay, momentum = settings.weight_decay, settings.momentum
        matrices = [name for name, one in parameters.items() if _is_muons(name, one, settings)]
        others = groups(name for name in parameters if name not in matrices)
        self._parts: list[torch.optim.Optimizer] = [
            torch.optim.SGD(others, momentum=momentum, weight_decay=decay)
            if settings.optimizer == "sgd"
            else torch.optim.AdamW(others, betas=(momentum, 0.999), weight_decay=decay, fused=True)
        ]
        if matrices:
            self._parts.append(Muon(groups(matrices), momentum, decay))

    @classmethod
    def of(cls, network: Network, settings: Settings, steps: int = 1) -> "Optimizer":
        """Give each of the network's parameters its rate, for a round of that many steps."""
        parameters = dict(network.named_parameters())
        scales = {
            name: settings.head_lr_scale
            for name in parameters
            if name.startswith(("head.", "decoder."))
        }
        scales[POOLING] = 1  # It starts from nothing, where the head is already solved.
        if settings.relative_lr and isinstance(network.encoder, AdaptedViT):
            scales |= {network.stored_name(k): v for k, v in _relative_rates(network.vit).items()}
        if settings.optimizer == "muon":
            # Its steps never shrink with the gradient, so a long run would wander far.
            length = steps * max(settings.comm / USUAL_ROUNDS, 1)
            damping = min(1, math.sqrt(FULL_RATE_STEPS / length))
            for name, one in parameters.items():
                is_matrix = _is_muons(name, one, settings)
                if name.startswith("decoder.") and is_matrix:
                    scales[name] *= DECODER_RATE
                scales[name] = damping * scales.get(name, 1 if is_matrix else BESIDE_MUON)
        return cls(parameters, settings, scales)

    def step(self, gradients: Sequence[Tensor | None], progress: float) -> None:
        """Take one step. `progress` is the share of the run's training that is done, in [0, 1)."""
        factor = rate_factor(self._settings.lr_policy, progress)
        for parameter, gradient in zip(self._parameters, gradients, strict=True):
            parameter.grad = gradient
        for part in self._parts:
            for group in part.param_groups:
                group["lr"] = group["full_lr"] * factor
            part.step()


def _is_muons(name: str, parameter: Tensor, settings: TrainingSettings) -> bool:
    """Muon is for hidden matrices. A head's and a router's rows each stand for one thing."""
    is_hidden = not any(part in name for part in _NOT_HIDDEN)
    return settings.optimizer == "muon" and parameter.ndim > 1 and is_hidden


def _relative_rates(model: AdaptedViT) -> dict[str, float]:
    """Make the adapters' steps proportional to the frozen weights that they add to.

    A backbone with small activations has large weights, and needs larger steps for one effect.
    """
    return {
        slot.array(field): model.frozen_sizes[slot] / USUAL_WEIGHT_SIZE
        for slot in model.layout.slots
        for field in model.layout.part.relative_arrays
    }


def rate_factor(policy: str, progress: float) -> float:
    """Return what `lr_policy` multiplies the rate by, once that share of the run is done."""
    if policy == "step":
        return 0.1 if progress >= 0.8 else 1.0
    if policy == "cosine":
        return (1 + math.cos(math.pi * progress)) / 2
    return 1.0
