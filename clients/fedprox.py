"""FedProx's client (Li et al., 2020): it adds (μ / 2) ‖v − θ‖², with θ as it was received."""

import torch
from torch import Tensor

from scope_flwr.clients.fedavg import FedAvgClient
from scope_flwr.protocol.common import TrainRequest, Update
from scope_flwr.training.learner import Losses
from scope_flwr.wire import Step


class FedProxClient(FedAvgClient):
    """Trains as FedAvg's client does, with a pull towards the model that it received."""

    def train(self, step: Step, request: TrainRequest, reply: Update) -> None:
        self._received = [now.detach().clone() for now in self.network.parameters()]
        super().train(step, request, reply)

    def further_losses(self, features: Tensor, labels: Tensor) -> Losses:
        pairs = zip(self.network.parameters(), self._received, strict=True)
        distance = torch.stack([(now - received).square().sum() for now, received in pairs]).sum()
        return {"proximal": self.settings.prox_mu / 2 * distance}
