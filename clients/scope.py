"""SCOPE's client. It owns the images and the private trunk."""

import numpy as np

from scope_flwr.algorithms import Arrays
from scope_flwr.algorithms.layout import Layout
from scope_flwr.algorithms.start import starting_values
from scope_flwr.clients.base import Site, SiteClient
from scope_flwr.config import Settings
from scope_flwr.errors import SharedError
from scope_flwr.models.backbone import Backbone
from scope_flwr.training.local import train_round
from scope_flwr.training.passes import Passes
from scope_flwr.training.runtime import cached_model, choose_runtime, should_compile
from scope_flwr.training.step import StepOptions, cached_step
from scope_flwr.wire import Packet, Step


class ScopeClient(SiteClient):
    def __init__(self, settings: Settings, site: Site, backbone: Backbone) -> None:
        super().__init__(settings, site, backbone)
        self.runtime = choose_runtime(settings.device, settings.precision)
        self.layout = Layout.of(settings, backbone.width, backbone.depth, len(site.classes))
        self.model = cached_model(backbone, self.layout)
        self.passes = Passes(self.model, self.runtime, settings.test_batch_size)
        self._private_names = list(self.layout.adapter_shapes(self.layout.private_slots))

    def load(self, shared: Arrays, private_round: int) -> None:
        owner = "" if self.settings.common_start else self.site.name
        kept = private_round and self._private_names
        private = self.site.state.load(private_round) if kept else {}
        self.model.load(starting_values(self.layout, self.settings.seed, owner) | shared | private)

    def score(self) -> np.ndarray:
        """An unseen site would run the model without a private trunk."""
        own = self.settings.protocol == "per_site"
        return self.passes.score(
            self.site.val, self.layout.slots if own else self.layout.shared_slots
        )

    def work(self, step: Step, request: Packet, reply: Packet) -> None:
        settings, site, layout = self.settings, self.site, self.layout
        # A deployed site starts a process for every round, and would compile in each.
        rounds = 1 if settings.sites else settings.comm
        images = site.process_images * rounds * settings.local_epochs
        compiled = should_compile(settings.compile, self.runtime, self.backbone, images)
        train_step = cached_step(self.model, self.runtime, StepOptions.of(settings, compiled))
        targets = request.sections.get("targets")
        with self.timed("training", reply):
            epoch = train_round(train_step, site.train, settings, targets, step.round, site.name)

        reply.sections["model"] = self.model.arrays(layout.shared_shapes())
        if settings.shares_moments:
            exact = settings.moments == "exact"
            moments = self.passes.moments(site.train, layout.slots) if exact else epoch.moments
            reply.sections["moments"] = moments
        if self._private_names:
            site.state.save(step.round, self.model.arrays(self._private_names))
        reply.fields |= {
            "local": self.passes.score(site.val, layout.slots).tolist(),
            "losses": epoch.losses,
            "expert_use": {
                slot.name: (served / served.sum()).astype(float).round(4).tolist()
                for slot, served in zip(layout.shared_slots, epoch.served, strict=True)
            },
        }

    def finish(self, request: Packet, reply: Packet) -> None:
        super().finish(request, reply)
        if request.fields["release"]:
            if not self.settings.release_private_trunk:
                raise SharedError("This site has not consented to release its private trunk.")
            reply.sections["private"] = self.model.arrays(self._private_names)

    def own_model(self) -> Arrays:
        return self.model.arrays(self.model.tensors)

    def head_statistics(self, class_weights: np.ndarray) -> Arrays:
        return self.passes.head_statistics(self.site.train, class_weights)
