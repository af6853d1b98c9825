"""How far the product's loss and gradients are from the float32 dense oracle's."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from benchmarks.workload import CLASSES, Workload
from scope_flwr.training.augment import Augmentation, augment
from tests.oracle import dense_loss


def measure(given: Mapping[str, Any]) -> dict[str, Any]:
    work = Workload.of(given)
    settings, device = work.settings, work.runtime.device
    batch = np.arange(settings.batch_size)
    drawn = Augmentation.of(settings).draw(len(batch), np.random.default_rng(0))
    arrays = work.images.read(batch), drawn, work.images.labels[batch]
    raw, draws, labels = (torch.tensor(array, device=device) for array in arrays)
    counts = np.bincount(work.images.labels, minlength=CLASSES)

    step = work.step()
    step.begin(counts, work.targets)
    step(raw, draws, labels, True)  # compiles and captures
    torch.manual_seed(0)  # the same router noise for both
    result = step(raw, draws, labels, True)

    exact = work.float32_model()
    targets = {name: torch.tensor(value, device=device) for name, value in work.targets.items()}
    pixels, prior = augment(raw, draws), torch.tensor(counts, device=device)
    torch.manual_seed(0)
    loss = dense_loss(exact.backbone, exact.tensors, pixels, labels, settings, prior, targets)
    wanted, found = (
        torch.cat([gradient.flatten() for gradient in own if gradient is not None])
        for own in (torch.autograd.grad(loss, list(exact.trainable.values())), result.gradients)
    )
    return work.describe() | {
        "relative_loss_error": abs(result.losses[0] / loss - 1).item(),
        "relative_gradient_error": ((found - wanted).norm() / wanted.norm()).item(),
    }
