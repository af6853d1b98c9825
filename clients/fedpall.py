"""FedPall's client. Its encoder and head stay here; prototypes and mixed features go up."""

import numpy as np
import torch
from torch import Tensor

from scope_flwr.algorithms.prototypes import class_means, draw_mixing, mixed_features
from scope_flwr.clients.base import Handler
from scope_flwr.clients.fedavg import FedAvgClient
from scope_flwr.models.network import Mlp
from scope_flwr.privacy.randomness import unknown_rng
from scope_flwr.protocol import fedpall
from scope_flwr.protocol.message import Exchange
from scope_flwr.seeding import derive_rng
from scope_flwr.training.learner import Losses
from scope_flwr.training.losses import contrastive_loss, uniformity_loss
from scope_flwr.wire import Step


class FedPallClient(FedAvgClient):
    """Trains against the server's amplifier and prototypes, and then uploads mixed features."""

    training = fedpall.TRAIN
    uploads_by_image = True

    def handlers(self) -> dict[Exchange, Handler]:
        return super().handlers() | {fedpall.MIX: self.in_round(self._mix)}

    def work(self, step: Step, request: fedpall.FedPallRequest, reply: fedpall.Prototypes) -> None:
        self._receive(request)
        self.train(step, request, reply)
        features = self.learner.features(self.site.train).cpu().numpy()
        # The features are kept too, so that the round's second exchange needs no pass.
        self.site.state.save(step.round, self.network.arrays() | {"features": features})
        means = class_means(features, self.site.train.labels, len(self.site.classes))
        reply.prototypes = {"means": means}
        reply.counts = {"classes": self.learner.count(self.site.train).astype(np.float32)}

    def further_losses(self, features: Tensor, labels: Tensor) -> Losses:
        settings, losses = self.settings, {}
        if self._amplifier:
            losses["uniformity"] = settings.kl_weight * uniformity_loss(self._amplifier(features))
        if self._prototypes is not None and settings.nce_weight:
            contrastive = contrastive_loss(features, labels, self._prototypes, settings.nce_temp)
            losses["contrastive"] = settings.nce_weight * contrastive
        return losses

    def _receive(self, request: fedpall.FedPallRequest) -> None:
        device = self.learner.device
        # Only the global head's linear layers are sent: batch normalisation stays the site's own.
        self.network.load({f"head.{name}": array for name, array in request.head.items()})
        self._amplifier: Mlp | None = None
        if request.amplifier:
            sizes = (self.network.width, self.settings.head_width, request.sites)
            self._amplifier = Mlp(*sizes, bias=False).to(device).eval().requires_grad_(False)
            self._amplifier.load(request.amplifier)
        means = request.prototypes.get("means")
        self._prototypes = None if means is None else torch.tensor(means, device=device)

    def _mix(self, step: Step, request: fedpall.MixRequest, reply: fedpall.MixedFeatures) -> None:
        settings, labels = self.settings, self.site.train.labels
        features, prototypes = (
            self.site.state.load(step.round)["features"],
            request.prototypes["means"],
        )
        rng = derive_rng(settings.seed, "mix", step.round, self.site.name)
        if settings.sites:  # the coordinator knows the seed, and could undo the mixing with it
            rng = unknown_rng()
        drawn = draw_mixing(
            features.shape, settings.mix_min, settings.mask_keep, settings.mask_per, rng
        )
        mixed = mixed_features(features, prototypes[labels], *drawn)
        reply.mixed = {"features": mixed, "labels": labels.astype(np.float32)}
