"""A method that uses each hook of release 0.1.0's docs/adding-a-method.md. Do not modernise it."""

import numpy as np

from scope_flwr import wire
from scope_flwr.algorithms.averaging import weighted_mean
from scope_flwr.clients.fedavg import FedAvgClient
from scope_flwr.models.network import seeded
from scope_flwr.seeding import derive_rng
from scope_flwr.strategies.base import Record, Reply, RunContext
from scope_flwr.strategies.fedavg import FedAvgStrategy, models_of
from scope_flwr.training.learner import Losses
from scope_flwr.wire import Packet, Step


class Strategy(FedAvgStrategy):
    def __init__(self, task: RunContext, record: Record):
        super().__init__(task, record)

    def round_steps(self, number):
        return [Step("census", number), Step(wire.TRAIN, number)]

    def participants(self, step):
        sites = super().participants(step)
        return sites if step.kind == wire.FINISH else [site for site in sites if site != "grey"]

    def needed(self, step):
        return 2

    def prepare(self, step):
        self.memory.fields["prepared"] = self.memory.fields.get("prepared", 0) + 1

    def ask(self, step, site):
        if step.kind == "census":
            return Packet({"noise": {"z": derive_rng(0, site).random(2, np.float32)}}, {"add": 1})
        return super().ask(step, site)

    def uploads(self, step, site):
        return (
            {"census": {"visits": (1,)}} if step.kind == "census" else super().uploads(step, site)
        )

    def refuse(self, step, reply: Reply):
        if step.kind not in wire.CLOSING and reply.site == "red":
            return "it is red"
        return super().refuse(step, reply)

    def learn(self, step, replies):
        if step.kind == "census":
            self.memory.sections["census"] = replies[0].packet.sections["census"]
            return
        mean = weighted_mean(models_of(replies), [reply.count for reply in replies])
        visits = 2 * int(self.memory.sections["census"]["visits"][0])
        event = {"prepared": self.memory.fields["prepared"], "visits": visits}
        self.advance(step.round, {"model": mean}, event)

    def model_for(self, snapshot, site):
        model = super().model_for(snapshot, site)
        return model | {"head.2.bias": model["head.2.bias"] + np.float32(site == "green")}


class Client(FedAvgClient):
    def work(self, step, request, reply):
        state = self.site.state
        if step.kind != "census":
            with seeded(self.settings.seed, "work", step.round):
                super().work(step, request, reply)
            return
        before = request.fields["trained"]
        visits = state.load(before)["visits"] if before else np.zeros(1, np.float32)
        reply.sections["census"] = {"visits": visits + request.fields["add"]}
        state.save(step.round, reply.sections["census"])

    def further_losses(self, features, labels) -> Losses:
        weights = sum(own.square().sum() for own in self.network.parameters())
        return {"shrink": self.settings.prox_mu * (features.square().mean() + weights)}
