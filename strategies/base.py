"""Flower's `Strategy` over named sites, with checked replies and a quorum."""

import functools
from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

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
from scope_flwr.algorithms import Arrays
from scope_flwr.algorithms.layout import Shapes
from scope_flwr.config import Settings
from scope_flwr.config.groups.run import CLASSIFICATION
from scope_flwr.config.protection import is_plain_method
from scope_flwr.errors import ScopeError
from scope_flwr.privacy.head_check import noisy_head_check
from scope_flwr.protocol.checks import Refused, check_arrays, decoded
from scope_flwr.protocol.message import Exchange, Message, Sender
from scope_flwr.protocol.quorum import MISNAMED, BelowQuorum, SitesAtFault, quorum_of
from scope_flwr.protocol.secure import fewest_summed
from scope_flwr.protocol.sizes import Bounds, Scale, check_sizes, most_steps
from scope_flwr.wire import Packet, Step

Record = Callable[[dict[str, Any]], None]
Content = TypeVar("Content", bound=Packet)


@dataclass(frozen=True)
class Task:
    """All that a strategy is told. It never sees a site's data."""

    settings: Settings
    sites: dict[str, int]  # each site's number of training images
    classes: list[str]
    backbone: Any  # untyped, so that a strategy that only reads its sizes needs no torch
    source: tuple[Any, ...] = ()  # the server's own training and validation images, if any
    validation: dict[str, int] = field(default_factory=dict)  # each site's number of images
    scale: Scale | None = None  # of the backbone's numbers, for the check of an upload's size
    # How many sites have named each class. With it, a run with secure sums begins with a census.
    holders: list[int] | None = None


@dataclass(frozen=True)
class Reply(Generic[Content]):
    site: str
    count: int
    packet: Content
    # Of a sum, which stands in for its sites as one: what each of them said in the clear.
    summed: dict[str, Packet] = field(default_factory=dict)

    @property
    def by_site(self) -> dict[str, Packet]:
        return self.summed or {self.site: self.packet}


class SiteStrategy(Strategy):
    """Flower's round n is `steps[n - 1]`, and a proxy's `cid` is its site's name.

    Every exchange is a `fit`: sites score the incoming model there, which saves a message.
    Flower's `Parameters` are the arrays of `global_model`, in the order of their names.
    """

    def __init__(self, task: Task, record: Record) -> None:
        self.task, self.settings, self.record = task, task.settings, record
        self._prepared = 0
        self._returned: tuple[Arrays, Parameters] | None = None

    @functools.cached_property
    def steps(self) -> list[Step]:
        return self.schedule()

    @abstractmethod
    def schedule(self) -> list[Step]:
        """The run's exchanges, in order."""

    @abstractmethod
    def exchange(self, step: Step) -> Exchange:
        """The types of a step's request and reply."""

    @abstractmethod
    def prepare(self, step: Step) -> None:
        """The server's own work before an exchange. It is done once, even if that is repeated."""

    @abstractmethod
    def participants(self, step: Step) -> list[str]:
        """The sites that are asked."""

    @abstractmethod
    def needed(self, step: Step) -> int:
        """The fewest usable replies with which the exchange counts."""

    @abstractmethod
    def request(self, step: Step, site: str) -> Packet:
        """What one site is sent."""

    @abstractmethod
    def expected(self, step: Step, site: str) -> dict[str, Shapes]:
        """The arrays that its reply must hold, by section."""

    def refuse(self, step: Step, reply: Reply) -> str | None:
        """A further reason to leave out a reply that has passed its exchange's checks."""
        return None

    @abstractmethod
    def absorb(self, step: Step, replies: list[Reply]) -> dict[str, Scalar]:
        """Take in the checked replies, which are sorted by site. Return metrics for Flower."""

    @abstractmethod
    def global_model(self) -> Arrays:
        """The shared arrays as they stand."""

    @abstractmethod
    def adopt(self, model: Arrays) -> None:
        """Go on from these shared arrays."""

    def quorum(self, sites: int) -> int:
        fewest = fewest_summed(sites) if self.settings.secure_aggregation and sites else 0
        return max(quorum_of(sites, self.settings), fewest)

    def is_summed(self, step: Step) -> bool:
        """Whether the exchange goes as a secure sum."""
        return False

    def groups(self, step: Step) -> int:
        """The groups in which the exchange's replies are added up, or 0 if each stays whole."""
        return 0

    def addable(self, sections: dict[str, Arrays]) -> dict[str, Arrays]:
        """A reply's arrays, in a form that can be added to its group's."""
        return sections

    def initialize_parameters(self, client_manager: ClientManager) -> Parameters:
        return self._parameters()

    def configure_fit(
        self, server_round: int, parameters: Parameters, client_manager: ClientManager
    ) -> list[tuple[ClientProxy, FitIns]]:
        step = self.steps[server_round - 1]
        if self._prepared != server_round:
            self._take(parameters)
            self.prepare(step)
            self._prepared = server_round
        proxies, instructions = client_manager.all(), []
        last: list[Any] = []
        packed = ndarrays_to_parameters([])
        for site in self.participants(step):
            packet = self.request(step, site)
            packet.fields["step"] = step
            arrays, header = wire.pack(packet)
            if list(map(id, arrays)) != list(map(id, last)):  # most sites get the same bytes
                last, packed = arrays, ndarrays_to_parameters(arrays)
            instructions.append((proxies[site], FitIns(packed, header)))
        return instructions

    def aggregate_fit(
        self,
        server_round: int,
        results: list[tuple[ClientProxy, FitRes]],
        failures: list[tuple[ClientProxy, FitRes] | BaseException],
    ) -> tuple[Parameters, dict[str, Scalar]]:
        step = self.steps[server_round - 1]
        causes, replies = {}, []
        for failure in failures:
            if isinstance(failure, BaseException):
                raise failure
            causes[failure[0].cid] = failure[1].status.message
        for proxy, result in sorted(results, key=lambda pair: pair[0].cid):
            try:
                replies.append(self.checked(step, proxy.cid, result))
            except Refused as reason:
                causes[proxy.cid] = reason.as_cause()
        if len(replies) < self.needed(step):
            raise BelowQuorum(step, causes, self.needed(step))
        self.record_left_out(step, causes)
        metrics = self.absorb(step, replies)
        return self._parameters(), metrics

    def record_left_out(self, step: Step, causes: dict[str, str]) -> None:
        if misnamed := {site: own for site, own in causes.items() if own.startswith(MISNAMED)}:
            # The set-up's sums hold its labels already, so leaving it out now would not do.
            lines = [f"At {site}: {cause}" for site, cause in sorted(misnamed.items())]
            heading = "The sites do not agree on what their classes are."
            raise SitesAtFault("\n".join([heading, *lines]), misnamed)
        if causes:
            event = {"event": "left_out", "round": step.round, "exchange": step.kind}
            self.record(event | {"causes": dict(sorted(causes.items()))})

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

    def _parameters(self) -> Parameters:
        model, last = dict(sorted(self.global_model().items())), self._returned
        if not last or list(map(id, model.values())) != list(map(id, last[0].values())):
            last = self._returned = model, ndarrays_to_parameters(list(model.values()))
        return last[1]

    def _take(self, parameters: Parameters) -> None:
        """Whoever drives the strategy may hand it another model than the one that it returned."""
        if not parameters.tensors or (self._returned and parameters is self._returned[1]):
            return
        if parameters.tensors != self._parameters().tensors:
            like = dict(sorted(self.global_model().items()))
            try:
                arrays = parameters_to_ndarrays(parameters)
                given = decoded("they", lambda: dict(zip(like, arrays, strict=True)))
                check_arrays("array", given, like)
            except Refused as reason:
                raise ScopeError(f"The parameters are not this model's: {reason}.") from None
            self.adopt(given)

    def sender(self, site: str) -> Sender:
        task = self.task
        sizes = (len(task.classes), task.sites[site], task.validation.get(site))
        withholds = bool(task.settings.sites) or task.settings.secure_aggregation
        return Sender(*sizes, task.settings.task == CLASSIFICATION, withholds)

    def check_sizes(self, step: Step, packet: Packet, sites: list[str]) -> None:
        """Raise Refused if one site's upload, or several sites' sum, is too large to be right."""
        images = [self.task.sites[site] for site in sites]
        bounds = Bounds(
            images=sum(images),
            head_weight=self.most_head_weight(sum(images)),
            start=self.global_model() if "model" in packet.sections else {},
            steps=most_steps(self.settings, max(images)),
            scale=self.task.scale,
            is_plain=is_plain_method(self.settings),
            is_noisy_head=noisy_head_check(self.settings, images),
        )
        check_sizes(step.kind, packet.sections, bounds, self.settings)

    def most_head_weight(self, images: int) -> float:
        """What that many images can weigh together in the closed-form head."""
        return images

    def check_fingerprint(self, packet: Packet) -> None:
        if packet.fields.get("fingerprint") != self.task.backbone.fingerprint:
            raise Refused("its backbone's weights are not the server's")

    def checked(self, step: Step, site: str, result: FitRes) -> Reply[Message]:
        packet = signed_packet(step, site, result)
        self.check_fingerprint(packet)
        if (count := result.num_examples) != (images := self.task.sites[site]):
            raise Refused(f"it counts {count} training images, but joined with {images}")
        check_arrays(
            "array", wire.flatten(packet.sections), wire.flatten(self.expected(step, site))
        )
        reply = Reply(site, result.num_examples, self.exchange(step).reply.of(packet))
        reply.packet.check(self.sender(site))
        self.check_sizes(step, reply.packet, [site])
        if reason := self.objection(step, reply):
            raise Refused(reason)
        return reply

    def objection(self, step: Step, reply: Reply) -> str | None:
        return self.refuse(step, reply)


def signed_packet(step: Step, site: str, result: FitRes) -> Packet:
    """The reply's content, if it says that it is this site's answer to this exchange."""
    packet = decoded(
        "it", lambda: wire.unpack(parameters_to_ndarrays(result.parameters), result.metrics)
    )
    result.parameters.tensors.clear()  # with many sites, two copies of each reply add up
    if packet.fields.get("site") != site:
        raise Refused(f"it is signed with the name {packet.fields.get('site')!r}")
    if packet.fields.get("step") != list(step):
        raise Refused("it answers another exchange")
    return packet
