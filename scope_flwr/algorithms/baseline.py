"""Remember a site's usual images, and tell when recent ones differ from them.

The test is on the recent images' mean feature, in units of the site's own variation. What another
mix of classes can explain does not count. A new stain or a blur moves the mean where the site's
images hardly vary, which counts for much.
"""

from dataclasses import dataclass

import numpy as np
import scipy

from scope_flwr.algorithms import familiarity
from scope_flwr.algorithms.familiarity import Familiarity
from scope_flwr.algorithms.rows import unit_rows

FEWEST_IMAGES = 40  # of which a baseline is made
FEWEST_RECENT = 30  # that are compared with it
# The recent mean's squared distance, where a single new image of the site lies at 1. It may reach
# this many times what chance gives on average, and this much more for another mix of classes.
TIMES_CHANCE, FOR_THE_MIX = 2, 0.03
CLUSTERS = 10  # they take the place of classes for findings and masks
MIX_CHANCE = 0.001  # with which an unchanged mix of classes is called changed


@dataclass(frozen=True)
class Comparison:
    """How recent images differ from a site's baseline."""

    images_changed: bool  # they look different, whatever their classes
    mix_changed: bool  # they look as before, but their classes have other shares
    score: float  # of the change in the images; 1 is the level of the alarm
    enough: bool  # whether there were enough images to tell


@dataclass(frozen=True)
class Baseline:
    """A summary of one site's features. It does not depend on the model's head."""

    mean: np.ndarray  # width: as in `Familiarity`
    whitening: np.ndarray  # width × width: as in `Familiarity`
    prototypes: np.ndarray  # groups × width: the mean direction of each predicted class, or cluster
    counts: np.ndarray  # groups: the images that lie nearest to each prototype

    @classmethod
    def of(cls, features: np.ndarray, probabilities: np.ndarray | None) -> "Baseline | None":
        """Summarise a site's images, or return None if they are too few.

        Args:
            features: Images × width.
            probabilities: Images × classes, or None for findings and masks.
        """
        usual = Familiarity.of(familiarity.sums(features))
        if usual is None or len(features) < FEWEST_IMAGES:
            return None
        if probabilities is None:
            tree = scipy.cluster.hierarchy.ward(features)
            groups = scipy.cluster.hierarchy.fcluster(tree, CLUSTERS, "maxclust")
        else:
            groups = probabilities.argmax(axis=1)
        units = unit_rows(features)
        prototypes = np.stack([units[groups == one].mean(axis=0) for one in np.unique(groups)])
        prototypes = prototypes.astype(np.float32)
        return cls(usual.mean, usual.whitening, prototypes, _nearest_counts(features, prototypes))

    @property
    def familiarity(self) -> Familiarity:
        """The test for single images that are unlike this site's."""
        return Familiarity(self.mean, self.whitening)

    def compared(self, features: np.ndarray, probabilities: np.ndarray | None = None) -> Comparison:
        """Compare recent images, usually the last 100, with the baseline.

        Args:
            features: Images × width.
            probabilities: If None, the mix of classes is not judged. Their values do not count,
                since teaching the head changes them while the images stay the same.
        """
        if len(features) < FEWEST_RECENT:
            return Comparison(images_changed=False, mix_changed=False, score=0.0, enough=False)
        distance = self._beyond_any_mix(self.familiarity.whitened(features).mean(axis=0))
        recent = _nearest_counts(features, self.prototypes)
        # Both means are uncertain, and the baseline's most for a group of which it saw few images.
        shares = recent / len(features)
        chance = 1 / len(features) + np.sum(shares**2 / np.maximum(self.counts, 1))
        score = float(distance / (TIMES_CHANCE * chance + FOR_THE_MIX))
        # Changed images get other answers, so their mix cannot be known.
        mix_changed = score < 1 and probabilities is not None and self._mix_differs(recent)
        return Comparison(score >= 1, mix_changed, score, enough=True)

    def _beyond_any_mix(self, mean: np.ndarray) -> float:
        """The squared distance of a whitened mean from the nearest mix of the prototypes."""
        corners = ((self.prototypes - self.mean) @ self.whitening).T.astype(np.float64)
        # The heavy last row makes the shares add up to 1.
        heavy = np.full((1, len(self.counts)), 100.0)
        return float(scipy.optimize.nnls(np.r_[corners, heavy], np.r_[mean, 100.0])[1] ** 2)

    def _mix_differs(self, recent: np.ndarray) -> bool:
        table = np.stack([self.counts, recent]).astype(np.float64)
        return bool(scipy.stats.chi2_contingency(table[:, table.any(axis=0)]).pvalue < MIX_CHANCE)


def _nearest_counts(features: np.ndarray, prototypes: np.ndarray) -> np.ndarray:
    nearest = scipy.spatial.distance.cdist(unit_rows(features), prototypes).argmin(axis=1)
    return np.bincount(nearest, minlength=len(prototypes)).astype(np.float32)
