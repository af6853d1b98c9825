"""FedPall's server: global prototypes, then a global head and an amplifier on mixed features.

From "FedPall: Prototype-based Adversarial and Collaborative Learning for Federated Learning with
Feature Drift" (ICCV 2025), in the order of its authors' code. A round has two exchanges.
"""

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from scope_flwr import wire
from scope_flwr.algorithms import Arrays
from scope_flwr.algorithms.layout import Shapes
from scope_flwr.algorithms.prototypes import global_prototypes
from scope_flwr.models.network import Mlp, seeded
from scope_flwr.protocol import fedpall
from scope_flwr.seeding import derive_rng
from scope_flwr.strategies.context import Record, RunContext
from scope_flwr.strategies.fedavg import FedAvgStrategy
from scope_flwr.strategies.replies import Reply
from scope_flwr.strategies.stages import Stage
from scope_flwr.training.batches import round_batches
from scope_flwr.training.loop import check_finite
from scope_flwr.training.server_optimizer import ServerOptimizer
from scope_flwr.wire import Packet, Step


class Mixing(Stage):
    """The sites that have just trained send a mixed feature for each image."""

    exchange = fedpall.MIX
    server: "FedPallStrategy"

    def participants(self, step: Step) -> list[str]:
        return self.server.memory.fields["trained"]

    def needed(self, step: Step) -> int:
        return self.server.needed(Step(wire.TRAIN, step.round))

    def ask(self, step: Step, site: str) -> Packet:
        return fedpall.MixRequest(prototypes=self.server.memory.sections["prototypes"])

    def uploads(self, step: Step, site: str) -> dict[str, Shapes]:
        images = self.server.context.sites[site]
        return {"mixed": {"features": (images, self.server.network.width), "labels": (images,)}}

    def learn(self, step: Step, replies: list[Reply[fedpall.MixedFeatures]]) -> None:
        self.server.end_round(step.round, replies)


class FedPallStrategy(FedAvgStrategy):
    """Keeps no global model, but prototypes, a global head and an amplifier."""

    training = fedpall.TRAIN

    def __init__(self, context: RunContext, record: Record) -> None:
        super().__init__(context, record)
        self.add_stage(Mixing(self))
        settings = self.settings
        # Only what a loss will read is trained. With neither, no feature leaves a site.
        self._models: dict[str, Mlp] = {}
        if settings.global_head:
            assert isinstance(self.network.head, Mlp)
            self._models["head"] = self.network.head
        if settings.kl_weight:
            with seeded(settings.seed, "amplifier"):
                amplifier = Mlp(self.network.width, settings.head_width, len(context.sites), False)
            self._models["amplifier"] = amplifier.to(self.learner.device)
        self._start = {name: model.arrays() for name, model in self._models.items()}

    def round_steps(self, number: int) -> list[Step]:
        return [Step(wire.TRAIN, number), *([Step(wire.MIX, number)] if self._models else [])]

    def ask(self, step: Step, site: str) -> Packet:
        request = fedpall.FedPallRequest.of(Packet(self._start | self.latest.sections))
        if head := self._models.get("head"):
            request.head = {name: request.head[name] for name in head.of_layers(nn.Linear)}
        request.sites = len(self.context.sites)
        return request

    def uploads(self, step: Step, site: str) -> dict[str, Shapes]:
        classes, width = len(self.context.classes), self.network.width
        return {"prototypes": {"means": (classes, width)}, "counts": {"classes": (classes,)}}

    def learn(self, step: Step, replies: list[Reply[fedpall.Prototypes]]) -> None:
        means = [reply.packet.prototypes["means"] for reply in replies]
        counts = [reply.packet.counts["classes"] for reply in replies]
        self.memory.sections["prototypes"] = {"means": global_prototypes(means, counts)}
        self.memory.fields["trained"] = [reply.site for reply in replies]
        if not self._models:
            self.end_round(step.round, [])

    def end_round(self, number: int, replies: list[Reply[fedpall.MixedFeatures]]) -> None:
        """Train the global head on the mixed features' labels, and the amplifier on their sites."""
        sections, event = {"prototypes": self.memory.sections.pop("prototypes")}, {}
        if replies:
            sites = [list(self.context.sites).index(reply.site) for reply in replies]
            targets = {
                "head": np.concatenate([reply.packet.mixed["labels"] for reply in replies]),
                "amplifier": np.repeat(sites, [reply.count for reply in replies]),
            }
            features = np.concatenate([reply.packet.mixed["features"] for reply in replies])
            for name in self._models:
                inputs = torch.tensor(features), torch.tensor(targets[name], dtype=torch.long)
                sections[name], event[f"{name}_loss"] = self._fit(name, *inputs, number)
        self.advance(number, sections, event)

    def _fit(
        self, name: str, features: Tensor, targets: Tensor, number: int
    ) -> tuple[Arrays, float]:
        settings, model, device = self.settings, self._models[name], self.learner.device
        model.load((self._start | self.latest.sections)[name])
        state = self.memory.sections.get(f"optimizer/{name}", {})
        optimizer = ServerOptimizer.of(dict(model.named_parameters()), state, settings)
        rng = derive_rng(settings.seed, name, number)
        batches = round_batches(
            len(features), settings.batch_size, settings.server_epochs, None, rng
        )
        model.train_on(batches.shape[1])
        losses = []
        for batch in batches:
            loss = F.cross_entropy(model(features[batch].to(device)), targets[batch].to(device))
            optimizer.descend(loss)
            losses.append(loss.detach())
        mean = torch.stack(losses).mean().item()
        check_finite(mean, model.tensors(), "server_lr")
        self.memory.sections[f"optimizer/{name}"] = optimizer.state()
        return model.arrays(), mean
