"""The optimiser and its rate schedule."""

import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from scope_flwr.config.groups import TrainingSettings
from scope_flwr.models.adapted_vit import AdaptedViT
from scope_flwr.models.network import Network

USUAL_WEIGHT_SIZE = 0.02  # the root mean square at which relative_lr leaves the rate as it is


class Optimizer:
    """Starts afresh each round: ELMA renumbers experts, which would strand any momentum."""

    def __init__(
        self,
        parameters: Mapping[str, Tensor],
        settings: TrainingSettings,
        scales: Mapping[str, float],
    ) -> None:
        """`scales` multiplies the rate of the parameters that it names."""
        self._parameters = list(parameters.values())
        self._settings = settings
        by_rate: dict[float, list[Tensor]] = {}
        for name, parameter in parameters.items():
            by_rate.setdefault(settings.lr * scales.get(name, 1.0), []).append(parameter)
        self._rates = list(by_rate)
        groups = [{"params": group} for group in by_rate.values()]
        decay, momentum = settings.weight_decay, settings.momentum
        self._optimizer: torch.optim.Optimizer
        if settings.optimizer == "adamw":
            betas = (momentum, 0.999)
            self._optimizer = torch.optim.AdamW(groups, betas=betas, weight_decay=decay, fused=True)
        else:
            self._optimizer = torch.optim.SGD(groups, momentum=momentum, weight_decay=decay)

    @classmethod
    def of(cls, network: Network, settings: TrainingSettings) -> "Optimizer":
        parameters = dict(network.named_parameters())
        scales = {
            name: settings.head_lr_scale
            for name in parameters
            if name.startswith(("head.", "decoder."))
        }
        if settings.relative_lr and isinstance(network.encoder, AdaptedViT):
            scales |= {network.stored_name(k): v for k, v in expert_scales(network.vit).items()}
        return cls(parameters, settings, scales)

    def step(self, gradients: Sequence[Tensor | None], progress: float) -> None:
        """`progress` is the share of the whole run's training that is done, in [0, 1)."""
        factor = rate_factor(self._settings.lr_policy, progress)
        for group, rate in zip(self._optimizer.param_groups, self._rates, strict=True):
            group["lr"] = rate * factor
        for parameter, gradient in zip(self._parameters, gradients, strict=True):
            parameter.grad = gradient
        self._optimizer.step()


def expert_scales(model: AdaptedViT) -> dict[str, float]:
    """Make the experts' steps proportional to the frozen weights that they add to.

    A backbone with small activations has large weights, and needs larger steps for one effect.
    """
    scales: dict[str, float] = {}
    for slot in model.layout.slots:
        frozen = model.adapter(slot).frozen.weight
        size = frozen.float().square().mean().sqrt().item()
        scales |= dict.fromkeys((slot.array("a"), slot.array("b")), size / USUAL_WEIGHT_SIZE)
    return scales


def rate_factor(policy: str, progress: float) -> float:
    if policy == "step":
        return 0.1 if progress >= 0.8 else 1.0
    if policy == "cosine":
        return (1 + math.cos(math.pi * progress)) / 2
    return 1.0
