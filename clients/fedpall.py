"""FedPall's client. Its encoder and head stay here; prototypes and mixed features go up."""

import numpy as np
import torch
from torch import Tensor

from scope_flwr import wire
from scope_flwr.algorithms.prototypes import class_means, draw_mixing, mixed_features
from scope_flwr.clients.fedavg import FedAvgClient
from scope_flwr.models.network import Mlp
from scope_flwr.seeding import derive_rng
from scope_flwr.training.learner import Losses
from scope_flwr.training.losses import contrastive_loss, uniformity_loss
from scope_flwr.wire import Packet, Step


class FedPallClient(FedAvgClient):
    def work(self, step: Step, request: Packet, reply: Packet) -> None:
        if step.kind == wire.MIX:
            self._mix(step.round, request.sections["prototypes"]["means"], reply)
            return
        self._receive(request)
        self.train(step, request, reply)
        features = self.learner.features(self.site.train).cpu().numpy()
        # The features are kept too, so that the round's second exchange needs no pass.
        self.site.state.save(step.round, self.network.arrays() | {"features": features})
        means = class_means(features, self.site.train.labels, len(self.site.classes))
        reply.sections["prototypes"] = {"means": means}
        reply.sections["counts"] = {"classes": self.class_counts().astype(np.float32)}

    def further_losses(self, features: Tensor, labels: Tensor) -> Losses:
        settings, losses = self.settings, {}
        if self._amplifier:
            losses["uniformity"] = settings.kl_weight * uniformity_loss(self._amplifier(features))
        if self._prototypes is not None and settings.nce_weight:
            contrastive = contrastive_loss(features, labels, self._prototypes, settings.nce_temp)
            losses["contrastive"] = settings.nce_weight * contrastive
        return losses

    def _receive(self, request: Packet) -> None:
        sections, device = request.sections, self.learner.device
        # Only the global head's linear layers are sent: batch normalisation stays the site's own.
        self.network.load({f"head.{name}": own for name, own in sections.get("head", {}).items()})
        self._amplifier: Mlp | None = None
        if "amplifier" in sections:
            sizes = (self.network.width, self.settings.head_width, request.fields["sites"])
            self._amplifier = Mlp(*sizes, bias=False).to(device).eval().requires_grad_(False)
            self._amplifier.load(sections["amplifier"])
        means = sections.get("prototypes", {}).get("means")
        self._prototypes = None if means is None else torch.tensor(means, device=device)

    def _mix(self, number: int, prototypes: np.ndarray, reply: Packet) -> None:
        settings, labels = self.settings, self.site.train.labels
        features = self.site.state.load(number)["features"]
        rng = derive_rng(settings.seed, "mix", number, self.site.name)
        drawn = draw_mixing(
            features.shape, settings.mix_min, settings.mask_keep, settings.mask_per, rng
        )
        mixed = mixed_features(features, prototypes[labels], *drawn)
        reply.sections["mixed"] = {"features": mixed, "labels": labels.astype(np.float32)}
