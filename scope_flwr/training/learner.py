"""Train and run a `Network`, at a site or on a server."""

import functools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from scope_flwr.algorithms import Arrays, ridge
from scope_flwr.algorithms.scores import tally
from scope_flwr.config import Settings
from scope_flwr.errors import SharedError
from scope_flwr.models.encoders import AdapterEncoder
from scope_flwr.models.network import Network, seeded
from scope_flwr.seeding import derive_rng
from scope_flwr.training.augment import Augmentation, augment
from scope_flwr.training.batches import Images, in_order, prefetch, round_batches
from scope_flwr.training.optimizer import Optimizer, expert_scales
from scope_flwr.training.runtime import choose_runtime, explain_out_of_memory

Losses = dict[str, Tensor]
# Given a batch's pixels and labels, yields the losses of each of its steps. A step lowers the sum.
Objective = Callable[[Tensor, Tensor], Iterator[Losses]]


class Learner:
    def __init__(self, settings: Settings, classes: int, backbone: Any) -> None:
        self.settings, self.classes = settings, classes
        self.runtime = choose_runtime(settings.device, settings.precision)
        self.device = self.runtime.device
        self.network = Network(settings, classes, backbone).to(self.device).eval()

    def encode(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        with self.runtime.autocast():
            return self.network.encoder(pixels)

    def supervised(self, images: Images) -> Callable[[Tensor, Tensor], tuple[Tensor, Losses]]:
        """A function that gives a batch's features and its ordinary losses."""
        counts = np.bincount(images.labels, minlength=self.classes) * self.settings.balanced_loss
        log_prior = torch.tensor(np.log1p(counts), dtype=torch.float32, device=self.device)

        def losses(pixels: Tensor, labels: Tensor) -> tuple[Tensor, Losses]:
            features, balance = self.encode(pixels)
            cross_entropy = F.cross_entropy(self.network.head(features) + log_prior, labels)
            return features, {"cross_entropy": cross_entropy, "balance": balance}

        return losses

    def train(
        self,
        images: Images,
        objective: Objective,
        *,
        epochs: int,
        steps: int | None,
        progress: tuple[float, float],
        name: tuple[int | str, ...],
    ) -> dict[str, float]:
        """Take `steps` batches, or else `epochs` passes. Return the mean losses.

        `progress` is the stretch of the rate's schedule that this covers, and `name` seeds it.
        """
        settings, network = self.settings, self.network
        rng, augmentation = derive_rng(settings.seed, *name), Augmentation.of(settings)
        batches = round_batches(len(images), settings.batch_size, epochs, steps, rng)
        parameters = dict(network.named_parameters())
        optimizer = Optimizer(parameters, settings, self._rate_scales(parameters))

        def read(batch: np.ndarray) -> list[np.ndarray]:
            return [images.read(batch), augmentation.draw(len(batch), rng), images.labels[batch]]

        totals: Losses = {}
        network.train_on(batches.shape[1])
        try:
            with seeded(settings.seed, *name), explain_out_of_memory("batch_size"):
                for index, (raw, draws, labels) in enumerate(prefetch(batches, read, self.device)):
                    done = progress[0] + (progress[1] - progress[0]) * index / len(batches)
                    for losses in objective(augment(raw, draws), labels):
                        loss = torch.stack(list(losses.values())).sum()
                        optimizer.lower(loss, done)
                        for key, value in (losses | {"loss": loss}).items():
                            totals[key] = totals.get(key, 0) + value.detach()
        finally:
            network.eval()
        means = {key: total.item() / len(batches) for key, total in totals.items()}
        check_finite(means["loss"], network.tensors(), f"lr (now {settings.lr:g})")
        return means

    @torch.no_grad()
    def features(self, images: Images) -> Tensor:
        """Of the unaugmented images, in evaluation mode."""
        with explain_out_of_memory("test_batch_size"):
            batches = in_order(images, self.settings.test_batch_size, self.device)
            parts = [self.encode(pixels)[0] for pixels in batches]
        return torch.cat(parts) if parts else torch.zeros(0, self.network.width, device=self.device)

    @torch.no_grad()
    def probabilities(self, features: Tensor) -> np.ndarray:
        return self.network.probabilities(features).cpu().numpy()

    def score(self, images: Images) -> np.ndarray:
        predicted = self.probabilities(self.features(images)).argmax(axis=1)
        return tally(images.labels, predicted, self.classes)

    def head_statistics(self, images: Images, class_weights: np.ndarray) -> Arrays:
        return ridge.statistics(self.features(images).cpu().numpy(), images.labels, class_weights)

    def _rate_scales(self, parameters: Mapping[str, Tensor]) -> dict[str, float]:
        scales = {n: self.settings.head_lr_scale for n in parameters if n.startswith("head.")}
        encoder = self.network.encoder
        if isinstance(encoder, AdapterEncoder) and self.settings.relative_lr:
            for name, scale in expert_scales(encoder.vit).items():
                scales[f"encoder.adapters.{encoder.key(name)}"] = scale
        return scales


def check_finite(loss: float, tensors: Mapping[str, Tensor], rate: str) -> None:
    if not (np.isfinite(loss) and all(own.isfinite().all() for own in tensors.values())):
        raise SharedError(f"The loss or a weight became NaN or infinite. Lower {rate}.")


def shared_learner(settings: Settings, classes: int, backbone: Any) -> Learner:
    """Clients take turns with this one, so each must load all its values before using it."""
    return _cached(replace(settings, output_dir=None), classes, backbone)


_cached = functools.lru_cache(maxsize=1)(Learner)
