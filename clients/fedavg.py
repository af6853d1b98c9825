"""A client that trains a whole `Network`, and keeps the part that its method calls private.

It serves FedAvg, FedBN, FedPer, Vanilla-T, local training, Arith, Fish and TransFed.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
from torch import Tensor

from scope_flwr.algorithms import Arrays
from scope_flwr.clients.base import Site, SiteClient
from scope_flwr.config import Settings, method_of
from scope_flwr.training.learner import Losses, shared_learner
from scope_flwr.wire import Packet, Step


class FedAvgClient(SiteClient):
    def __init__(self, settings: Settings, site: Site, backbone: Any) -> None:
        super().__init__(settings, site, backbone)
        self.learner = shared_learner(settings, len(site.classes), backbone)
        self.network = self.learner.network
        self.private = method_of(settings).get("private")

    def load(self, shared: Arrays, private_round: int) -> None:
        names = self.network.part(self.private) if private_round else []
        kept = self.site.state.load(private_round) if names else {}
        self.network.load(self.network.start | shared | {name: kept[name] for name in names})

    def score(self) -> np.ndarray:
        return self.learner.score(self.site.val)

    def work(self, step: Step, request: Packet, reply: Packet) -> None:
        self.train(step, request, reply)
        reply.sections["model"] = self.network.arrays(self.network.besides(self.private))
        if self.private:
            self.site.state.save(step.round, self.network.arrays(self.network.part(self.private)))

    def train(self, step: Step, request: Packet, reply: Packet) -> None:
        supervised, rounds = self.learner.supervised(self.site.train), self.settings.comm

        def objective(pixels: Tensor, labels: Tensor) -> Iterator[Losses]:
            features, losses = supervised(pixels, labels)
            yield losses | self.further_losses(features, labels)

        whole = ((step.round - 1) / rounds, step.round / rounds)
        with self.timed("training", reply):
            reply.fields["losses"] = self.learner.train(
                self.site.train,
                objective,
                epochs=self.settings.local_epochs,
                steps=request.fields.get("steps", self.settings.local_steps),
                progress=request.fields.get("progress", whole),
                name=(*step, self.site.name),
            )

    def further_losses(self, features: Tensor, labels: Tensor) -> Losses:
        """What a method adds to the cross-entropy."""
        return {}

    def own_model(self) -> Arrays:
        return self.network.arrays()

    def head_statistics(self, class_weights: np.ndarray) -> Arrays:
        self.load({}, 0)
        return self.learner.head_statistics(self.site.train, class_weights)
