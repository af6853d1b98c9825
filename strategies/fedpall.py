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
from scope_flwr.seeding import derive_rng
from scope_flwr.strategies.base import Record, Reply, Task
from scope_flwr.strategies.fedavg import FedAvgStrategy
from scope_flwr.training.batches import round_batches
from scope_flwr.training.learner import check_finite
from scope_flwr.training.server_optimizer import ServerOptimizer
from scope_flwr.wire import Packet, Step


class FedPallStrategy(FedAvgStrategy):
    def __init__(self, task: Task, record: Record) -> None:
        super().__init__(task, record)
        settings = self.settings
        # Only what a loss will read is trained. With neither, no feature leaves a site.
        self._models: dict[str, Mlp] = {}
        if settings.global_head:
            assert isinstance(self.network.head, Mlp)
            self._models["head"] = self.network.head
        if settings.kl_weight:
            with seeded(settings.seed, "amplifier"):
                amplifier = Mlp(self.network.width, settings.head_width, len(task.sites), False)
            self._models["amplifier"] = amplifier.to(self.learner.device)
        self._start = {name: model.arrays() for name, model in self._models.items()}

    def round_steps(self, number: int) -> list[Step]:
        return [Step(wire.TRAIN, number), *([Step(wire.MIX, number)] if self._models else [])]

    def participants(self, step: Step) -> list[str]:
        return (
            self.memory.fields["trained"] if step.kind == wire.MIX else super().participants(step)
        )

    def needed(self, step: Step) -> int:
        return super().needed(step._replace(kind=wire.TRAIN) if step.kind == wire.MIX else step)

    def ask(self, step: Step, site: str) -> Packet:
        if step.kind == wire.MIX:
            return Packet({"prototypes": self.memory.sections["prototypes"]})
        sections = self._start | self.latest.sections
        if head := self._models.get("head"):
            sections["head"] = {name: sections["head"][name] for name in head.of_layers(nn.Linear)}
        return Packet(sections, {"sites": len(self.task.sites)})

    def uploads(self, step: Step, site: str) -> dict[str, Shapes]:
        classes, width, images = len(self.task.classes), self.network.width, self.task.sites[site]
        if step.kind == wire.MIX:
            return {"mixed": {"features": (images, width), "labels": (images,)}}
        return {"prototypes": {"means": (classes, width)}, "counts": {"classes": (classes,)}}

    def refuse(self, step: Step, reply: Reply) -> str | None:
        mixed = reply.packet.sections.get("mixed")
        if mixed and not np.isin(mixed["labels"], range(len(self.task.classes))).all():
            return "it holds a label that is no class"
        return super().refuse(step, reply)

    def learn(self, step: Step, replies: list[Reply]) -> None:
        sent = [reply.packet.sections for reply in replies]
        if step.kind == wire.TRAIN:
            means = [own["prototypes"]["means"] for own in sent]
            counts = [own["counts"]["classes"] for own in sent]
            self.memory.sections["prototypes"] = {"means": global_prototypes(means, counts)}
            self.memory.fields["trained"] = [reply.site for reply in replies]
            if self._models:
                return
        sections, event = {"prototypes": self.memory.sections.pop("prototypes")}, {}
        if self._models:
            numbers = [list(self.task.sites).index(reply.site) for reply in replies]
            targets = {
                "head": np.concatenate([own["mixed"]["labels"] for own in sent]),
                "amplifier": np.repeat(numbers, [reply.count for reply in replies]),
            }
            features = np.concatenate([own["mixed"]["features"] for own in sent])
            for name in self._models:
                inputs = torch.tensor(features), torch.tensor(targets[name], dtype=torch.long)
                sections[name], event[f"{name}_loss"] = self._fit(name, *inputs, step.round)
        self.advance(step.round, sections, event)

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
            optimizer.lower(loss)
            losses.append(loss.detach())
        mean = torch.stack(losses).mean().item()
        check_finite(mean, model.tensors(), "server_lr")
        self.memory.sections[f"optimizer/{name}"] = optimizer.state()
        return model.arrays(), mean
