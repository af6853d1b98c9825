"""Site centring: each site removes the shift that its style adds to all its features.

A labelled site measures the shift class by class, so its mix of classes cannot enter. A new site
has no labels. It weighs its images so that a common class counts less, and removes their mean's
shift only as far as that cannot be a mix of classes.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import scipy

from scope_flwr.algorithms import Arrays
from scope_flwr.algorithms.averaging import summed
from scope_flwr.algorithms.correction import ramp

# Each of these is a range over which something is trusted from not at all to fully.
# A site that holds a small share of the classes would remove what tells them from the others.
CLASSES_HELD = (0.5, 0.75)
IMAGES = (4, 32)
EVIDENCE = (0.28, 0.45)
MOST_NOVELTY = 1  # a stranger style moves the logits no further
ALIKE_WITHIN = 0.5  # of the mean squared distance between two images' logits
MOST_COMPARED = 512  # images, with which each image's logits are compared


def class_sums(features: np.ndarray, labels: np.ndarray, classes: int) -> Arrays:
    """Return each class's summed features and count, and the sum of all squared features.

    These add up across batches and sites.
    """
    sums = np.zeros((classes, features.shape[1]))
    np.add.at(sums, labels, features)
    square = np.square(features, dtype=np.float64).sum(keepdims=True)[0]
    return {"sums": sums, "counts": np.bincount(labels, minlength=classes), "square": square}


def class_means(parts: Sequence[Arrays]) -> np.ndarray:
    """Return each class's mean feature, classes × width, with zeros if nobody has it."""
    total = summed(parts)
    return (total["sums"] / np.maximum(total["counts"], 1)[:, None]).astype(np.float32)


def strength(counts: np.ndarray) -> float:
    """Return the share of its shift that a labelled site with these class counts removes."""
    return ramp(float(np.mean(counts > 0)), CLASSES_HELD)


def site_shift(sums: Arrays, means: np.ndarray) -> np.ndarray:
    """Return the mean, over a site's classes, of their offset from the common `means`."""
    held = sums["counts"] > 0
    gaps = sums["sums"][held] / sums["counts"][held, None] - means[held]
    return strength(sums["counts"]) * gaps.mean(axis=0)


def shifts_from_others(features: np.ndarray, labels: np.ndarray, means: np.ndarray) -> np.ndarray:
    """Return for each image the shift that the others show, so its label cannot help it."""
    gaps, weights = features - means[labels], 1 / np.bincount(labels)[labels, None]
    return ((weights * gaps).sum(axis=0) - weights * gaps) / (weights.sum() - weights)


def centred_sums(sums: Arrays, shift: np.ndarray) -> Arrays:
    """Return a site's part of a `Centre`, from its `class_sums`.

    Each class that it holds counts once, so the part does not show how many images it has of any.
    """
    means, held = class_means([sums]).astype(np.float64), sums["counts"] > 0
    scatter = sums["square"][0] - sums["counts"] @ np.square(means).sum(axis=1)
    freedom = sums["counts"].sum() - held.sum()
    return {
        "sums": (means - shift) * held[:, None],
        "counts": held.astype(np.float64),
        "scatter": np.array([max(scatter, 0), freedom]),
        "shift": shift,
    }


def from_head_sums(parts: Sequence[Arrays]) -> Arrays:
    """Turn the closed-form head's sums into `centred_sums`, as if they were one site's."""
    total = summed(parts)
    gram, cross = total["gram"], total["cross"]
    sums = {"sums": cross[:-1].T, "counts": cross[-1], "square": np.trace(gram[:-1, :-1])[None]}
    return centred_sums(sums, np.zeros(len(gram) - 1))


@dataclass(frozen=True)
class Centre:
    """What the features look like at an average source site."""

    means: np.ndarray  # of each class that has images
    variance: np.ndarray  # one number: within a site's class, summed over the features

    @classmethod
    def of(cls, parts: Sequence[Arrays], sites: int) -> tuple["Centre", np.ndarray]:
        """Return the centre of the sites' `centred_sums`, and the sites' mean shift."""
        total = summed(parts)
        shift, (scatter, freedom) = total["shift"] / sites, total["scatter"]
        means = class_means(parts)[total["counts"] > 0] + shift
        centre = cls(means.astype(np.float32), np.array([scatter / max(freedom, 1)], np.float32))
        return centre, shift.astype(np.float32)

    def shift(self, features: np.ndarray, head: np.ndarray) -> np.ndarray:
        """Return what to take from a new site's features, images × width.

        `head` is the weight of the model's head, classes × width.
        """
        gap = even_mean(features, head) - self.means.mean(axis=0)
        return (self.trust(features, head) * gap).astype(np.float32)

    def trust(self, features: np.ndarray, head: np.ndarray) -> float:
        """Say how much of the gap between the site's mean and the sources' is style, 0 to 1.

        A new style also moves the mean in directions that no mix of classes can: the novelty. And
        a site that one class fills has logits that hardly vary: the spread. Both must be large.
        """
        middle = self.means.mean(axis=0, dtype=np.float64)
        classes, directions = self.means - middle, (head - head.mean(axis=0)).T
        between = (classes @ directions).var(axis=0).sum()
        if len(features) <= IMAGES[0] or not (between > 0 and self.variance[0] > 0):
            return 0.0
        # Hundreds of classes would span every direction, so only their main ones count.
        axes = np.linalg.svd(classes, full_matrices=False)[2][
            : min(len(classes) - 1, len(middle) // 4)
        ]
        gap = features.mean(axis=0, dtype=np.float64) - middle
        unexplained = gap @ gap - np.square(axes @ gap).sum()
        novelty = np.clip(unexplained / self.variance[0] - 1 / len(features), 0, MOST_NOVELTY)
        spread = (features @ directions).var(axis=0).sum() / between
        return ramp(spread * np.sqrt(novelty), EVIDENCE) * ramp(len(features), IMAGES)


def even_mean(features: np.ndarray, head: np.ndarray) -> np.ndarray:
    """Estimate, without labels, the mean feature that a site would have with even classes.

    Each image weighs less the more images have logits like its own, so a common class counts about
    as much as a rare one. A shift of all features leaves the weights as they are.
    """
    logits = features.astype(np.float64) @ (head - head.mean(axis=0)).T
    usual = 2 * logits.var(axis=0).sum()  # the mean squared distance between two images
    # Two classes' logits lie on one line, where the few images at its ends would decide.
    if len(head) <= 2 or not usual > 0:
        return features.mean(axis=0, dtype=np.float64)
    others = logits[:: -(-len(logits) // MOST_COMPARED)]
    distances = scipy.spatial.distance.cdist(logits, others, "sqeuclidean")
    crowding = np.exp(-distances / (ALIKE_WITHIN * usual)).sum(axis=1)
    return np.average(features, axis=0, weights=1 / np.maximum(crowding, 1))
