"""The part of a site's images on which it reports class by class, and the check of its labels."""

import functools

import numpy as np

from scope_flwr.algorithms import Arrays, centring, label_check
from scope_flwr.clients import floor
from scope_flwr.clients.site import Site
from scope_flwr.config.protection import FEWEST_IMAGES
from scope_flwr.errors import SharedError
from scope_flwr.privacy import small_classes
from scope_flwr.protocol.common import Request
from scope_flwr.protocol.quorum import MISNAMED
from scope_flwr.training.batches import Images
from scope_flwr.training.learner import Learner
from scope_flwr.wire import Packet

_TALLIES = ("incoming", "local", "as_new")


class Reported:
    """For one request. A site that does not withhold reports on all its images.

    Args:
        site: Its images and its rule.
        learner: Computes their features.
        request: It names the classes that the census found large enough.
        is_summed: Whether the reply goes into a secure sum. Only then does the census count.
    """

    def __init__(self, site: Site, learner: Learner, request: Request, is_summed: bool) -> None:
        self._site, self._learner, self._is_summed = site, learner, is_summed
        self._classes = np.arange(len(site.classes))
        self._pooled = np.isin(self._classes, request.pooled_classes or []) & is_summed

    @functools.cached_property
    def train(self) -> Images:
        """The training images, without the classes that are too small."""
        if not self._site.withholds:
            return self._site.train
        small = small_classes.are_small(self._train_counts) & ~self._pooled
        return floor.without(self._site.train, small)

    def for_census(self, shared: list[int]) -> np.ndarray:
        """This site's part in the census of the classes with these numbers."""
        return small_classes.for_census(self._train_counts * np.isin(self._classes, shared))

    def are_large(self, labels: np.ndarray) -> np.ndarray:
        """For each of these labels, whether enough of them are alike to report on their class."""
        return np.bincount(labels)[labels] >= (FEWEST_IMAGES if self._site.withholds else 0)

    def withhold_scores(self, reply: Packet) -> None:
        """Take the small classes out of a reply's tallies and histograms."""
        site = self._site
        if not site.withholds:
            return
        if "ranks" in (calibration := reply.sections.get("calibration", {})):
            calibration["ranks"] = floor.histograms(calibration["ranks"])
        # A secure sum takes only the scores over all classes from a tally.
        for name in [] if self._is_summed else [n for n in _TALLIES if n in reply.fields]:
            tally = np.array(reply.fields[name])
            if site.val.masks is None and site.val.labels.ndim == 1:
                reply.fields[name] = floor.class_tally(tally).tolist()
            else:
                small = small_classes.are_small(floor.counted(site.val, len(site.classes)))
                reply.fields[name] = (tally * ~small).tolist()

    def check_labels(self, total: Arrays, has_own: bool) -> None:
        """Raise if this site's classes are clearly other classes at the other sites.

        Args:
            total: The sum of the sites' `label_check.directions`.
            has_own: Whether this site's are in that sum.
        """
        train, names = self._site.train, self._site.classes
        here = label_check.directions(frozen_sums(self._learner, train))
        others = {name: total[name] - has_own * here[name] for name in here}
        some = train.evenly(label_check.MOST_IMAGES)
        with self._learner.as_at_setup():
            features = self._learner.features(some).cpu().numpy()
        if likelier := label_check.likelier_names(here, others, features, some.labels):
            pairs = [f"its '{names[a]}' looks like their '{names[b]}'" for a, b in likelier.items()]
            raise SharedError(
                f"{MISNAMED}, beside the other sites': {', '.join(pairs[:5])}. Check its folders "
                "or its table of labels. If they are right, give check_labels=false."
            )

    @functools.cached_property
    def _train_counts(self) -> np.ndarray:
        """The closed-form head may read only a sample, which must be large enough itself."""
        train, most = self._site.train, self._learner.task.setup_images
        counts = floor.counted(train, len(self._classes))
        if not most:
            return counts
        return np.maximum(floor.counted(train.evenly(most), len(self._classes)), counts > 0)


def as_sent(arrays: Arrays) -> Arrays:
    """Return the arrays as float32, in which all of them travel."""
    return {name: array.astype(np.float32) for name, array in arrays.items()}


def frozen_sums(learner: Learner, images: Images) -> Arrays:
    """The `class_sums` of the features that the set-up works with."""
    if not len(images):
        nothing = np.zeros((0, learner.network.width))
        return centring.class_sums(nothing, images.labels, learner.classes)
    with learner.as_at_setup():
        return learner.class_sums(images)


def with_own_means(learner: Learner, train: Images, means: np.ndarray) -> np.ndarray:
    """The sites' common class means, with this site's own for a class that none reported."""
    are_known = np.asarray(means.any(axis=1))
    if are_known[train.labels].all():
        return means
    sums = frozen_sums(learner, train)
    known = sums | {"counts": sums["counts"] * are_known}
    shift = centring.site_shift(known, means) if known["counts"].any() else 0
    lacking = ~are_known & (sums["counts"] > 0)
    local_means = centring.class_means([sums]) - shift
    return np.where(lacking[:, None], local_means, means).astype(np.float32)
