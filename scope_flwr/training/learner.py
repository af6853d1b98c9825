"""A `Network` on its device: its ordinary losses, and the passes that train nothing."""

import functools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from scope_flwr import activity
from scope_flwr.algorithms import Arrays, centring, ridge
from scope_flwr.algorithms.scores import tally
from scope_flwr.config import VIT, Settings
from scope_flwr.models.adapter import balance_loss
from scope_flwr.models.encoding import Encoding
from scope_flwr.models.network import Network
from scope_flwr.training.batches import Images, in_order
from scope_flwr.training.frozen import FrozenFeatures
from scope_flwr.training.moments import Moments
from scope_flwr.training.runtime import choose_runtime, explain_out_of_memory

Losses = dict[str, Tensor]

CHUNK = 4096  # images a product: enough to be quick, and memory stays bounded
MEASURED_IMAGES = 256  # of a trained model's features, or else this many of each class:
MEASURED_A_CLASS = 8


class Learner:
    def __init__(self, settings: Settings, classes: int, backbone: Any) -> None:
        self.settings, self.classes = settings, classes
        self.runtime = choose_runtime(settings.device, settings.precision)
        self.device = self.runtime.device
        self.network = Network(settings, classes, backbone).to(self.device).eval()
        self.backbone = backbone

    def encode(self, pixels: Tensor) -> Encoding:
        with self.runtime.autocast():
            return self.network.encoder(pixels)

    def log_prior(self, images: Images) -> Tensor:
        """What the balanced loss adds to the logits."""
        counts = np.bincount(images.labels, minlength=self.classes) * self.settings.balanced_loss
        return torch.tensor(np.log1p(counts), dtype=torch.float32, device=self.device)

    def supervised(self, encoding: Encoding, labels: Tensor, log_prior: Tensor) -> Losses:
        """CE + λ_aux L_aux, where L_aux balances the experts' load."""
        features, loads = encoding.features, encoding.loads
        balance = features.new_zeros(()) if loads is None else balance_loss(loads)
        return {
            "cross_entropy": F.cross_entropy(self.network.head(features) + log_prior, labels),
            "balance": self.settings.aux_loss_weight * balance,
        }

    def encodings(self, images: Images) -> Iterator[Encoding]:
        """Of the unaugmented images, batch by batch."""
        with activity.doing("computing features", len(images)) as progress:
            for pixels in in_order(images, self.settings.test_batch_size, self.device):
                with torch.no_grad(), explain_out_of_memory("test_batch_size"):
                    encoding = self.encode(pixels)
                progress.done += len(pixels)
                yield encoding

    @property
    def is_bare(self) -> bool:
        """Whether its features are just now the frozen backbone's own."""
        return self.settings.network == VIT and self.network.vit.is_bare

    @functools.cached_property
    def _frozen(self) -> FrozenFeatures:
        return FrozenFeatures(self.settings, self.backbone, self.network.vit.layout, self.runtime)

    def features(self, images: Images) -> Tensor:
        if len(images) and images.file and self.is_bare:
            return self._frozen.of(images)
        parts = [encoding.features for encoding in self.encodings(images)]
        return torch.cat(parts) if parts else torch.zeros(0, self.network.width, device=self.device)

    def moments(self, images: Images) -> Arrays:
        """Of each shared block of a ViT."""
        moments = Moments()
        for encoding in self.encodings(images):
            assert encoding.blocks is not None
            moments.add(encoding.blocks)
        return moments.arrays()

    @torch.no_grad()
    def probabilities(self, features: Tensor) -> np.ndarray:
        return self.network.probabilities(features).cpu().numpy()

    def answers(self, images: Images) -> np.ndarray:
        return self.probabilities(self.features(images))

    def sample(self, images: Images, fewest_a_class: int = 1) -> tuple[np.ndarray, np.ndarray]:
        """The features and labels of enough training images to describe the loaded model."""
        a_class = max(MEASURED_A_CLASS, fewest_a_class)
        some = images.evenly(max(MEASURED_IMAGES, a_class * self.classes))
        return self.features(some).cpu().numpy(), some.labels

    def score(self, images: Images) -> np.ndarray:
        """The right answers for each class, and its images."""
        return tally(images.labels, self.answers(images).argmax(axis=1), self.classes)

    def class_sums(self, images: Images) -> Arrays:
        return self._summed(images, lambda z, y: centring.class_sums(z, y, self.classes))

    def head_statistics(
        self, images: Images, class_weights: np.ndarray, shift: np.ndarray | float = 0
    ) -> Arrays:
        """The sums for the closed-form head, of the features less `shift`."""
        with self.as_at_setup():
            return self._summed(images, lambda z, y: ridge.statistics(z - shift, y, class_weights))

    def as_at_setup(self) -> AbstractContextManager[None]:
        """SCOPE's model sets its head up without its adapters."""
        vit = self.network.vit
        return vit.using([] if self.settings.traits.model == "adapters" else vit.layout.slots)

    def _summed(self, images: Images, sums: Callable[[np.ndarray, np.ndarray], Arrays]) -> Arrays:
        total: Arrays = {}
        for start in range(0, len(images), CHUNK):
            chunk = images.some(slice(start, start + CHUNK))
            part = sums(self.features(chunk).cpu().numpy(), chunk.labels)
            total = {name: total.get(name, 0) + array for name, array in part.items()}
        return total


def shared_learner(settings: Settings, classes: int, backbone: Any) -> Learner:
    """Clients take turns with this one, so each must load all its values before using it."""
    return _cached(settings.replace(output_dir=None), classes, backbone)


_cached = functools.lru_cache(maxsize=1)(Learner)
