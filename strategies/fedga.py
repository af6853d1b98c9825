"""Generalization Adjustment (Zhang et al., 2023): more weight for sites that averaging hurts."""

import numpy as np

from scope_flwr.algorithms.adjustment import adjusted
from scope_flwr.algorithms.averaging import weighted_mean
from scope_flwr.protocol import fedga
from scope_flwr.strategies.fedavg import FedAvgStrategy, models_of
from scope_flwr.strategies.replies import Reply
from scope_flwr.wire import Step


class FedGaStrategy(FedAvgStrategy):
    """Averages with weights that move towards the sites whose loss the last average raised."""

    training = fedga.TRAIN

    def learn(self, step: Step, replies: list[Reply[fedga.GapUpdate]]) -> None:
        """The last average's losses come with these replies, in time to weight the next one."""
        settings, memory, sites = self.settings, self.memory.fields, list(self.context.sites)
        heard = {reply.site: reply.packet.validation_losses for reply in replies}
        before = memory.get("local_losses", {})
        gaps = [
            heard[s]["incoming"] - before[s] if s in heard.keys() & before else np.nan
            for s in sites
        ]
        weights = adjusted(
            np.array(memory.get("weights", [1 / len(sites)] * len(sites))),
            np.array(gaps),
            settings.ga_step * (1 - (step.round - 2) / settings.comm),
            settings.ga_centre,
        )
        memory["weights"] = weights.tolist()
        memory["local_losses"] = {site: losses["local"] for site, losses in heard.items()}
        present = [memory["weights"][sites.index(reply.site)] for reply in replies]
        mean = weighted_mean(models_of(replies), present if any(present) else [1] * len(present))
        by_site = {site: {"weight": weight} for site, weight in zip(heard, present, strict=True)}
        self.advance(step.round, {"model": mean}, by_site=by_site)
