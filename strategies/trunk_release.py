"""SCOPE's closing exchange. With ttablend_target=both it brings the private trunks."""

import dataclasses

from scope_flwr.algorithms import Arrays, elma
from scope_flwr.algorithms.layout import Layout, Shapes
from scope_flwr.protocol import scope
from scope_flwr.strategies.base import SiteStrategy
from scope_flwr.strategies.replies import Reply
from scope_flwr.strategies.rounds import Outcome
from scope_flwr.strategies.stages import Finishing
from scope_flwr.wire import Packet, Step


class ReleasingTrunks(Finishing):
    """Ends the run as `Finishing` does, and collects the trunks that L-TTA is to blend."""

    exchange = scope.FINISH

    def __init__(self, server: SiteStrategy, layout: Layout) -> None:
        super().__init__(server)
        self._layout = layout
        self._wanted = server.settings.ttablend_target == "both" and server.settings.comm > 0
        self._trunks: dict[str, Arrays] = {}

    def needed(self, step: Step) -> int:
        return len(self.server.context.sites) if self._wanted else super().needed(step)

    def ask(self, step: Step, site: str) -> Packet:
        request = scope.ReleaseRequest.of(super().ask(step, site))
        request.release = self._releases(site)
        return request

    def uploads(self, step: Step, site: str) -> dict[str, Shapes]:
        trunk = self._layout.adapter_shapes(self._layout.private_slots)
        return {"private": trunk} if self._releases(site) else {}

    def learn(self, step: Step, replies: list[Reply[scope.Trunk]]) -> None:
        if self._wanted:
            self._trunks = {reply.site: reply.packet.private for reply in replies}

    def with_trunks(self, outcome: Outcome) -> Outcome:
        """Add the released trunks to the library, with their experts matched for blending."""
        if not any(self._trunks.values()):  # round 0 has none
            return outcome
        layers, library = self._layout.expert_layers(self._layout.private_slots), []
        first = self._trunks[outcome.model.library[0].name]
        for source in outcome.model.library:
            trunk = self._trunks[source.name]
            trunk = elma.permute(trunk, layers, elma.match(first, trunk, layers))
            library.append(dataclasses.replace(source, adapters=source.adapters | trunk))
        released = {"released_values": sum(array.size for array in first.values())}
        return Outcome(
            dataclasses.replace(outcome.model, library=library), outcome.summary | released
        )

    def _releases(self, site: str) -> bool:
        return self._wanted and site in self.server.chosen.sites
