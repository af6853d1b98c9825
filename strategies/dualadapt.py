"""DualAdapt's server: it moves its extractor to where the sites' heads agree with its own.

From "Federated Multi-Target Domain Adaptation" (WACV 2022). Its losses are reconstructed:
docs/dualadapt.md says how.
"""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor
from torch.func import functional_call

from scope_flwr import wire
from scope_flwr.algorithms import Arrays, mixtures
from scope_flwr.algorithms.layout import Shapes
from scope_flwr.seeding import derive_seed
from scope_flwr.strategies.base import Reply
from scope_flwr.strategies.fedavg import models_of
from scope_flwr.strategies.source_only import SourceOnlyStrategy
from scope_flwr.training.learner import Losses
from scope_flwr.training.losses import discrepancy
from scope_flwr.wire import Packet, Step


class DualAdaptStrategy(SourceOnlyStrategy):
    """A snapshot holds a model and the sites' heads that were fitted to that very model."""

    def participants(self, step: Step) -> list[str]:
        return self.round_sites(step.round) if step.kind == wire.TRAIN else list(self.task.sites)

    def prepare(self, step: Step) -> None:
        if step.kind != wire.TRAIN:
            return
        settings, sections = self.settings, self.latest.sections
        self._sites = [
            (self._tensors(sections[f"head/{i}"], "local_head."), sections.get(f"mixture/{i}"))
            for i in range(len(self.latest.sites))
        ]
        self._broadcast_encoder = self._tensors(self.latest.model, "encoder.")
        model, self._losses = self.train_on_source(step.round)
        # A site that has no head of its own gets the global one twice, which is no ensemble.
        model |= {
            name: model[name.removeprefix("local_")] for name in self.network.part("local_head")
        }
        self._broadcast = {"model": model}
        if settings.mixture_weighting:
            features = self.learner.features(self.task.source[0]).cpu().numpy()
            reduction = mixtures.fit_reduction(features, settings.pca_dim)
            self._broadcast["reduction"] = reduction
            self._broadcast["source_mixture"] = mixtures.fit_mixture(
                mixtures.reduced(features, reduction),
                self._components,
                settings.mixture_covariance,
                derive_seed(settings.seed, "source", step.round),
            )

    def ask(self, step: Step, site: str) -> Packet:
        return Packet(dict(self._broadcast))

    def uploads(self, step: Step, site: str) -> dict[str, Shapes]:
        shapes = {"model": self.network.shapes(self.network.part("local_head"))}
        if reduction := self._broadcast.get("reduction"):
            sizes = (self.task.sites[site], self._components, len(reduction["axes"]))
            shapes["mixture"] = mixtures.mixture_shapes(*sizes, self.settings.mixture_covariance)
        return shapes

    def refuse(self, step: Step, reply: Reply) -> str | None:
        mixture = reply.packet.sections.get("mixture")
        if mixture and not mixtures.is_density(mixture):
            return "its mixture's weights or covariances are those of no density"
        return super().refuse(step, reply)

    def learn(self, step: Step, replies: list[Reply]) -> None:
        sections = dict(self._broadcast)
        for index, (reply, head) in enumerate(zip(replies, models_of(replies), strict=True)):
            sections[f"head/{index}"] = head
            sections[f"mixture/{index}"] = reply.packet.sections.get("mixture", {})
        self.advance(step.round, sections, self._losses)
        self.validate()

    def before_source_step(self, pixels: Tensor) -> Iterator[Losses]:
        """L_align, on the source's images mixed in pairs. Only the extractor learns from it."""
        if not self._sites:
            return
        network = self.network
        mixed = (pixels + pixels[torch.randperm(len(pixels))]) / 2
        points = self._broadcast_points(mixed) if self.settings.mixture_weighting else None
        # With the stored statistics in place of the batch's, this step would shift and scale the
        # layers' outputs, which the source's loss cannot see and so never undoes.
        with network.keeping_statistics():
            features, _ = self.learner.encode(mixed)
        frozen = {name: own.detach() for name, own in network.head.named_parameters()}
        global_logits, parts = functional_call(network.head, frozen, features), []
        for head, mixture in self._sites:
            density = np.zeros(len(mixed))
            if points is not None and mixture:
                density = mixtures.log_density(points, mixture)
            weights = torch.tensor(mixtures.batch_weights(density), device=mixed.device)
            local_logits = functional_call(network.head, head, features)
            parts.append((weights * discrepancy(global_logits, local_logits)).mean())
        if features.requires_grad:  # not with adapter_blocks=none
            yield {"alignment": torch.stack(parts).mean()}

    @torch.no_grad()
    def _broadcast_points(self, pixels: Tensor) -> np.ndarray:
        """The sites fitted their mixtures in the space of the extractor that they were sent."""
        self.network.eval()
        with self.learner.runtime.autocast():
            features, _ = functional_call(self.network.encoder, self._broadcast_encoder, pixels)
        self.network.train_on(len(pixels))
        return mixtures.reduced(features.cpu().numpy(), self.latest.sections["reduction"])

    def _tensors(self, arrays: Arrays, prefix: str) -> dict[str, Tensor]:
        return {
            name.removeprefix(prefix): torch.tensor(array, device=self.learner.device)
            for name, array in arrays.items()
            if name.startswith(prefix)
        }

    @property
    def _components(self) -> int:
        return self.settings.mixture_components or 2 * len(self.task.classes)
