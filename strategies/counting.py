"""The server's side of a run's first exchanges: the census, and the sums of each class."""

import numpy as np

from scope_flwr.algorithms import centring, label_check
from scope_flwr.algorithms.averaging import summed
from scope_flwr.algorithms.layout import Shapes
from scope_flwr.config import protection
from scope_flwr.config.groups.run import MULTILABEL
from scope_flwr.errors import ScopeError
from scope_flwr.privacy import small_classes
from scope_flwr.protocol import common
from scope_flwr.strategies.replies import Reply
from scope_flwr.strategies.stages import Stage
from scope_flwr.tasks import TASKS
from scope_flwr.wire import Packet, Step


class TakingCensus(Stage):
    """Find the classes that are large enough in a secure sum, however few images each site has.

    A class that fewer than three sites hold is not asked about: its count would be theirs.
    """

    exchange = common.CENSUS

    def ask(self, step: Step, site: str) -> Packet:
        return common.CensusRequest(shared_classes=np.flatnonzero(self._are_shared).tolist())

    def uploads(self, step: Step, site: str) -> dict[str, Shapes]:
        context = self.server.context
        shape = small_classes.census_shape(
            len(context.classes), context.settings.task == MULTILABEL
        )
        return {"census": {"images": shape}}

    def learn(self, step: Step, replies: list[Reply[common.Census]]) -> None:
        total = summed([reply.packet.census for reply in replies])["images"]
        are_large = self._are_shared & ~small_classes.are_small(total)
        self.server.memory.fields["pooled_classes"] = np.flatnonzero(are_large).tolist()

    @property
    def _are_shared(self) -> np.ndarray:
        return np.array(self.server.context.holders) >= protection.FEWEST_SITES


class CountingClasses(Stage):
    """Adds up each class's images and frozen features, for the head and for centring."""

    exchange = common.COUNT

    def uploads(self, step: Step, site: str) -> dict[str, Shapes]:
        context = self.server.context
        shapes: dict[str, Shapes] = {
            "counts": {"classes": TASKS[context.settings.task].count_shape(len(context.classes))}
        }
        if context.settings.centres:
            shapes["features"] = {"sums": (len(context.classes), context.backbone.feature_width)}
        if context.settings.checks_labels:
            shapes["directions"] = label_check.shapes(
                len(context.classes), self.server.feature_width
            )
        return shapes

    def learn(self, step: Step, replies: list[Reply[common.ClassCounts]]) -> None:
        counts = np.sum([reply.packet.counts["classes"] for reply in replies], 0, dtype=np.float64)
        self.server.memory.fields["class_counts"] = counts.tolist()
        self._say_what_is_withheld(np.asarray(counts))
        if self.server.settings.checks_labels:
            memory, heard = self.server.memory, {s for reply in replies for s in reply.by_site}
            total = summed([reply.packet.directions for reply in replies])
            memory.sections["directions"] = {k: v.astype(np.float32) for k, v in total.items()}
            memory.fields["not_counted"] = sorted(set(self.server.members) - heard)
        if self.server.settings.centres:
            packets = [reply.packet for reply in replies]
            parts = [one.features | {"counts": one.counts["classes"]} for one in packets]
            self.server.memory.sections["centring"] = {"means": centring.class_means(parts)}

    def _say_what_is_withheld(self, counts: np.ndarray) -> None:
        context, fewest = self.server.context, protection.FEWEST_IMAGES
        if not context.sites_withhold:
            return
        if context.settings.task == MULTILABEL and counts[1].any():
            counts = counts[1]  # A finding that no image has cannot be learnt either.
        are_known = np.asarray(np.atleast_2d(counts).any(axis=0))
        if not are_known.any():
            raise ScopeError(
                f"No class has the {fewest} training images that a site needs to report on it, so "
                "the closed-form head cannot be solved. Give more images, or head_init=random."
            )
        if lacking := [
            name for name, is_in in zip(context.classes, are_known, strict=True) if not is_in
        ]:
            learnt = (
                "Only the rounds of training teach it"
                if context.settings.comm
                else ("This run has no rounds of training, so the model does not learn it")
            )
            text = (
                f"The sites have too few images of {', '.join(lacking)} to report on: that takes "
                f"{fewest}. {learnt}."
            )
            self.server.record({"event": "warning", "round": 0, "text": text})
