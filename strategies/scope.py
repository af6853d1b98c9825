"""SCOPE's server: ELMA, the DRIFT targets, and the library for L-TTA.

From "SCOPE: Shared Content Orchestration of Parameter-Efficient Experts for Federated Domain
Generalization". It knows arrays by name, and needs neither torch nor data.
"""

import dataclasses
import functools
from typing import Any

import numpy as np

from scope_flwr import wire
from scope_flwr.algorithms import Arrays, drift, elma
from scope_flwr.algorithms.averaging import weighted_mean
from scope_flwr.algorithms.custom_rule import apply_rule, is_custom
from scope_flwr.algorithms.layout import Layout, Shapes, expert_layers
from scope_flwr.algorithms.scores import scores
from scope_flwr.algorithms.start import starting_values
from scope_flwr.runs.model_file import Source, TrainedModel
from scope_flwr.seeding import derive_rng
from scope_flwr.strategies.base import Record, Reply, Task
from scope_flwr.strategies.rounds import Outcome, RoundStrategy, Snapshot
from scope_flwr.wire import Packet, Step


class ScopeStrategy(RoundStrategy):
    def __init__(self, task: Task, record: Record) -> None:
        super().__init__(task, record)
        backbone = task.backbone
        self.layout = Layout.of(self.settings, backbone.width, backbone.depth, len(task.classes))
        self._released: dict[str, Arrays] = {}

    def ask(self, step: Step, site: str) -> Packet:
        sections = self.latest.sections
        return Packet({name: sections[name] for name in ("model", "targets") if name in sections})

    def uploads(self, step: Step, site: str) -> dict[str, Shapes]:
        moments = self.layout.moment_shapes() if self.settings.shares_moments else {}
        return {"model": self.layout.shared_shapes(), "moments": moments}

    def expected_fields(self, step: Step) -> list[str]:
        return super().expected_fields(step) + (["local"] if step.kind == wire.TRAIN else [])

    def learn(self, step: Step, replies: list[Reply]) -> None:
        models = [reply.packet.sections["model"] for reply in replies]
        counts = [reply.count for reply in replies]
        event: dict[str, Any] = {}
        by_site = {}
        if self.settings.agg_strategy == "elma":
            anchor = self._draw_anchor(step.round, replies)
            layers = expert_layers(self.layout.shared_slots)
            merged = elma.merge(models, counts, layers, anchor, self._previous_experts())
            model, models = merged.model, merged.aligned
            event["anchor"] = replies[anchor].site
            for reply, orders in zip(replies, merged.orders, strict=True):
                by_site[reply.site] = {"expert_order": {k: v.tolist() for k, v in orders.items()}}
        elif is_custom(self.settings.agg_strategy):
            model = apply_rule(self.settings.agg_strategy, models, counts)
        else:
            model = weighted_mean(models, counts)
        sections = {"model": model}
        if self.settings.shares_moments:
            moments = [reply.packet.sections["moments"] for reply in replies]
            event["drift_distance"] = drift.distance(moments, counts)
            if self.settings.do_drift:
                sections["targets"] = drift.targets(moments, counts)
            if self.settings.ttablend_target != "none":
                adapters = self.layout.adapter_shapes(self.layout.shared_slots)
                for index, own in enumerate(models):
                    sections[f"library/{index}"] = {name: own[name] for name in adapters}
                    sections[f"moments/{index}"] = moments[index]
        self.advance(step.round, sections, event, by_site)

    def trained(self, snapshot: Snapshot) -> TrainedModel:
        private = self.layout.adapter_shapes(self.layout.private_slots)
        # The start supplies what was never sent: a fixed rule, and all adapters if comm=0.
        arrays = {name: value for name, value in self._start.items() if name not in private}
        sections = snapshot.sections
        library = [
            Source(site, self.task.sites[site], sections.get(f"library/{i}", {}), moments)
            for i, site in enumerate(snapshot.sites)
            if (moments := sections.get(f"moments/{i}"))
        ]
        return TrainedModel(arrays | snapshot.model, library)

    # With ttablend_target=both, the closing exchange brings the private trunks.

    def expected(self, step: Step, site: str) -> dict[str, Shapes]:
        if self._releases(step) and site in self.chosen.sites:
            return {"private": self.layout.adapter_shapes(self.layout.private_slots)}
        return super().expected(step, site)

    def request(self, step: Step, site: str) -> Packet:
        packet = super().request(step, site)
        packet.fields["release"] = self._releases(step) and site in self.chosen.sites
        return packet

    def needed(self, step: Step) -> int:
        return len(self.task.sites) if self._releases(step) else super().needed(step)

    def absorb(self, step: Step, replies: list[Reply]) -> None:
        if self._releases(step):
            self._released = {own.site: own.packet.sections.get("private", {}) for own in replies}
        super().absorb(step, replies)

    def outcome(self) -> Outcome:
        outcome = super().outcome()
        if not self._released:
            return outcome
        # Private experts were never matched, and must be before they can be blended.
        layers, library = expert_layers(self.layout.private_slots), []
        first = self._released[outcome.model.library[0].name]
        for source in outcome.model.library:
            trunk = self._released[source.name]
            trunk = elma.permute(trunk, layers, elma.match(first, trunk, layers))
            library.append(dataclasses.replace(source, adapters=source.adapters | trunk))
        released = {"released_values": sum(array.size for array in first.values())}
        return Outcome(TrainedModel(outcome.model.shared, library), outcome.summary | released)

    def _releases(self, step: Step) -> bool:
        both = self.settings.ttablend_target == "both"
        return both and step.kind == wire.FINISH and self.settings.comm > 0

    @functools.cached_property
    def _start(self) -> Arrays:
        return starting_values(self.layout, self.settings.seed)

    def _draw_anchor(self, number: int, replies: list[Reply]) -> int:
        local = [scores(np.array(reply.packet.fields["local"])) for reply in replies]
        accuracies = [own.get("accuracy", 0.0) for own in local]
        rng = derive_rng(self.settings.seed, "anchor", number)
        return elma.draw_anchor(accuracies, self.settings.elma_temp, rng)

    def _previous_experts(self) -> Arrays | None:
        if self.latest.round:
            return self.latest.model
        return self._start if self.settings.common_start else None
