"""A labelled site's side of site centring: in training, in scoring and at the close."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from scope_flwr.algorithms import Arrays, centring
from scope_flwr.algorithms.scores import tally
from scope_flwr.training.batches import Images
from scope_flwr.training.learner import Learner

FEWEST_SCORED = 16  # fewer validation images are joined by training images, to measure the shift
MEASURED_IMAGES = 256  # of a trained model's features, or else this many of each class:
MEASURED_A_CLASS = 8


class SiteCentring:
    """`means` are the sites' common class means of the frozen features. They never change."""

    def __init__(self, learner: Learner, images: Images, means: np.ndarray) -> None:
        self._learner, self._images, self._means = learner, images, means
        self._on_device = torch.tensor(means, device=learner.device)
        self._strength = centring.strength(np.bincount(images.labels, minlength=len(means)))

    def in_batch(self, features: Tensor, labels: Tensor) -> Tensor:
        """Remove the batch's own shift. The gradient passes through it, so no shift is learnt."""
        if len(labels) < 2:  # nothing of the image would be left
            return features
        counts = F.one_hot(labels, len(self._means)).sum(dim=0)
        weights = 1 / counts[labels].to(features.dtype)
        shift = weights @ (features - self._on_device[labels]) / weights.sum()
        return features - self._strength * shift

    def score(self, images: Images) -> np.ndarray:
        learner = self._learner
        if not len(images):
            return learner.score(images)
        further = self._evenly(FEWEST_SCORED - len(images))
        features = torch.cat([learner.features(images), learner.features(further)])
        labels = np.concatenate([images.labels, further.labels])
        shifts = centring.shifts_from_others(features.cpu().numpy(), labels, self._means)
        centred = features - self._strength * features.new_tensor(shifts)
        predicted = learner.probabilities(centred[: len(images)]).argmax(axis=1)
        return tally(images.labels, predicted, learner.classes)

    def measure(self, fewest_a_class: int = 1) -> Arrays:
        """The loaded model's `centred_sums`."""
        a_class = max(MEASURED_A_CLASS, fewest_a_class)
        images = self._evenly(max(MEASURED_IMAGES, a_class * len(self._means)))
        sums = self._learner.class_sums(images)
        return centring.centred_sums(sums, centring.site_shift(sums, self._means))

    def _evenly(self, count: int) -> Images:
        """Training images: each class's first, then each class's second, and so on."""
        labels = self._images.labels
        shuffled = np.random.default_rng(0).permutation(len(labels))
        order = shuffled[np.argsort(labels[shuffled], kind="stable")]
        place = np.arange(len(order)) - np.searchsorted(labels[order], labels[order])
        return self._images.some(order[np.argsort(place, kind="stable")[: max(count, 0)]])
