"""An optimiser for what a server trains. Its state is arrays, so it lasts through a checkpoint."""

from collections.abc import Mapping

import torch
from torch import Tensor

from scope_flwr.algorithms import Arrays
from scope_flwr.config.groups import ServerTrainingSettings


class ServerOptimizer:
    """AdamW or SGD on named parameters, which goes on from what an earlier one's `state` gave."""

    def __init__(
        self,
        parameters: Mapping[str, Tensor],
        state: Arrays,
        kind: str,
        lr: float,
        momentum: float = 0,
        weight_decay: float = 0,
    ) -> None:
        self._parameters = parameters
        self._optimizer: torch.optim.Optimizer
        if kind == "adam":
            betas = (momentum, 0.999)
            self._optimizer = torch.optim.AdamW(parameters.values(), lr, betas, 1e-8, weight_decay)
        else:
            self._optimizer = torch.optim.SGD(parameters.values(), lr, momentum, 0, weight_decay)
        for key, array in state.items():
            name, _, field = key.rpartition("@")
            parameter, value = parameters[name], torch.tensor(array)
            value = (
                value.reshape(())
                if field == "step"
                else value.reshape(parameter.shape).to(parameter.device)
            )
            self._optimizer.state[parameter][field] = value

    @classmethod
    def of(
        cls, parameters: Mapping[str, Tensor], state: Arrays, settings: ServerTrainingSettings
    ) -> "ServerOptimizer":
        """Build the one that the `server_*` settings describe."""
        rest = (settings.server_lr, settings.server_momentum, settings.server_weight_decay)
        return cls(parameters, state, settings.server_optimizer, *rest)

    def descend(self, loss: Tensor) -> None:
        """Take one step down a loss."""
        self._optimizer.zero_grad()
        loss.backward(inputs=list(self._parameters.values()))
        self._optimizer.step()

    def follow(self, gradients: Arrays) -> None:
        """Take one step against gradients that are given by the parameters' names."""
        for name, parameter in self._parameters.items():
            parameter.grad = torch.tensor(
                gradients[name], dtype=parameter.dtype, device=parameter.device
            )
        self._optimizer.step()

    def state(self) -> Arrays:
        """Return its momentum and step counts, for the checkpoint."""
        return {
            f"{name}@{field}": value.cpu().numpy().copy()
            for name, parameter in self._parameters.items()
            for field, value in self._optimizer.state[parameter].items()
            if value is not None
        }
