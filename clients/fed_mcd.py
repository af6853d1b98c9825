"""Fed-MCD's client: its head learns to disagree, and then its extractor to end that."""

from typing import Any

from torch.func import functional_call

from scope_flwr.clients.dualadapt import DualAdaptClient
from scope_flwr.protocol import common
from scope_flwr.training.losses import discrepancy
from scope_flwr.training.step import Batch, BatchLosses
from scope_flwr.wire import Step


class FedMcdClient(DualAdaptClient):
    """Uploads an extractor that was trained to make the global and the local head agree."""

    training = common.TRAIN

    def work(self, step: Step, request: Any, reply: Any) -> None:
        self.reset_local_head(request.model)
        self.fit_local_head(step, self.all_features(), None, self_training=0)
        reply.losses = {"loss": 0.0}
        if extractor := self.network.part("extractor"):  # none with adapter_blocks=none
            self.train(step, request, reply)
            reply.model = self.network.arrays(extractor)
        # That head was made to disagree, so the site answers with the global one alone.
        self.reset_local_head(request.model)
        self.keep_private(step.round)

    def objective(self, batch: Batch) -> BatchLosses:
        network = self.network
        with network.keeping_statistics():
            features = self.learner.encode(batch.pixels).features
            logits = [
                functional_call(head, {k: v.detach() for k, v in head.named_parameters()}, features)
                for head in (network.head, network.local_head)
                if head is not None
            ]
        return BatchLosses({"alignment": discrepancy(*logits).mean()})
