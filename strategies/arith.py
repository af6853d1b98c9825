"""Arith and Fish: the sites train one after another, each from where the last one stopped.

From "Balanced Direction from Multifarious Choices: Arithmetic Meta-Learning for Domain
Generalization" (CVPR 2025). Running its stages as a federation's sites is our own reading.
"""

import math

import numpy as np
import torch

from scope_flwr import wire
from scope_flwr.algorithms import Arrays
from scope_flwr.algorithms.arith import arithmetic_direction, uniform_direction
from scope_flwr.protocol.common import TrainRequest, UnsummedUpdate
from scope_flwr.protocol.message import Exchange
from scope_flwr.seeding import derive_rng
from scope_flwr.strategies.context import Record, RunContext
from scope_flwr.strategies.fedavg import FedAvgStrategy, models_of
from scope_flwr.strategies.replies import Reply
from scope_flwr.strategies.stages import Training
from scope_flwr.training.server_optimizer import ServerOptimizer
from scope_flwr.wire import Packet, Step


class Chain(Training):
    """Each part of a round is one site's turn, in an order that the round draws."""

    def participants(self, step: Step) -> list[str]:
        sites = self.server.round_sites(step.round)
        order = derive_rng(self.server.settings.seed, "order", step.round).permutation(len(sites))
        return [sites[order[step.part]]]

    def needed(self, step: Step) -> int:
        """A site may be skipped for as long as the round can still reach its quorum."""
        sites = len(self.server.round_sites(step.round))
        without_it = self.server.memory.fields.get("stages", 0) + sites - step.part - 1
        return int(without_it < self.server.quorum(sites))


class ArithStrategy(FedAvgStrategy):
    """Passes the model along a chain of sites, and then takes one outer step."""

    training = Exchange(wire.TRAIN, TrainRequest, UnsummedUpdate)

    def __init__(self, context: RunContext, record: Record) -> None:
        super().__init__(context, record)
        self.add_stage(Chain(self, self.training))

    def round_steps(self, number: int) -> list[Step]:
        return [Step(wire.TRAIN, number, part) for part in range(len(self.round_sites(number)))]

    def ask(self, step: Step, site: str) -> Packet:
        start = self.model_for(self.latest, site)
        request = TrainRequest(model=self.memory.sections.get("last", start), steps=self._steps)
        if "last" in self.memory.sections and self.scores_now(step):
            request.scored = start
        return request

    def learn(self, step: Step, replies: list[Reply]) -> None:
        arrays, fields = self.memory.sections, self.memory.fields
        for end in models_of(replies):
            total = arrays.get("sum", dict.fromkeys(end, np.float64(0)))
            arrays["sum"] = {name: total[name] + end[name].astype(np.float64) for name in end}
            arrays["last"], fields["stages"] = end, fields.get("stages", 0) + 1
        if step.part == len(self.round_sites(step.round)) - 1:
            stages = fields.pop("stages")
            mean = {name: total / stages for name, total in arrays.pop("sum").items()}
            self.advance(step.round, {"model": self._outer_step(mean, arrays.pop("last"), stages)})

    def direction(
        self, start: np.ndarray, mean: np.ndarray, last: np.ndarray, stages: int
    ) -> np.ndarray:
        """Return one array's outer gradient, from its start, mean end point and last end point."""
        return arithmetic_direction(start, mean, stages)

    @property
    def _steps(self) -> int:
        """The same at every site, whatever its size: by default, the mean site's."""
        images = math.ceil(sum(self.context.sites.values()) / len(self.context.sites))
        return self.settings.round_steps(images, len(self.context.classes))

    def _outer_step(self, mean: Arrays, last: Arrays, stages: int) -> Arrays:
        settings, start = self.settings, self.shared_part(self.latest)
        parameters = {
            name: torch.tensor(start[name]) for name, _ in self.network.named_parameters()
        }
        adam = settings.outer_optimizer == "adam"
        optimizer = ServerOptimizer(
            parameters,
            self.memory.sections.get("optimizer", {}),
            settings.outer_optimizer,
            settings.outer_lr or (stages + 1) / 2,
            momentum=0.9 if adam else 0,
        )
        optimizer.follow(
            {n: self.direction(start[n], mean[n], last[n], stages) for n in parameters}
        )
        self.memory.sections["optimizer"] = optimizer.state()
        # Batch normalisation's statistics have no gradient, and take the end points' mean.
        buffers = {name: array.astype(np.float32) for name, array in mean.items()}
        return buffers | {name: tensor.numpy() for name, tensor in parameters.items()}


class FishStrategy(ArithStrategy):
    """Arith with equal weights, whose outer step heads for the chain's last end point."""

    def direction(
        self, start: np.ndarray, mean: np.ndarray, last: np.ndarray, stages: int
    ) -> np.ndarray:
        return uniform_direction(start, last, stages)
