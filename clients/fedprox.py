"""FedProx's client (Li et al., 2020): it adds (μ / 2) ‖v − θ‖², with θ as it was received."""

import torch
from torch import Tensor

from scope_flwr.clients.fedavg import FedAvgClient
from scope_flwr.training.learner import Losses
from scope_flwr.wire import Packet, Step


class FedProxClient(FedAvgClient):
    def train(self, step: Step, request: Packet, reply: Packet) -> None:
        self._received = [own.detach().clone() for own in self.network.parameters()]
        super().train(step, request, reply)

    def further_losses(self, features: Tensor, labels: Tensor) -> Losses:
        pairs = zip(self.network.parameters(), self._received, strict=True)
        distance = torch.stack([(own - received).square().sum() for own, received in pairs]).sum()
        return {"proximal": self.settings.prox_mu / 2 * distance}
