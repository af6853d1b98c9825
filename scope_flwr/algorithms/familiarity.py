"""Tell an image that is unlike all that the sites trained on, by its features' distance.

The distance is Mahalanobis', between directions. It needs only the sites' summed second moments.
"""

from dataclasses import dataclass

import numpy as np

from scope_flwr.algorithms import Arrays
from scope_flwr.algorithms.rows import unit_rows

FEWEST_IMAGES = 20
SHRINKAGE = 0.1  # added to every variance, as a share of the mean one
# Times the distance that a new image of the sites has on average. Nearly all of theirs are within
# 2.5 times that, and a new scanner's often are too.
TOO_FAR = 3.5


def sums(features: np.ndarray) -> Arrays:
    """Return the moments of the features' directions, which add up across sites."""
    z = np.hstack([unit_rows(features.astype(np.float64)), np.ones((len(features), 1))])
    return {"gram": z.T @ z}


@dataclass(frozen=True)
class Familiarity:
    """Where the known images' features lie, and how they vary."""

    mean: np.ndarray  # width
    whitening: np.ndarray  # width × width, scaled so that a new image of the sites is at distance 1

    @classmethod
    def of(cls, total: Arrays) -> "Familiarity | None":
        """Build it from the total of the `sums`, or return None if the images are too few."""
        gram = total["gram"].astype(np.float64)
        if (images := gram[-1, -1]) < FEWEST_IMAGES - 0.5:
            return None
        mean = gram[-1, :-1] / images
        variances, axes = np.linalg.eigh(gram[:-1, :-1] / images - np.outer(mean, mean))
        variances = variances.clip(min=0)
        widened = variances + SHRINKAGE * variances.mean() + 1e-9
        # An image that was counted lies nearer than a new one, by its leverage.
        seen = (variances / widened).sum()
        expected = max(seen, 1) / max(1 - (seen + 1) / images, 1e-4)
        # Turned back, since the axes themselves can flip and turn with the last bit of a sum.
        whitening = axes / np.sqrt(widened * expected) @ axes.T
        return cls(mean.astype(np.float32), whitening.astype(np.float32))

    def whitened(self, features: np.ndarray) -> np.ndarray:
        """Return each image's offset from the mean, in units of the known images' variation."""
        return (unit_rows(features.astype(np.float64)) - self.mean) @ self.whitening

    def distances(self, features: np.ndarray) -> np.ndarray:
        """Return each image's squared distance, which is about 1 for a familiar one."""
        return np.square(self.whitened(features)).sum(axis=1)

    def flags(self, features: np.ndarray) -> np.ndarray:
        """Return for each image whether it is unfamiliar."""
        return self.distances(features) > TOO_FAR
