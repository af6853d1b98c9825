"""DualAdapt's server: it moves its extractor to where the sites' heads agree with its own.

From "Federated Multi-Target Domain Adaptation" (WACV 2022). Its losses are reconstructed:
docs/companions.md says how.
"""

import numpy as np
import torch
from torch import Tensor
from torch.func import functional_call

from scope_flwr.algorithms import Arrays, mixtures
from scope_flwr.algorithms.layout import Shapes
from scope_flwr.protocol import dualadapt
from scope_flwr.seeding import derive_seed
from scope_flwr.strategies.context import Record, RunContext
from scope_flwr.strategies.replies import Reply
from scope_flwr.strategies.source_only import SourceOnlyStrategy
from scope_flwr.training.batches import to_pixels
from scope_flwr.training.learner import Learner
from scope_flwr.training.losses import discrepancy
from scope_flwr.training.step import Batch, BatchLosses, Objective
from scope_flwr.wire import Packet, Step


class DualAdaptStrategy(SourceOnlyStrategy):
    """A snapshot holds a model and the sites' heads that were fitted to that very model."""

    training = dualadapt.TRAIN

    def __init__(self, context: RunContext, record: Record) -> None:
        super().__init__(context, record)
        # The sites fit their mixtures in the space of the extractor that they were sent.
        self._as_sent = Learner(self.settings, len(context.classes), context.backbone)

    def helpers(self, number: int) -> list[str]:
        return self.round_sites(number)

    def train_server(self, number: int) -> None:
        settings, sections = self.settings, self.latest.sections
        self._sites = [
            (self._tensors(sections[f"head/{i}"], "local_head."), sections.get(f"mixture/{i}"))
            for i in range(len(self.latest.sites))
        ]
        self._as_sent.network.load(self.latest.model)
        model, self._losses = self.train_on_source(number)
        self._broadcast = {"model": model}
        if settings.mixture_weighting:
            chunks = self.context.source[0].chunks(self.learner.task.chunk)
            parts = (self.learner.features(chunk).cpu().numpy() for chunk in chunks)
            features = np.concatenate(list(map(mixtures.some_rows, parts)))
            reduction = mixtures.fit_reduction(features, settings.pca_dim)
            self._broadcast["reduction"] = reduction
            self._broadcast["source_mixture"] = mixtures.fit_mixture(
                mixtures.reduced(features, reduction),
                self._components,
                settings.mixture_covariance,
                derive_seed(settings.seed, "source", number),
            )

    def ask(self, step: Step, site: str) -> Packet:
        return dualadapt.Broadcast.of(Packet(dict(self._broadcast)))

    def uploads(self, step: Step, site: str) -> dict[str, Shapes]:
        shapes = {"model": self.network.shapes(self.network.part("local_head"))}
        if reduction := self._broadcast.get("reduction"):
            rows = self.context.sites[site] * (mixtures.CELLS if self.settings.is_dense else 1)
            sizes = (rows, self._components, len(reduction["axes"]))
            shapes["mixture"] = mixtures.mixture_shapes(*sizes, self.settings.mixture_covariance)
        return shapes

    def learn(self, step: Step, replies: list[Reply[dualadapt.LocalHead]]) -> None:
        sections = dict(self._broadcast)
        for index, reply in enumerate(replies):
            sections[f"head/{index}"] = reply.packet.model
            sections[f"mixture/{index}"] = reply.packet.mixture
        self.advance(step.round, sections, self._losses)
        self.validate()

    def before_source_step(self) -> list[Objective]:
        learns = any(tensor.requires_grad for tensor in self.network.encoder.parameters())
        return [self.alignment] if self._sites and learns else []  # not with adapter_blocks=none

    def alignment(self, batch: Batch) -> BatchLosses:
        """L_align, on the source's images mixed in pairs. Only the extractor learns from it."""
        pixels = batch.pixels
        mixed = (pixels + pixels[torch.randperm(len(pixels))]) / 2
        points = self._broadcast_points(mixed) if self.settings.mixture_weighting else None
        features, parts = self._features(mixed), []
        for head, mixture in self._sites:
            density = np.zeros(features.shape[:-1].numel())
            if points is not None and mixture:
                density = mixtures.log_density(points, mixture)
            weights = torch.tensor(mixtures.batch_weights(density), device=mixed.device)
            parts.append((weights * self._discrepancy(features, head)).mean())
        return BatchLosses({"alignment": torch.stack(parts).mean()})

    def _features(self, pixels: Tensor) -> Tensor:
        # With the stored statistics in place of the batch's, this step would shift and scale the
        # layers' outputs, which the source's loss cannot see and so never undoes.
        with self.network.keeping_statistics():
            return self.learner.encode(pixels).features

    def _discrepancy(self, features: Tensor, local_head: dict[str, Tensor]) -> Tensor:
        head = self.network.head
        frozen = {name: tensor.detach() for name, tensor in head.named_parameters()}
        with self.network.keeping_statistics():
            logits = [functional_call(head, one, features) for one in (frozen, local_head)]
        return discrepancy(*logits)

    @torch.no_grad()
    def _broadcast_points(self, pixels: Tensor) -> np.ndarray:
        features = self._as_sent.encode(pixels).features
        return mixtures.reduced(features.cpu().numpy(), self.latest.sections["reduction"])

    def _tensors(self, arrays: Arrays, prefix: str) -> dict[str, Tensor]:
        return {
            name.removeprefix(prefix): torch.tensor(array, device=self.learner.device)
            for name, array in arrays.items()
            if name.startswith(prefix)
        }

    @property
    def _components(self) -> int:
        return self.settings.mixture_components or 2 * len(self.context.classes)


class OracleStrategy(DualAdaptStrategy):
    """It aligns on each site's real images, to show the most that mixed ones could give."""

    def alignment(self, batch: Batch) -> BatchLosses:
        images = dict(zip(self.context.sites, self.context.source[2:], strict=True))
        parts = []
        for site, (head, _) in zip(self.latest.sites, self._sites, strict=True):
            drawn = torch.randperm(len(images[site]))[: len(batch.pixels)].numpy()
            pixels = to_pixels(torch.from_numpy(images[site].read(drawn)).to(self.learner.device))
            parts.append(self._discrepancy(self._features(pixels), head).mean())
        return BatchLosses({"alignment": torch.stack(parts).mean()})
