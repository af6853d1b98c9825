"""DP-SGD (Abadi et al., 2016): Poisson sampling, a clip for each image or group, and noise."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from scipy.stats import binom
from torch import Tensor

from scope_flwr.models.network import seeded
from scope_flwr.privacy import head, randomness
from scope_flwr.privacy.accounting import Release
from scope_flwr.training.augment import Augmentation
from scope_flwr.training.batches import Images
from scope_flwr.training.learner import Learner
from scope_flwr.training.loop import check_finite
from scope_flwr.training.optimizer import Optimizer
from scope_flwr.training.runtime import explain_out_of_memory

MOST_OF_A_GROUP = 8  # images in one pass


def head_chunks(
    learner: Learner, images: Images, units: Sequence[np.ndarray]
) -> Iterator[head.Chunk]:
    """Yield the features, labels and weights that the private head is solved from.

    `units` lists the indices of each image or group. A group weighs as much as one image.
    """
    weights = np.zeros(len(images))
    for unit in units:
        weights[unit] = 1 / len(unit)
    size = learner.task.chunk
    for part in (slice(start, start + size) for start in range(0, len(images), size)):
        with learner.as_at_setup():
            features = learner.features(images.some(part)).cpu().numpy()
        yield head.Chunk(features, images.labels[part], weights[part])


class PrivateTraining:
    """One round. Each image or group gets a pass of its own, so none enters another's gradient.

    Every pass has the same number of images, which follows from the site's public counts. So its
    time does not tell which group was drawn.
    """

    def __init__(
        self, learner: Learner, images: Images, units: Sequence[np.ndarray], log_prior: Tensor
    ) -> None:
        self._learner, self._images, self._units, self._prior = learner, images, units, log_prior
        self._parameters = list(learner.network.parameters())
        self._rng = randomness.unknown_rng()
        self._pass_size = min(round(len(images) / len(units)), MOST_OF_A_GROUP)
        self._passes = 0
        # It is not shown the images, or each would have a say in how the others are augmented.
        self._augmentation = Augmentation.of(learner.settings)

    def train(self, release: Release, number: int) -> None:
        """Take the noisy steps of round `number` that `release` accounts for."""
        settings, network = self._learner.settings, self._learner.network
        optimizer, received = (
            Optimizer.of(network, settings, release.steps),
            self._flat(self._parameters).detach(),
        )
        pull = settings.prox_mu if "prox_mu" in settings.traits.reads else 0
        network.train()
        try:
            with (
                seeded(int(self._rng.integers(2**62))),  # the routers' noise
                explain_out_of_memory(""),
            ):
                for step in range(release.steps):
                    with network.with_trunk(self._rng.random() >= settings.private_dropout):
                        mean = self.noisy_mean(release)
                    mean += pull * (self._flat(self._parameters).detach() - received)  # FedProx's
                    done = (number - 1 + step / release.steps) / settings.comm
                    optimizer.step(list(self._shaped(mean)), done)
        finally:
            network.eval()
        check_finite(0, network.tensors(), f"lr (now {settings.lr:g})")

    def even_out(self, release: Release) -> None:
        """After `train`, make idle passes up to a number that a round passes with the chance δ.

        The round's length would otherwise tell how many units were drawn, and the accountant
        takes that to be secret.
        """
        settings, network, units = self._learner.settings, self._learner.network, len(self._units)
        most = int(binom.isf(settings.dp_delta, release.steps * units, release.rate))
        network.train()
        try:
            with seeded(0):
                for index in self._rng.integers(units, size=max(most - self._passes, 0)):
                    with network.with_trunk(self._rng.random() >= settings.private_dropout):
                        self.clipped_sum(np.array([index]))
        finally:
            network.eval()

    def noisy_mean(self, release: Release) -> Tensor:
        """Draw a batch, and return its clipped gradients' mean with noise, as one flat vector."""
        total = self.clipped_sum(randomness.poisson_sample(len(self._units), release.rate))
        noise = total.new_tensor(randomness.gaussian(tuple(total.shape)))
        total += release.noise * self._learner.settings.dp_clip * noise
        # By the expected number, for the drawn one depends on who is there.
        return (total / (release.rate * len(self._units))).float()

    def clipped_sum(self, drawn: np.ndarray) -> Tensor:
        """Add up the gradients of the drawn units, each clipped to the length `dp_clip`."""
        clip = self._learner.settings.dp_clip
        total = torch.zeros_like(self._flat(self._parameters), dtype=torch.float64)
        for index in drawn:
            gradient = self._gradient(self._units[index])
            scaled = gradient * (clip / gradient.norm().clamp_min(clip))
            total += scaled.nan_to_num(0, 0, 0)  # an error would tell of this image
        return total

    def _gradient(self, unit: np.ndarray) -> Tensor:
        """Of a fresh sample of the unit's images. A small group's come more than once."""
        learner, part = self._learner, np.resize(self._rng.permutation(unit), self._pass_size)
        draws = self._augmentation.draw(len(part), self._rng)
        raw = self._images.drawn(part, learner.settings.train_views, self._rng)
        inputs = (raw, draws, self._images.labels[part])
        pixels, labels = self._augmentation(
            *(torch.from_numpy(a).to(learner.device) for a in inputs)
        )
        losses = learner.supervised(learner.encode(pixels), labels, self._prior)
        loss = torch.stack(list(losses.values())).sum()
        gradients = torch.autograd.grad(loss, self._parameters, materialize_grads=True)
        self._passes += 1
        return self._flat(gradients).double()

    def _flat(self, tensors: Sequence[Tensor]) -> Tensor:
        return torch.cat([tensor.reshape(-1) for tensor in tensors])

    def _shaped(self, flat: Tensor) -> Iterator[Tensor]:
        parts = flat.split([parameter.numel() for parameter in self._parameters])
        return (part.view_as(like) for part, like in zip(parts, self._parameters, strict=True))
