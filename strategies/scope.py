"""SCOPE's server: ELMA, the DRIFT targets, and the library for L-TTA.

From "SCOPE: Shared Content Orchestration of Parameter-Efficient Experts for Federated Domain
Generalization". It knows arrays by name, and needs neither torch nor data.
"""

import functools
from typing import Any

import numpy as np

from scope_flwr.algorithms import Arrays, aggregation, drift, elma
from scope_flwr.algorithms.averaging import weighted_mean
from scope_flwr.algorithms.layout import Layout, Shapes
from scope_flwr.algorithms.start import starting_values
from scope_flwr.metrics.scores import scores
from scope_flwr.protocol import scope
from scope_flwr.store.model_file import Source, TrainedModel
from scope_flwr.strategies.context import Record, RunContext
from scope_flwr.strategies.replies import Reply
from scope_flwr.strategies.rounds import Outcome, RoundStrategy
from scope_flwr.strategies.selection import Snapshot
from scope_flwr.strategies.trunk_release import ReleasingTrunks
from scope_flwr.wire import Packet, Step


class ScopeStrategy(RoundStrategy):
    """Matches and aggregates the shared adapters. The numbers in it are a round's four steps."""

    training = scope.TRAIN

    def __init__(self, context: RunContext, record: Record) -> None:
        super().__init__(context, record)
        backbone = context.backbone
        sizes = (backbone.width, backbone.depth, len(context.classes), backbone.feature_width)
        self.layout = Layout.of(self.settings, *sizes)
        self._closing = ReleasingTrunks(self, self.layout)
        if not self.settings.is_protected:
            self.add_stage(self._closing)

    def ask(self, step: Step, site: str) -> Packet:
        """1. Send the shared parameters and, from round 2, the DRIFT targets."""
        targets = self.latest.sections.get("targets", {})
        request = scope.ScopeRequest(model=self.model_for(self.latest, site), targets=targets)
        matches_here = self.settings.agg_strategy == "elma" and not self.settings.matches_at_sites
        # Experts that began alike stay in step, so the anchor is not worth a further pass.
        if not matches_here or self.groups(step) or self.settings.common_start:
            request.skips_own_score = True
        return request

    def uploads(self, step: Step, site: str) -> dict[str, Shapes]:
        """2, 3. Each site trains, and uploads the shared parameters and its moments."""
        moments = self.layout.moment_shapes() if self.settings.shares_moments else {}
        return {"model": self.layout.shared_shapes(), "moments": moments}

    def learn(self, step: Step, replies: list[Reply[scope.ScopeUpdate]]) -> None:
        """4. Match the experts and average them, form new targets, and keep the library."""
        settings, uploads = self.settings, list(map(_upload, replies))
        are_matched = settings.matches_at_sites or replies[0].summed
        layers = self.layout.expert_layers(self.layout.shared_slots)
        merged = aggregation.aggregate(
            uploads,
            layers if layers and settings.agg_strategy == "elma" and not are_matched else None,
            # Sites that start apart have no common numbering of the experts before round 1.
            self.global_model() if self.latest.round or settings.common_start else None,
            temperature=settings.elma_temp,
            seed=settings.seed,
            round=step.round,
        )
        model = self.aggregated(step.round, replies, merged.aligned)
        sections, counts = {"model": model}, [upload.count for upload in uploads]
        tame = list if replies[0].summed else self.aggregator.tamed  # A sum is no site.
        if settings.do_drift:
            moments = [upload.moments for upload in uploads]
            sections["targets"] = drift.targets(tame(moments) or moments, counts)
        if settings.blends:
            adapters = self.layout.adapter_shapes(self.layout.shared_slots)
            # L-TTA blends the library, so an outlier must not stay in it, and a step must reach it.
            tamed = tame(merged.aligned)
            library = _shifted(tamed, counts, model) if tamed else [model] * len(uploads)
            for index, (entry, upload) in enumerate(zip(library, uploads, strict=True)):
                sections[f"library/{index}"] = {name: entry[name] for name in adapters}
                sections[f"moments/{index}"] = upload.moments
        self.advance(step.round, sections, *_figures(replies, uploads, merged))

    def addable(self, sections: dict[str, Arrays]) -> dict[str, Arrays]:
        """Experts are matched to the model that the round began with."""
        if "model" not in sections or self.settings.agg_strategy != "elma":
            return sections
        model, layers = sections["model"], self.layout.expert_layers(self.layout.shared_slots)
        orders = elma.match(self.global_model(), model, layers)
        return sections | {"model": elma.permute(model, layers, orders)}

    def global_model(self) -> Arrays:
        return {name: self._start[name] for name in self.layout.shared_shapes()} | self.latest.model

    def trained(self, snapshot: Snapshot) -> TrainedModel:
        private = self.layout.adapter_shapes(self.layout.private_slots)
        # The start supplies what was never sent: a fixed rule, and all adapters if comm=0.
        arrays = {name: array for name, array in self._start.items() if name not in private}
        sections = snapshot.sections
        sources = snapshot.groups or {site: self.context.sites[site] for site in snapshot.sites}
        library = [
            Source(name, count, sections.get(f"library/{index}", {}), moments)
            for index, (name, count) in enumerate(sources.items())
            if (moments := sections.get(f"moments/{index}"))
        ]
        return TrainedModel(arrays | snapshot.model, library)

    def outcome(self) -> Outcome:
        return self._closing.with_trunks(super().outcome())

    @functools.cached_property
    def _start(self) -> Arrays:
        return starting_values(self.layout, self.settings.seed)


def _shifted(models: list[Arrays], counts: list[int], wanted: Arrays) -> list[Arrays]:
    """Move all the models alike, so that their weighted mean is `wanted`."""
    mean = weighted_mean(models, counts)
    steps = {k: wanted[k] - mean[k] for k in mean if not np.array_equal(wanted[k], mean[k])}
    return [model | {name: model[name] + step for name, step in steps.items()} for model in models]


def _upload(reply: Reply) -> aggregation.Upload:
    """Without a score of its own model, that of the one it was sent counts. A sum has neither."""
    update = scope.ScopeUpdate.of(reply.packet)
    tally = update.local or update.incoming
    accuracy = scores(np.array(tally)).get("accuracy", 0.0) if tally else 0.0
    return aggregation.Upload(update.model, reply.count, accuracy, update.moments)


def _figures(
    replies: list[Reply], uploads: list[aggregation.Upload], merged: aggregation.Aggregate
) -> tuple[dict[str, Any], dict[str, dict[str, Any]]]:
    """For metrics.jsonl: the round's own, and each site's."""
    event: dict[str, Any] = {}
    by_site: dict[str, dict[str, Any]] = {reply.site: {} for reply in replies}
    if merged.anchor is not None:
        event["anchor"] = replies[merged.anchor].site
        for site, orders in zip(by_site.values(), merged.orders, strict=True):
            site["expert_order"] = {layer: order.tolist() for layer, order in orders.items()}
    if merged.targets and not replies[0].summed:
        moments, counts = [one.moments for one in uploads], [one.count for one in uploads]
        event["drift_distance"] = drift.distance(moments, counts)
    return event, by_site
