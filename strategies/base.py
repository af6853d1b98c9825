"""What every method's strategy shares: named sites, checked replies and a quorum."""

import functools
import math
from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from flwr.common import (
    EvaluateIns,
    FitIns,
    FitRes,
    Parameters,
    Scalar,
    ndarrays_to_parameters,
    parameters_to_ndarrays,
)
from flwr.server.client_manager import ClientManager
from flwr.server.client_proxy import ClientProxy
from flwr.server.strategy import Strategy

from scope_flwr import wire
from scope_flwr.algorithms.layout import Shapes
from scope_flwr.config import Settings
from scope_flwr.errors import UNREADABLE_REPLY, ScopeError
from scope_flwr.strategies.checks import array_problem, field_problem, total_problem
from scope_flwr.wire import Packet, Step

Record = Callable[[dict[str, Any]], None]


@dataclass(frozen=True)
class Task:
    """All that a strategy is told. It never sees a site's data."""

    settings: Settings
    sites: dict[str, int]  # each site's number of training images
    classes: list[str]
    backbone: Any  # untyped, so that a strategy that only reads its sizes needs no torch
    source: tuple[Any, ...] = ()  # the server's own training and validation images, if any
    validation: dict[str, int] = field(default_factory=dict)  # each site's number of images


@dataclass(frozen=True)
class Reply:
    site: str
    count: int
    packet: Packet


class BelowQuorum(ScopeError):
    """Too few sites answered an exchange. The strategy is as it was before it."""

    def __init__(self, step: Step, causes: dict[str, str], needed: int) -> None:
        sites_by_cause: dict[str, list[str]] = {}
        for site, cause in sorted(causes.items()):
            sites_by_cause.setdefault(cause, []).append(site)
        what = f"Round {step.round}" if step.round else "Set-up"
        lines = [f"At {', '.join(sites)}: {cause}" for cause, sites in sites_by_cause.items()]
        super().__init__("\n".join([f"{what} failed: its quorum is {needed}.", *lines]))
        self.causes = causes


class SiteStrategy(Strategy):
    """Flower's round n is `steps[n - 1]`, and a proxy's `cid` is its site's name.

    Every exchange is a `fit`: sites score the incoming model there, which saves a message.
    """

    def __init__(self, task: Task, record: Record) -> None:
        self.task, self.settings, self.record = task, task.settings, record
        self._prepared = 0

    @functools.cached_property
    def steps(self) -> list[Step]:
        return self.schedule()

    @abstractmethod
    def schedule(self) -> list[Step]:
        """The run's exchanges, in order."""

    def prepare(self, step: Step) -> None:
        """The server's own work before an exchange. It is done once, even if that is repeated."""

    def participants(self, step: Step) -> list[str]:
        return list(self.task.sites)

    def needed(self, step: Step) -> int:
        """The fewest good replies with which the exchange counts."""
        return self.quorum(len(self.participants(step)))

    @abstractmethod
    def request(self, step: Step, site: str) -> Packet:
        """What one site is sent."""

    @abstractmethod
    def expected(self, step: Step, site: str) -> dict[str, Shapes]:
        """The arrays that a reply must hold, by section."""

    def expected_fields(self, step: Step) -> list[str]:
        return []

    def refuse(self, step: Step, reply: Reply) -> str | None:
        """A method's own reason to leave out a reply whose names and shapes are right."""
        return None

    @abstractmethod
    def absorb(self, step: Step, replies: list[Reply]) -> None:
        """Take in checked replies, sorted by site so that arrival order changes nothing."""

    def quorum(self, sites: int) -> int:
        if self.settings.quorum is None:  # a simulated result should not depend on who failed
            return sites // 2 + 1 if self.settings.sites and sites else sites
        return math.ceil(round(self.settings.quorum * sites, 6))

    def configure_fit(
        self, server_round: int, parameters: Parameters, client_manager: ClientManager
    ) -> list[tuple[ClientProxy, FitIns]]:
        step = self.steps[server_round - 1]
        if self._prepared != server_round:
            self.prepare(step)
            self._prepared = server_round
        proxies, instructions = client_manager.all(), []
        last: list[Any] = []
        parameters = ndarrays_to_parameters([])
        for site in self.participants(step):
            packet = self.request(step, site)
            packet.fields["step"] = step
            arrays, header = wire.pack(packet)
            if list(map(id, arrays)) != list(map(id, last)):  # most sites get the same bytes
                last, parameters = arrays, ndarrays_to_parameters(arrays)
            instructions.append((proxies[site], FitIns(parameters, header)))
        return instructions

    def aggregate_fit(
        self,
        server_round: int,
        results: list[tuple[ClientProxy, FitRes]],
        failures: list[tuple[ClientProxy, FitRes] | BaseException],
    ) -> tuple[None, dict[str, Scalar]]:
        step = self.steps[server_round - 1]
        causes = {}
        for failure in failures:
            if isinstance(failure, BaseException):
                raise failure
            causes[failure[0].cid] = failure[1].status.message
        replies = []
        for proxy, result in sorted(results, key=lambda pair: pair[0].cid):
            try:
                packet = wire.unpack(parameters_to_ndarrays(result.parameters), result.metrics)
            except (ValueError, TypeError, KeyError, AttributeError, EOFError):
                causes[proxy.cid] = UNREADABLE_REPLY
                continue
            result.parameters.tensors.clear()  # with many sites, two copies of each reply add up
            reply = Reply(proxy.cid, result.num_examples, packet)
            if problem := self._problem(step, reply):
                causes[proxy.cid] = f"Its reply was refused: {problem}."
            else:
                replies.append(reply)
        if len(replies) < self.needed(step):
            raise BelowQuorum(step, causes, self.needed(step))
        if causes:
            event = {"event": "left_out", "round": step.round, "exchange": step.kind}
            self.record(event | {"causes": dict(sorted(causes.items()))})
        self.absorb(step, replies)
        return None, {}

    def initialize_parameters(self, client_manager: ClientManager) -> Parameters:
        """Empty: sites derive their starting values from the seed."""
        return ndarrays_to_parameters([])

    def configure_evaluate(
        self, server_round: int, parameters: Parameters, client_manager: ClientManager
    ) -> list[tuple[ClientProxy, EvaluateIns]]:
        return []

    def aggregate_evaluate(
        self, server_round: int, results: list[Any], failures: list[Any]
    ) -> tuple[None, dict[str, Scalar]]:
        return None, {}

    def evaluate(self, server_round: int, parameters: Parameters) -> None:
        return None

    def _problem(self, step: Step, reply: Reply) -> str | None:
        fields, images = reply.packet.fields, self.task.sites[reply.site]
        if fields.get("site") != reply.site:
            return f"it is signed with the name {fields.get('site')!r}"
        if fields.get("step") != list(step):
            return "it answers another exchange"
        if fields.get("fingerprint") != self.task.backbone.fingerprint:
            return "its backbone's weights are not the server's"
        if reply.count != images:
            return f"it counts {reply.count} training images, but joined with {images}"
        return (
            array_problem(reply.packet.sections, self.expected(step, reply.site))
            or field_problem(fields, self.expected_fields(step), len(self.task.classes))
            or total_problem(fields, self.task.validation.get(reply.site))
            or self.refuse(step, reply)
        )
