"""A site's measurements of a finished model: its centre, its calibration and what is familiar."""

from dataclasses import dataclass

import numpy as np

from scope_flwr.algorithms import Arrays, centring, familiarity
from scope_flwr.algorithms.layout import HEAD_BIAS, HEAD_WEIGHT
from scope_flwr.clients.reported import Reported
from scope_flwr.clients.site import Site
from scope_flwr.metrics.scores import tally
from scope_flwr.protocol import common
from scope_flwr.training.batches import Images
from scope_flwr.training.centring import SiteCentring
from scope_flwr.training.learner import Learner

PAIRED_IMAGES = 16  # These show how the private trunk moves the features.
# Beyond moving them all alike, the trunk may change them by this share of their spread.
MOST_UNEVEN = 1 / 3


@dataclass(frozen=True)
class Assessor:
    """Measures whichever model is loaded into the learner's network, after `rounds` rounds."""

    site: Site
    learner: Learner
    centring: SiteCentring | None
    rounds: int

    def measure(self, wants_centre: bool, reported: Reported | None) -> dict[str, Arrays]:
        """Return the model's sums, by the sections of an `Assessment`.

        Args:
            wants_centre: Whether to measure where the features lie, if the run has site centring.
            reported: The images that the site reports on, or None for the site's own model, whose
                sums never leave it.
        """
        settings, site, sums = self.learner.settings, self.site, {}
        images = reported.train if reported else site.train
        features, labels = np.zeros((0, self.learner.network.width), np.float32), images.labels
        if len(images) and (wants_centre or settings.flag_unfamiliar):
            some = self.learner.sample(images, site.fewest_a_class)
            features = self._shared_features(some) if reported else self._own_features(some)
            labels = some.labels
        if wants_centre and self.centring:
            # This sum may lack sites of the census, so only the site's own images count here.
            kept = reported.are_large(labels) if reported else np.ones(len(labels), bool)
            if kept.any():
                sums["centred"] = self.centring.measure(features[kept], labels[kept])
            else:
                shapes = common.centred_shapes(len(site.classes), features.shape[1])
                sums["centred"] = {name: np.zeros(shape) for name, shape in shapes.items()}
        if settings.flag_unfamiliar:
            sums["familiar"] = familiarity.sums(features)
        if settings.calibrate:
            answers = (self.centring or self.learner).answers(site.val)
            sums["calibration"] = self.learner.task.calibration_sums(answers, site.val.labels)
        return sums

    def score_as_new(self, others: Arrays) -> np.ndarray:
        """Return the tally of the other sites' closed-form head on this site's training images.

        The head meets them without their labels, as at a new site. The start must be loaded.
        """
        with self.learner.as_at_setup():
            features = self.learner.features(self.site.train).cpu().numpy()
        weight, bias = others[HEAD_WEIGHT], others[HEAD_BIAS]
        if "means" in others:
            features -= centring.Centre(others["means"], others["variance"]).shift(features, weight)
        predicted = (features @ weight.T + bias).argmax(axis=1)
        return tally(self.site.train.labels, predicted, len(self.site.classes))

    def _shared_features(self, images: Images) -> np.ndarray:
        features = self.learner.pooled_features(images)
        if len(images) > 2 * PAIRED_IMAGES:
            self.site.state.save_sample(self.rounds, images.rows, features)
        return features

    def _own_features(self, images: Images) -> np.ndarray:
        """Start from the shared model's features, if the trunk does little but move them all."""
        known, rows = self.site.state.sample(self.rounds), images.rows.tolist()
        if self.learner.settings.reuse_features and known.keys() >= set(rows):
            shared = np.stack([known[row] for row in rows])
            own = self.learner.pooled_features(images.some(slice(PAIRED_IMAGES)))
            moves = own - shared[:PAIRED_IMAGES]
            if moves.var(axis=0).sum() <= MOST_UNEVEN**2 * shared.var(axis=0).sum():
                return shared + moves.mean(axis=0)
        return self.learner.pooled_features(images)
