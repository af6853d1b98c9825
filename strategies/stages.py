"""The server's side of each kind of exchange: `Stage`, and the stages that the methods share."""

from typing import TYPE_CHECKING

import numpy as np

from scope_flwr.algorithms import Arrays, centring, text_prior
from scope_flwr.algorithms.layout import HEAD_BIAS, HEAD_WEIGHT, Shapes
from scope_flwr.protocol import common
from scope_flwr.protocol.message import Exchange
from scope_flwr.strategies import text_head
from scope_flwr.strategies.replies import Reply
from scope_flwr.tasks import TASKS
from scope_flwr.wire import Packet, Step

if TYPE_CHECKING:
    from scope_flwr.strategies.base import SiteStrategy

FEWEST_SITES, MOST_SITES = 3, 32  # for the estimate at a new site


class Stage:
    """The server's side of one kind of exchange. Its methods mean what the strategy's hooks do.

    By default every member is asked, is sent nothing, and uploads no array.
    """

    exchange: Exchange

    def __init__(self, server: "SiteStrategy") -> None:
        self.server = server

    def prepare(self, step: Step) -> None:
        """Do the server's own work before the exchange."""

    def participants(self, step: Step) -> list[str]:
        """Return the sites that are asked."""
        return self.server.members

    def needed(self, step: Step) -> int:
        """Return the fewest usable replies with which the exchange counts."""
        return self.server.quorum(len(self.server.participants(step)))

    def validates(self) -> bool:
        """Whether the sites are to score the latest model first, if it has no score yet."""
        return False

    def ask(self, step: Step, site: str) -> Packet:
        """Return what a site is sent, besides the fields that every request has."""
        return self.exchange.request()

    def uploads(self, step: Step, site: str) -> dict[str, Shapes]:
        """Return the shapes of the arrays that the site must send back, by section and name."""
        return {}

    def learn(self, step: Step, replies: list[Reply]) -> None:
        """Take in the checked replies."""


class MethodStage(Stage):
    """An exchange that the strategy's own `ask`, `uploads` and `learn` describe."""

    def __init__(self, server: "SiteStrategy", exchange: Exchange) -> None:
        super().__init__(server)
        self.exchange = exchange

    def ask(self, step: Step, site: str) -> Packet:
        return self.server.ask(step, site)

    def uploads(self, step: Step, site: str) -> dict[str, Shapes]:
        return self.server.uploads(step, site)

    def learn(self, step: Step, replies: list[Reply]) -> None:
        self.server.learn(step, replies)


class Training(MethodStage):
    """A round's main exchange, in which the sites that were drawn train."""

    def participants(self, step: Step) -> list[str]:
        return self.server.round_sites(step.round)

    def validates(self) -> bool:
        return self.server.latest.round % self.server.settings.validate_every == 0


def without(site: str) -> str:
    """Return the section of the server's memory with the head solved without this site."""
    return f"without {site}"


class SolvingHead(Stage):
    """Solves the closed-form head from the sites' sums. It is round 0's model."""

    exchange = common.HEAD
    _text: np.ndarray | None = None

    def prepare(self, step: Step) -> None:
        """A fault in the class names then shows before the sites have done their work."""
        self._text = text_head.class_weights(self.server.context)

    def ask(self, step: Step, site: str) -> Packet:
        weights = TASKS[self.server.settings.task].head_weights(self._counts)
        return common.HeadRequest(class_weights=weights.tolist())

    def uploads(self, step: Step, site: str) -> dict[str, Shapes]:
        context = self.server.context
        size = self.server.feature_width + 1
        return {"head": {"gram": (size, size), "cross": (size, len(context.classes))}}

    def learn(self, step: Step, replies: list[Reply[common.HeadSums]]) -> None:
        parts = [reply.packet.head for reply in replies]
        self.server.start_from(self._solved(parts))
        if self.server.settings.centres:
            self.server.memory.sections["first_centre"] = centring.from_head_sums(parts)
        are_few = FEWEST_SITES <= len(replies) <= MOST_SITES and not replies[0].summed
        if self.server.settings.estimates and are_few:
            for number, reply in enumerate(replies):
                others = parts[:number] + parts[number + 1 :]
                self.server.memory.sections[without(reply.site)] = self._for_a_new_site(others)
        self.server.record({"event": "setup", "round": 0})

    @property
    def _counts(self) -> np.ndarray:
        return np.array(self.server.memory.fields["class_counts"])

    def _solved(self, parts: list[Arrays]) -> Arrays:
        settings, text = self.server.settings, self._text
        if text is None:
            head = TASKS[settings.task].solve(parts, self._counts, settings.head_penalty)
        else:
            head = text_prior.solve(parts, text, settings.head_penalty)
        return dict(zip((HEAD_WEIGHT, HEAD_BIAS), head, strict=True))

    def _for_a_new_site(self, parts: list[Arrays]) -> Arrays:
        if not self.server.settings.centres:
            return self._solved(parts)
        return self._solved(parts) | vars(
            centring.Centre.of([centring.from_head_sums(parts)], 1)[0]
        )


class ScoringLastRound(Stage):
    """No round follows the last, so it is scored in an exchange of its own."""

    exchange = common.SCORE

    def validates(self) -> bool:
        return True

    def ask(self, step: Step, site: str) -> Packet:
        return common.Request(model=self.server.model_for(self.server.latest, site))

    def learn(self, step: Step, replies: list[Reply]) -> None:
        self.server.selection.judge()


class Finishing(Stage):
    """Each site gets the chosen round, and keeps its own model."""

    exchange = common.FINISH

    def participants(self, step: Step) -> list[str]:
        return list(self.server.context.sites)

    def ask(self, step: Step, site: str) -> Packet:
        return common.Request(model=self.server.model_for(self.server.chosen, site))
