"""How far the product's loss and gradients are from the float32 dense oracle's."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from benchmarks.workload import CLASSES, Workload
from scope_flwr.training.augment import Augmentation
from scope_flwr.training.batches import evened_counts
from scope_flwr.training.step import FastPath, TrainStep
from tests.oracle import dense_loss


def measure(given: Mapping[str, Any]) -> dict[str, Any]:
    work = Workload.of(given)
    settings, device = work.settings, work.runtime.device
    batch = np.arange(settings.batch_size)
    drawn = Augmentation.of(settings).draw(len(batch), np.random.default_rng(0))
    arrays = work.images.read(batch), drawn, work.images.labels[batch]
    raw, draws, labels = (torch.tensor(array, device=device) for array in arrays)
    counts = np.bincount(work.images.labels, minlength=CLASSES)
    counts = (evened_counts(counts) if settings.plans_steps else counts).astype(np.float32)

    client = work.client()
    client.network.train()
    step = TrainStep(client.learner, client.objective, FastPath.of(client.learner, 0))
    step(raw, draws, labels, private=True)  # compiles and captures
    torch.manual_seed(0)  # the same router noise for both
    result = step(raw, draws, labels, private=True)

    backbone, values, trained = work.dense_inputs()
    targets = work.on_device(work.targets)
    pixels, prior = (
        Augmentation.of(settings)(raw, draws, labels)[0],
        torch.tensor(counts, device=device),
    )
    torch.manual_seed(0)
    loss = dense_loss(backbone, values, pixels, labels, settings, prior, targets)
    wanted, found = (
        torch.cat([gradient.flatten() for gradient in gradients if gradient is not None])
        for gradients in (torch.autograd.grad(loss, trained), result.gradients)
    )
    return work.describe() | {
        "relative_loss_error": abs(result.losses["loss"] / loss - 1).item(),
        "relative_gradient_error": ((found - wanted).norm() / wanted.norm()).item(),
    }
