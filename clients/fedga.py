"""The client of Generalization Adjustment: FedAvg's, and its validation loss before and after."""

import numpy as np

from scope_flwr.clients.fedavg import FedAvgClient
from scope_flwr.protocol import fedga
from scope_flwr.protocol.common import TrainRequest
from scope_flwr.wire import Step


class FedGaClient(FedAvgClient):
    """Also reports its validation loss before and after training, from which the gap comes."""

    training = fedga.TRAIN

    def work(self, step: Step, request: TrainRequest, reply: fedga.GapUpdate) -> None:
        incoming = self._validation_loss()
        super().work(step, request, reply)
        reply.validation_losses = {"incoming": incoming, "local": self._validation_loss()}

    def _validation_loss(self) -> float:
        val = self.site.val
        answers = (self.centring or self.learner).answers(val)
        right = answers[np.arange(len(val)), val.labels]
        return float(-np.log(np.maximum(right, 1e-30)).sum() / max(len(val), 1))
