"""The local training loop of every method."""

from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from scope_flwr import activity
from scope_flwr.errors import SharedError
from scope_flwr.models.network import seeded
from scope_flwr.training.augment import Augmentation
from scope_flwr.training.batches import Images, prefetch
from scope_flwr.training.course import RoundSchedule, Span
from scope_flwr.training.learner import Learner, Losses
from scope_flwr.training.moments import Moments
from scope_flwr.training.optimizer import Optimizer
from scope_flwr.training.runtime import explain_out_of_memory
from scope_flwr.training.step import FastPath, Objective, TrainStep


@dataclass
class Seen:
    """What the steps of one span saw.

    Attributes:
        losses: The mean of each term, and under "loss" that of their sum.
        moments: The moments of a ViT's shared blocks.
        served: The tokens that each expert took, as shared adapters × experts.
    """

    losses: dict[str, float] = field(default_factory=dict)
    moments: Moments = field(default_factory=Moments)
    served: Tensor | None = None


def train(
    learner: Learner,
    images: Images,
    objectives: Sequence[Objective],
    course: RoundSchedule,
    fast: FastPath,
) -> Seen:
    """Train the learner's network in place, and return what the last span saw.

    Each batch takes one step down each of `objectives`, in turn.
    """
    settings, network = learner.settings, learner.network
    optimizer = Optimizer.of(network, settings, course.steps)
    augmentation = Augmentation.of(settings, images)
    steps = [
        TrainStep(learner, objective, fast.over(course.steps), augmentation)
        for objective in objectives
    ]
    network.train_on(course.spans[0].batches.shape[1])
    try:
        with (
            seeded(settings.seed, *course.name),
            explain_out_of_memory("batch_size"),
            network.frozen.thinned(course.token_keep) if course.token_keep < 1 else nullcontext(),
            activity.doing("training", course.steps) as progress,
        ):
            for span in course.spans:
                seen = _train_span(learner, images, augmentation, steps, optimizer, span, progress)
                check_finite(seen.losses["loss"], network.tensors(), f"lr (now {settings.lr:g})")
    finally:
        network.eval()
    return seen


def _train_span(
    learner: Learner,
    images: Images,
    augmentation: Augmentation,
    steps: list[TrainStep],
    optimizer: Optimizer,
    span: Span,
    progress: activity.Progress,
) -> Seen:
    used, stored = np.unique(span.batches), None
    if learner.only_pools and images.file and images.views:
        stored = learner.view_features(images.some(used)).cpu().numpy()

    def read(batch: np.ndarray) -> list[np.ndarray]:
        if stored is None:
            raw = images.drawn(batch, learner.settings.train_views, span.rng)
        else:
            raw = stored[np.searchsorted(used, batch)]
        return [raw, augmentation.draw(len(batch), span.rng), images.targets(batch)]

    seen = Seen()
    totals: Losses = {}
    for index, inputs in enumerate(prefetch(span.batches, read, learner.device)):
        for step in steps:
            result = step(*inputs, private=bool(span.with_private[index]))
            optimizer.step(result.gradients, float(span.progress[index]))
            for name, loss in result.losses.items():
                totals[name] = totals.get(name, 0) + loss
            if result.blocks is not None:
                seen.moments.add(result.blocks)
            if result.served is not None:
                seen.served = result.served + (0 if seen.served is None else seen.served)
        progress.done += 1
    seen.losses = {name: total.item() / len(span.batches) for name, total in totals.items()}
    return seen


def check_finite(loss: float, tensors: Mapping[str, Tensor], rate: str) -> None:
    """Raise if training has diverged. `rate` names the setting that the user should lower."""
    # Finite weights cannot overflow such a sum, and it is quicker than testing each of them.
    sums = torch.stack([tensor.sum(dtype=torch.float64) for tensor in tensors.values()])
    if not (np.isfinite(loss) and sums.isfinite().all()):
        raise SharedError(
            f"The loss or a weight became NaN or infinite. Lower {rate}, or a loss's weight."
        )
