"""DualAdapt's client. It has no labels, and runs the extractor forward only, once an image."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from scope_flwr.algorithms import Arrays, mixtures
from scope_flwr.clients.base import Site
from scope_flwr.clients.fedavg import FedAvgClient
from scope_flwr.config import Settings
from scope_flwr.models.network import seeded
from scope_flwr.protocol import dualadapt
from scope_flwr.seeding import derive_rng, derive_seed
from scope_flwr.training.batches import round_batches
from scope_flwr.training.loop import check_finite
from scope_flwr.training.losses import local_head_loss
from scope_flwr.wire import Step

NUDGE = 1e-3


class DualAdaptClient(FedAvgClient):
    training = dualadapt.TRAIN

    def __init__(self, settings: Settings, site: Site, backbone: Any) -> None:
        super().__init__(settings, site, backbone)
        self.private = "local_head"

    def work(self, step: Step, request: dualadapt.Broadcast, reply: dualadapt.LocalHead) -> None:
        settings = self.settings
        self.reset_local_head(request.model)
        with self.timed("training", reply):
            features = self.learner.features(self.site.train)
            density = None
            if settings.mixture_weighting:
                points = mixtures.reduced(features.cpu().numpy(), request.reduction)
                density = mixtures.log_density(points, request.source_mixture)
                components = settings.mixture_components or 2 * len(self.site.classes)
                reply.mixture = mixtures.fit_mixture(
                    points, components, settings.mixture_covariance, derive_seed(*self._name(step))
                )
            loss = self.fit_local_head(step, features, density, settings.self_training_weight)
        self.keep_private(step.round)
        reply.model = self.network.arrays(self.network.part(self.private))
        reply.losses = {"loss": loss}

    def reset_local_head(self, model: Arrays) -> None:
        """It starts from the global one in every round."""
        self.network.load({key: model[key] for key in self.network.part(self.private)})

    def fit_local_head(
        self, step: Step, features: Tensor, density: np.ndarray | None, self_training: float
    ) -> float:
        settings, local_head = self.settings, self.network.local_head
        assert local_head is not None
        with torch.no_grad(), seeded(*self._name(step)):
            global_logits = self.network.head(features)
            if not self_training:  # two equal heads give no gradient
                for weight in local_head.parameters():
                    weight.add_(torch.randn_like(weight), alpha=NUDGE)
        optimizer = torch.optim.SGD(local_head.parameters(), settings.client_lr)
        sizes = (len(features), settings.batch_size, settings.local_epochs, settings.local_steps)
        losses = []
        for batch in round_batches(*sizes, derive_rng(*self._name(step))):
            flat = np.zeros(len(batch))
            weights = mixtures.batch_weights(flat if density is None else density[batch])
            loss = local_head_loss(
                global_logits[batch],
                local_head(features[batch]),
                torch.tensor(weights, device=features.device),
                self_training,
            )
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.detach())
        mean = torch.stack(losses).mean().item()
        check_finite(mean, local_head.state_dict(), "client_lr")
        return mean

    def _name(self, step: Step) -> tuple[int, str, int, str]:
        return (self.settings.seed, "dualadapt", step.round, self.site.name)
