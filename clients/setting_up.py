"""A site's side of the exchanges before round 1: the census, the counts and the head's sums."""

from dataclasses import dataclass

import numpy as np

from scope_flwr.algorithms import centring, label_check
from scope_flwr.clients.reported import Reported, as_sent, frozen_sums
from scope_flwr.protocol import common
from scope_flwr.training.learner import Learner
from scope_flwr.wire import Step


@dataclass(frozen=True)
class SettingUp:
    """Answers from the frozen features of the images that the site reports on."""

    learner: Learner
    reported: Reported

    def take_census(self, step: Step, request: common.CensusRequest, reply: common.Census) -> None:
        """Give the site's part in the secure count of each class's images."""
        reply.census = {"images": self.reported.for_census(request.shared_classes)}

    def count_classes(self, step: Step, request: common.Request, reply: common.ClassCounts) -> None:
        """Count each class's images, and sum their features for centring and the label check."""
        images, settings = self.reported.train, self.learner.settings
        reply.counts = as_sent({"classes": self.learner.count(images)})
        if settings.centres or settings.checks_labels:
            sums = frozen_sums(self.learner, images)
            if settings.centres:
                reply.features = as_sent({"sums": sums["sums"]})
            if settings.checks_labels:
                reply.directions = as_sent(label_check.directions(sums))

    def sum_features(self, request: common.HeadRequest, reply: common.HeadSums) -> None:
        """Give the sums from which the closed-form head is solved. The start must be loaded."""
        learner, images, means = self.learner, self.reported.train, request.centring.get("means")
        if not len(images):
            size = learner.network.width + 1
            zeros = {"gram": np.zeros((size, size)), "cross": np.zeros((size, learner.classes))}
            reply.head = as_sent(zeros)
            return
        shift = 0 if means is None else centring.site_shift(frozen_sums(learner, images), means)
        weights = np.array(request.class_weights)
        reply.head = as_sent(learner.head_statistics(images, weights, shift))
