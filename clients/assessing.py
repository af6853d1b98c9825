"""A site's measurements of a finished model: its centre, its calibration and what is familiar."""

from dataclasses import dataclass

import numpy as np

from scope_flwr.algorithms import Arrays, centring, familiarity
from scope_flwr.algorithms.layout import HEAD_BIAS, HEAD_WEIGHT
from scope_flwr.clients.reported import Reported
from scope_flwr.clients.site import Site
from scope_flwr.metrics.scores import tally
from scope_flwr.protocol import common
from scope_flwr.training.centring import SiteCentring
from scope_flwr.training.learner import Learner


@dataclass(frozen=True)
class Assessor:
    """Measures whichever model is loaded into the learner's network."""

    site: Site
    learner: Learner
    centring: SiteCentring | None

    def measure(self, wants_centre: bool, reported: Reported | None) -> dict[str, Arrays]:
        """Return the model's sums, by the sections of an `Assessment`.

        Args:
            wants_centre: Whether to measure where the features lie, if the run has site centring.
            reported: The images that the site reports on, or None if the sums never leave it.
        """
        settings, site, sums = self.learner.settings, self.site, {}
        images = reported.train if reported else site.train
        features, labels = np.zeros((0, self.learner.network.width), np.float32), images.labels
        if len(images) and (wants_centre or settings.flag_unfamiliar):
            features, labels = self.learner.sample(images, site.fewest_a_class)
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
