"""The closing exchange in which the sites measure the chosen model.

It gives the model its centre, its calibration and its sense of what is familiar.
"""

from typing import Any

import numpy as np

from scope_flwr.algorithms import Arrays
from scope_flwr.algorithms.averaging import summed
from scope_flwr.algorithms.layout import Shapes
from scope_flwr.metrics.scores import scores
from scope_flwr.protocol import common
from scope_flwr.store.model_file import TrainedModel
from scope_flwr.strategies.replies import Reply
from scope_flwr.strategies.stages import Stage, without
from scope_flwr.tasks import TASKS
from scope_flwr.wire import Packet, Step


class Assessing(Stage):
    """Gathers the sites' measurements of the chosen round, once for each such round."""

    exchange = common.ASSESS

    def participants(self, step: Step) -> list[str]:
        sites = self.server.members
        is_wanted = any(self.uploads(step, site) or self._others(site) for site in sites[:1])
        return sites if is_wanted and not self._is_done else []

    def ask(self, step: Step, site: str) -> Packet:
        model = self.server.model_for(self.server.chosen, site)
        return common.AssessRequest(
            model=model, wants_centre=self._wants_centre, others=self._others(site)
        )

    def uploads(self, step: Step, site: str) -> dict[str, Shapes]:
        server, shapes = self.server, {}
        classes, width = len(server.context.classes), server.feature_width
        if self._wants_centre:
            shapes["centred"] = common.centred_shapes(classes, width)
        if server.settings.calibrate:
            shapes["calibration"] = TASKS[server.settings.task].calibration_shapes(classes)
        if server.settings.flag_unfamiliar:
            shapes["familiar"] = {"gram": (width + 1, width + 1)}
        return shapes

    def learn(self, step: Step, replies: list[Reply[common.Assessment]]) -> None:
        memory, number = self.server.memory, self.server.chosen.round
        for name in replies[0].packet.sections:
            memory.sections[name] = summed([reply.packet.sections[name] for reply in replies])
        if replies[0].packet.centred:
            means = memory.sections["centring"]["means"]
            memory.sections["centred"] = _completed(memory.sections["centred"], means)
            sites = sum(len(reply.by_site) for reply in replies)
            memory.fields["centred"] = {"round": number, "sites": sites}
        as_new = {reply.site: reply.packet.as_new for reply in replies if reply.packet.as_new}
        memory.fields["assessed"] = {"round": number, "as_new": as_new}
        memory.fields["assessed"]["values"] = replies[0].packet.values

    def attached_to(self, model: TrainedModel) -> TrainedModel:
        """Return the model with these measurements, if they were made of the chosen round."""
        return model.assessed(self.server.memory.sections) if self._is_done else model

    def summary(self) -> dict[str, Any]:
        """Return for result.json what a site uploaded, and its scores with the others' head."""
        done = self.server.memory.fields.get("assessed", {})
        figures = {"closing_upload_values": done.get("values", 0)}
        if not (tallies := done.get("as_new")):
            return figures
        by_site = {site: scores(np.array(tally)) for site, tally in tallies.items()}
        names = ("accuracy", "balanced_accuracy")
        means = {name: float(np.mean([site[name] for site in by_site.values()])) for name in names}
        return figures | {"new_site_estimate": means | {"sites": by_site}}

    @property
    def _is_done(self) -> bool:
        return bool(
            self.server.memory.fields.get("assessed", {}).get("round") == self.server.chosen.round
        )

    @property
    def _wants_centre(self) -> bool:
        return self.server.settings.centres and not self.server.centred(self.server.chosen)

    def _others(self, site: str) -> dict[str, np.ndarray]:
        return self.server.memory.sections.get(without(site), {})


def _completed(centred: Arrays, means: np.ndarray) -> Arrays:
    """A class that is small at every site gets its frozen mean, on which training centres it."""
    lacking = (centred["counts"] == 0) & means.any(axis=1)
    sums = np.where(lacking[:, None], means, centred["sums"])
    return centred | {"sums": sums, "counts": centred["counts"] + lacking}
