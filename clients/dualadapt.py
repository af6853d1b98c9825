"""DualAdapt's client. It has no labels, and runs the extractor forward only, once an image."""

from typing import Any

import numpy as np
import torch

from scope_flwr.algorithms import Arrays, mixtures
from scope_flwr.clients.fedavg import FedAvgClient
from scope_flwr.clients.site import Site
from scope_flwr.config import Settings
from scope_flwr.data.row_file import RowFile
from scope_flwr.models.network import seeded
from scope_flwr.protocol import dualadapt
from scope_flwr.seeding import derive_rng, derive_seed
from scope_flwr.training.batches import round_batches
from scope_flwr.training.loop import check_finite
from scope_flwr.training.losses import local_head_loss
from scope_flwr.wire import Step

NUDGE = 1e-3


class DualAdaptClient(FedAvgClient):
    """Fits a local head and a density to the site's unlabelled features, and uploads both."""

    training = dualadapt.TRAIN

    def __init__(self, settings: Settings, site: Site, backbone: Any) -> None:
        super().__init__(settings, site, backbone)
        self.private = "local_head"

    def work(self, step: Step, request: dualadapt.Broadcast, reply: dualadapt.LocalHead) -> None:
        settings = self.settings
        self.reset_local_head(request.model)
        with self.timed("training", reply):
            features, density = self.all_features(), None
            if settings.mixture_weighting:
                size, every = self.learner.task.chunk, np.arange(len(features))
                densities, points = [], []
                for chunk in (features[every[start : start + size]] for start in every[::size]):
                    rows = mixtures.reduced(chunk, request.reduction)
                    densities.append(mixtures.log_density(rows, request.source_mixture))
                    points.append(mixtures.reduced(mixtures.some_rows(chunk), request.reduction))
                density = np.concatenate(densities).reshape(len(features), -1)
                components = settings.mixture_components or 2 * len(self.site.classes)
                reply.mixture = mixtures.fit_mixture(
                    np.concatenate(points),
                    components,
                    settings.mixture_covariance,
                    derive_seed(*self._name(step)),
                )
            loss = self.fit_local_head(step, features, density, settings.self_training_weight)
        self.keep_private(step.round)
        reply.model = self.network.arrays(self.network.part(self.private))
        reply.losses = {"loss": loss}

    def all_features(self) -> RowFile:
        """Return every training image's features on disk, since a map can outgrow its image."""
        features = RowFile()
        for chunk in self.site.train.chunks(self.learner.task.chunk):
            features.extend(self.learner.features(chunk).cpu().numpy())
        return features

    def reset_local_head(self, model: Arrays) -> None:
        """Load the local head from the server's model, from which it starts in every round."""
        self.network.load({key: model[key] for key in self.network.part(self.private)})

    def fit_local_head(
        self, step: Step, features: RowFile, density: np.ndarray | None, self_training: float
    ) -> float:
        """Train the local head to disagree with the global one, and return the mean loss.

        Args:
            step: The exchange, from which the batches are drawn.
            features: Those of `all_features`.
            density: Each feature's log density under the source's mixture, or None for no weights.
            self_training: The weight of the loss on the global head's own answers.
        """
        settings, local_head = self.settings, self.network.local_head
        assert local_head is not None
        with torch.no_grad(), seeded(*self._name(step)):
            if not self_training:  # two equal heads give no gradient
                for weight in local_head.parameters():
                    weight.add_(torch.randn_like(weight), alpha=NUDGE)
        optimizer = torch.optim.SGD(local_head.parameters(), settings.client_lr)
        steps = settings.round_steps(len(features), len(self.site.classes))
        sizes = (len(features), settings.batch_size, 1, steps)
        losses = []
        for batch in round_batches(*sizes, derive_rng(*self._name(step))):
            inputs = torch.from_numpy(features[batch]).to(self.learner.device)
            with torch.no_grad():
                global_logits = self.network.head(inputs)
            flat = np.zeros(inputs.shape[:-1].numel())
            weights = mixtures.batch_weights(flat if density is None else density[batch].ravel())
            loss = local_head_loss(
                global_logits, local_head(inputs), inputs.new_tensor(weights), self_training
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
