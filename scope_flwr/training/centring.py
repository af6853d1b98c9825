"""A labelled site's side of site centring: in training, in scoring and at the close."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from scope_flwr.algorithms import Arrays, centring
from scope_flwr.metrics.scores import tally
from scope_flwr.training.batches import Images
from scope_flwr.training.learner import Learner

FEWEST_SCORED = 16  # fewer validation images are joined by training images, to measure the shift


class SiteCentring:
    """Takes a site's shift out of its features, with the help of its labels.

    `means` are all sites' common class means of the frozen features, and never change.
    """

    def __init__(self, learner: Learner, images: Images, means: np.ndarray) -> None:
        self._learner, self._images, self._means = learner, images, means
        self._on_device = torch.tensor(means, device=learner.device)
        self._strength = centring.strength(np.bincount(images.labels, minlength=len(means)))
        self.has_acted = False  # in training

    def in_batch(self, features: Tensor, labels: Tensor) -> Tensor:
        """Remove the batch's own shift. The gradient passes through it, so no shift is learnt."""
        self.has_acted = True
        if len(labels) < 2:  # nothing of the image would be left
            return features
        counts = F.one_hot(labels, len(self._means)).sum(dim=0)
        weights = 1 / counts[labels].to(features.dtype)
        shift = weights @ (features - self._on_device[labels]) / weights.sum()
        return features - self._strength * shift

    def answers(self, images: Images) -> np.ndarray:
        """Return each image's probabilities, with the shift that the others show taken out."""
        learner = self._learner
        if not len(images):
            return learner.answers(images)
        further = self._images.evenly(FEWEST_SCORED - len(images))
        labels = np.concatenate([images.labels, further.labels])
        if images.file and images.file == further.file:  # One pass reads the weights only once.
            rows = np.concatenate([images.rows, further.rows])
            features = learner.features(replace(images, rows=rows, labels=labels))
        else:
            features = torch.cat([learner.features(images), learner.features(further)])
        shifts = centring.shifts_from_others(features.cpu().numpy(), labels, self._means)
        centred = features - self._strength * features.new_tensor(shifts)
        return learner.probabilities(centred[: len(images)])

    def score(self, images: Images) -> np.ndarray:
        """Return the right answers and the images of each class, by `answers`."""
        return tally(images.labels, self.answers(images).argmax(axis=1), self._learner.classes)

    def measure(self, features: np.ndarray, labels: np.ndarray) -> Arrays:
        """Return the `centred_sums` of the loaded model's features."""
        sums = centring.class_sums(features, labels, len(self._means))
        return centring.centred_sums(sums, centring.site_shift(sums, self._means))
