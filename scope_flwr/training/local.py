"""The local training loop: one client, one round."""

from dataclasses import dataclass

import numpy as np
import torch

from scope_flwr.algorithms import Arrays
from scope_flwr.config import Settings
from scope_flwr.errors import SharedError
from scope_flwr.models.network import seeded
from scope_flwr.seeding import derive_rng
from scope_flwr.training.augment import Augmentation
from scope_flwr.training.batches import Images, prefetch, round_batches
from scope_flwr.training.moments import Moments
from scope_flwr.training.optimizer import Optimizer
from scope_flwr.training.runtime import explain_out_of_memory
from scope_flwr.training.step import LOSS_NAMES, TrainStep


@dataclass(frozen=True)
class Epoch:
    """What one epoch saw."""

    losses: dict[str, float]
    moments: Arrays
    served: np.ndarray  # shared adapters × experts


def train_round(
    step: TrainStep,
    images: Images,
    settings: Settings,
    targets: Arrays | None,
    server_round: int,
    site: str,
) -> Epoch:
    """Train `step.model` in place and return the last epoch's record."""
    model = step.model
    counts = np.bincount(images.labels, minlength=model.layout.classes)
    step.begin(counts if settings.balanced_loss else None, targets)
    optimizer = Optimizer.of(model, settings)
    first = (server_round - 1) * settings.local_epochs
    # With local_steps, one longer or shorter stretch takes the place of all the epochs.
    epochs = 1 if settings.local_steps else settings.local_epochs
    with seeded(settings.seed, "router", server_round, site), explain_out_of_memory("batch_size"):
        for number in range(first, first + epochs):
            epoch = _train_epoch(step, optimizer, images, settings, number, site)
            finite = torch.stack([p.isfinite().all() for p in model.trainable.values()]).all()
            if not (finite and np.isfinite(epoch.losses["loss"])):
                raise SharedError(
                    f"The loss or a weight became NaN or infinite in round {server_round}. "
                    f"Lower lr (now {settings.lr:g}), or drift_lambda_mean and drift_lambda_var."
                )
    return epoch


def _train_epoch(
    step: TrainStep, optimizer: Optimizer, images: Images, settings: Settings, epoch: int, site: str
) -> Epoch:
    layout, device = step.model.layout, step.model.device
    rng = derive_rng(settings.seed, "epoch", epoch, site)
    batches = round_batches(len(images), settings.batch_size, 1, settings.local_steps, rng)
    span = settings.local_epochs if settings.local_steps else 1
    with_private = rng.random(len(batches)) >= settings.private_dropout
    augmentation = Augmentation.of(settings)

    def read(batch: np.ndarray) -> list[np.ndarray]:
        return [images.read(batch), augmentation.draw(len(batch), rng), images.labels[batch]]

    losses = torch.zeros(len(LOSS_NAMES), device=device)
    served = torch.zeros(len(layout.shared_slots), layout.experts, device=device)
    moments = Moments()
    for index, (raw, draws, labels) in enumerate(prefetch(batches, read, device)):
        result = step(raw, draws, labels, bool(with_private[index]) and bool(layout.private_slots))
        done = (epoch + span * index / len(batches)) / (settings.comm * settings.local_epochs)
        optimizer.step(result.gradients, done)
        losses += result.losses
        served += result.served
        moments.add(result.features)
    means = dict(zip(LOSS_NAMES, (losses / len(batches)).tolist(), strict=True))
    return Epoch(means, moments.arrays(), served.cpu().numpy())
