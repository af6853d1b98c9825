"""A server that trains on its own labelled images: the baseline, and half, of DualAdapt."""

from collections.abc import Iterator

import numpy as np
from torch import Tensor

from scope_flwr import wire
from scope_flwr.algorithms import Arrays, ridge
from scope_flwr.algorithms.layout import HEAD_BIAS, HEAD_WEIGHT
from scope_flwr.strategies.fedavg import FedAvgStrategy
from scope_flwr.training.learner import Losses
from scope_flwr.wire import Step


class SourceOnlyStrategy(FedAvgStrategy):
    """Round 1 pretrains, and each later round makes `server_epochs` passes."""

    def schedule(self) -> list[Step]:
        return [step for step in super().schedule() if step.kind in (wire.TRAIN, wire.FINISH)]

    def participants(self, step: Step) -> list[str]:
        return [] if step.kind == wire.TRAIN else super().participants(step)

    def prepare(self, step: Step) -> None:
        if step.kind == wire.TRAIN:
            model, losses = self.train_on_source(step.round)
            self.advance(step.round, {"model": model}, losses)
            self.validate()

    def train_on_source(self, number: int) -> tuple[Arrays, dict[str, float]]:
        settings, (images, _) = self.settings, self.task.source
        self.network.load(self.shared_part(self.latest))
        if number == 1 and settings.head_init == "ridge":
            weights = ridge.class_weights(
                np.bincount(images.labels, minlength=self.learner.classes)
            )
            head = ridge.solve([self.learner.head_statistics(images, weights)])
            self.network.load(dict(zip((HEAD_WEIGHT, HEAD_BIAS), head, strict=True)))
        supervised = self.learner.supervised(images)

        def objective(pixels: Tensor, labels: Tensor) -> Iterator[Losses]:
            yield from self.before_source_step(pixels)
            yield supervised(pixels, labels)[1]

        def passes(rounds: int) -> int:
            return rounds and settings.pretrain_epochs + (rounds - 1) * settings.server_epochs

        first, last, total = passes(number - 1), passes(number), passes(settings.comm)
        losses = self.learner.train(
            images,
            objective,
            epochs=last - first,
            steps=None,
            progress=(first / total, last / total),
            name=("source", number),
        )
        return self.network.arrays(), losses

    def before_source_step(self, pixels: Tensor) -> Iterator[Losses]:
        yield from ()

    def validate(self) -> None:
        """The sites have no labels, so only the source can say how the model does."""
        self.network.load(self.latest.model)
        self.latest.tallies = {"source": self.learner.score(self.task.source[1]).tolist()}
        self.judge_latest()
