"""A `Network` on its device: its ordinary losses, and the passes that train nothing."""

import functools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from scope_flwr import activity
from scope_flwr.algorithms import Arrays, centring
from scope_flwr.algorithms.layout import HEAD_BIAS, HEAD_WEIGHT
from scope_flwr.config import VIT, Settings, extensions
from scope_flwr.config.groups.run import CLASSIFICATION
from scope_flwr.models.adapter import balance_loss
from scope_flwr.models.encoding import Encoding
from scope_flwr.models.network import Network
from scope_flwr.tasks import TASKS
from scope_flwr.training.batches import Images, evened_counts, in_order, to_pixels
from scope_flwr.training.frozen import FrozenFeatures
from scope_flwr.training.losses import TASK_LOSSES, smoothed
from scope_flwr.training.moments import Moments
from scope_flwr.training.runtime import choose_runtime, explain_out_of_memory, forget_backbone

Losses = dict[str, Tensor]

# A trained model is described by a quarter of a site's images, within these bounds.
FEWEST_MEASURED, MOST_MEASURED = 128, 1024
MEASURED_A_CLASS = 8
_SCANS_AT_ONCE = 256


class Learner:
    """A run's `Network` on its device, with its usual losses and the passes that train nothing.

    Args:
        settings: The run's settings.
        classes: The number of classes, findings or kinds of pixel.
        backbone: What `backbone_of` gives for the settings.
    """

    def __init__(self, settings: Settings, classes: int, backbone: Any) -> None:
        self.settings, self.classes, self.task = settings, classes, TASKS[settings.task]
        self.runtime = choose_runtime(settings.device, settings.precision)
        self.device = self.runtime.device
        self.network = Network(settings, classes, backbone).to(self.device).eval()
        self.backbone = backbone

    def encode(self, pixels: Tensor) -> Encoding:
        """Encode pixels in [0, 1], shaped as for `Network.encode`, in the run's precision."""
        with self.runtime.autocast():
            return self.network.encode(pixels)._replace(pixels=pixels)

    def log_prior(self, images: Images, evened: bool = False) -> Tensor:
        """Return what the balanced loss adds to the logits, for plain or `evened` batches."""
        counts = self.count(images) if self.settings.balanced_loss else np.zeros(self.classes)
        counts = evened_counts(counts) if evened and counts.any() else counts
        return torch.tensor(np.log1p(counts), dtype=torch.float32, device=self.device)

    def supervised(self, encoding: Encoding, labels: Tensor, log_prior: Tensor) -> Losses:
        """Return the task's losses and λ_aux L_aux, where L_aux balances the experts' load."""
        features, loads = encoding.features, encoding.loads
        balance = features.new_zeros(()) if loads is None else balance_loss(loads)
        (logits,) = self.network.logits(features, encoding.pixels, [self.network.head])
        logits = logits + log_prior if self.settings.balanced_loss else logits
        if self.settings.task == CLASSIFICATION and self.settings.label_smoothing:
            labels = smoothed(labels, log_prior, self.settings.label_smoothing)
        losses = TASK_LOSSES[self.settings.task](logits, labels)
        return losses | {"balance": self.settings.aux_loss_weight * balance}

    def encodings(self, images: Images) -> Iterator[Encoding]:
        """Encode the unaugmented images, batch by batch."""
        with activity.doing("computing features", len(images)) as progress:
            for pixels in in_order(images, self.settings.test_batch_size, self.device):
                with torch.no_grad(), explain_out_of_memory("test_batch_size"):
                    encoding = self.encode(pixels)
                progress.done += len(pixels)
                yield encoding

    @property
    def is_bare(self) -> bool:
        """Whether its features are just now the frozen backbone's own."""
        return self.settings.network == VIT and self.network.frozen.is_bare

    @functools.cached_property
    def _frozen(self) -> FrozenFeatures:
        return FrozenFeatures(
            self.settings, self.backbone, self.network.frozen.layout, self.runtime
        )

    def features(self, images: Images) -> Tensor:
        """Return the images' features on the device. The bare backbone's come from the cache."""
        if len(images) and images.file and self.is_bare and not self.settings.is_dense:
            if not images.views:
                return self._frozen.of(images)
            with torch.no_grad():
                chunks = map(self.view_features, images.chunks(_SCANS_AT_ONCE))
                return torch.cat([self.network.pooled(views) for views in chunks])
        parts = [encoding.features for encoding in self.encodings(images)]
        return torch.cat(parts) if parts else torch.zeros(0, self.network.width, device=self.device)

    @property
    def only_pools(self) -> bool:
        """Whether it trains nothing before the attention, and so can train on stored features."""
        is_frozen = self.settings.network == VIT and not self.network.frozen.layout.slots
        return is_frozen and self.settings.has_attention

    def view_features(self, scans: Images) -> Tensor:
        """Return the features of each view, as scans × views × width."""
        if scans.file and self.is_bare:
            return self._frozen.of(scans.each_view()).unflatten(0, (len(scans), -1))
        with torch.no_grad(), explain_out_of_memory("test_batch_size"):
            batches = in_order(scans, self.settings.test_batch_size, self.device)
            parts = [self.encode(pixels.flatten(0, 1)).features for pixels in batches]
        return torch.cat(parts).unflatten(0, (len(scans), -1))

    def moments(self, images: Images) -> Arrays:
        """Return the mean and variance of each shared block's summary of the images."""
        moments = Moments()
        for encoding in self.encodings(images):
            assert encoding.blocks is not None
            moments.add(encoding.blocks)
        return moments.arrays()

    @torch.no_grad()
    def probabilities(self, features: Tensor, raw: np.ndarray | None = None) -> np.ndarray:
        """Return the head's answers. To segment, `raw` must hold the images' bytes."""
        pixels = None if raw is None else to_pixels(torch.from_numpy(raw).to(self.device))
        return self.network.probabilities(features, pixels).cpu().numpy()

    def answers(self, images: Images) -> np.ndarray:
        """Return the loaded model's probabilities for the images."""
        return self.probabilities(
            self.features(images), images.read() if self.settings.is_dense else None
        )

    def count(self, images: Images) -> np.ndarray:
        """Count each class in the images, as the task counts them."""
        parts = (
            self.task.count(chunk.targets(), self.classes)
            for chunk in images.chunks(self.task.chunk)
        )
        return sum(parts, np.zeros(self.task.count_shape(self.classes)))

    def sample(self, images: Images, fewest_a_class: int = 1) -> Images:
        """Return enough of the images to describe a model. The classes take turns in them."""
        quarter = min(len(images) // 4, MOST_MEASURED)
        a_class = max(MEASURED_A_CLASS, fewest_a_class)
        return images.evenly(max(quarter, FEWEST_MEASURED, a_class * self.classes))

    def pooled_features(self, images: Images) -> np.ndarray:
        """Return the loaded model's features on the host, as images × width."""
        chunks = images.chunks(self.task.chunk)
        return np.concatenate([pooled(self.features(chunk).cpu().numpy()) for chunk in chunks])

    def score(self, images: Images) -> np.ndarray:
        """Return the task's tally of the loaded model's answers."""
        parts = (
            self.task.tally(chunk.targets(), self.answers(chunk))
            for chunk in images.chunks(self.task.chunk)
        )
        return sum(parts, np.zeros((2, self.classes), np.int64))

    def class_sums(self, images: Images) -> Arrays:
        """Return each class's number of images and sum of features, for site centring."""
        return self._summed(images, lambda z, y: centring.class_sums(z, y, self.classes))

    def head_statistics(
        self, images: Images, class_weights: np.ndarray, shift: np.ndarray | float = 0
    ) -> Arrays:
        """Return the sums for the closed-form head, with `shift` taken from the features."""
        some = images.evenly(self.task.setup_images) if self.task.setup_images else images
        with self.as_at_setup():
            sums = self._summed(some, lambda z, y: self.task.head_sums(z - shift, y, class_weights))
        return {name: len(images) / len(some) * array for name, array in sums.items()}

    def solved_head(self, images: Images) -> Arrays:
        """Return the closed-form head of these images alone."""
        counts = self.count(images)
        sums = self.head_statistics(images, self.task.head_weights(counts))
        head = self.task.solve([sums], counts, self.settings.head_penalty)
        return dict(zip((HEAD_WEIGHT, HEAD_BIAS), head, strict=True))

    def as_at_setup(self) -> AbstractContextManager[None]:
        """Skip the adapters if the head is set up without them, as in SCOPE and with centring."""
        encoder, is_bare = self.network.frozen, self.settings.traits.model == "adapters"
        return encoder.using([] if is_bare or self.settings.centres else encoder.layout.slots)

    def _summed(self, images: Images, sums: Callable[[np.ndarray, np.ndarray], Arrays]) -> Arrays:
        total: Arrays = {}
        for chunk in images.chunks(self.task.chunk):
            part = sums(self.features(chunk).cpu().numpy(), chunk.targets())
            total = {name: total.get(name, 0) + array for name, array in part.items()}
        return total


def pooled(features: np.ndarray) -> np.ndarray:
    """Return one row for each image, by averaging a map of features over its cells."""
    return features.mean(axis=(1, 2)) if features.ndim > 2 else features


def shared_learner(settings: Settings, classes: int, backbone: Any) -> Learner:
    """Return this process's one learner. Clients take turns, so each must load all its values."""
    # A user's part may have been edited since the last run in this process.
    code = extensions.digests({"adapter": settings.adapter}).get("adapter")
    return _cached(settings.replace(output_dir=None), classes, backbone, code)


def forget_learner() -> None:
    """Have the next client build its network anew, on a backbone that is read again."""
    _cached.cache_clear()
    forget_backbone()


@functools.lru_cache(maxsize=1)
def _cached(settings: Settings, classes: int, backbone: Any, code: str | None) -> Learner:
    return Learner(settings, classes, backbone)
