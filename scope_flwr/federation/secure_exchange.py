"""The coordinator's side of an exchange under secure aggregation: four stages, and one sum."""

import math
import os
from collections import Counter
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
import pydantic
from flwr.common import Code, FitIns, FitRes, Parameters, parameters_to_ndarrays

from scope_flwr import wire
from scope_flwr.algorithms import Arrays
from scope_flwr.algorithms.layout import Shapes
from scope_flwr.errors import ScopeError
from scope_flwr.privacy import summands
from scope_flwr.privacy.identity import is_signed
from scope_flwr.privacy.opening import opened
from scope_flwr.protocol import secure
from scope_flwr.protocol.checks import Refused, check_arrays
from scope_flwr.protocol.common import Answer, Request
from scope_flwr.protocol.private import Spent
from scope_flwr.protocol.quorum import BelowQuorum, SitesAtFault
from scope_flwr.protocol.secure import Order
from scope_flwr.strategies.base import SiteStrategy
from scope_flwr.strategies.replies import SummedRes, signed_packet
from scope_flwr.wire import Packet, Step

Answered = TypeVar("Answered", bound=pydantic.BaseModel)
_FREE_SECTIONS = ("losses/", "scores/")  # The strategy does not list these among the arrays.


def secure_sum(
    strategy: SiteStrategy,
    send: Callable[[str, FitIns], FitRes],
    at_once: int,
    run: str,
    step: Step,
    requests: Mapping[str, FitIns],
) -> tuple[dict[str, SummedRes], dict[str, str]]:
    """Do one of a strategy's exchanges as a `SecureExchange`, and check the size of the sum.

    Return the one sum under its sites' names joined with +, and why any site is not in it.
    """
    stage = strategy.stage(step)

    def check(site: str, shapes: Shapes, packet: Packet) -> None:
        arrays = {k: shape for k, shape in shapes.items() if not k.startswith(_FREE_SECTIONS)}
        expected = wire.flatten(stage.uploads(step, site))
        if arrays != expected or shapes.get("scores/sums", (3,)) != (3,):
            raise Refused("its vector does not have the parts that were asked for")
        strategy.context.check_fingerprint(packet)
        kind = Spent if strategy.settings.dp_epsilon else Answer
        kind.of(packet).check(strategy.context.sender(site))

    first = requests[min(requests)]
    request = Request.of(wire.unpack(parameters_to_ndarrays(first.parameters), first.config))
    exchange = SecureExchange(send, at_once, run, step, secure.topics(step, request), check)
    total = exchange.do(requests, strategy.needed(step))
    sites = sorted(total.in_clear)
    images = sum(strategy.context.sites[site] for site in sites)
    packet = summands.pooled(total.arrays, images, stage.exchange.reply)
    try:
        strategy.check_sizes(step, packet, sites)
    except Refused as reason:
        cause = f"{reason.as_cause()} That is of its sum with the other sites', not of it alone."
        raise SitesAtFault(
            f"The secure sum over {', '.join(sites)} cannot be right: {reason}. One of these sites "
            "is faulty, and the sum hides which. Nothing of it was used. Start a new run without "
            "each in turn, with sites=, to find it.",
            dict.fromkeys(sites, cause),
        ) from None
    return {"+".join(sites): SummedRes.of(packet, images, total.in_clear)}, total.left_out


@dataclass(frozen=True)
class Sum:
    """The opened sum of a secure exchange, with the sites that are in it and out of it."""

    arrays: Arrays  # by "section/name"
    in_clear: dict[str, Packet]  # for each site in it, the fields that are not masked
    left_out: dict[str, str]  # why any other site is not in it


class SecureExchange:
    """One attempt at a sum. A site that fails at a stage is left out of the later ones.

    Args:
        send: Delivers a request to a site, and waits for its reply.
        at_once: The most requests that may be under way.
        run: The run's id, which the sites sign.
        step: The exchange.
        topics: What the sum tells of, as `secure.topics` gives it.
        check: Raises Refused for a site whose vector has the wrong parts, or whose reply is wrong.
    """

    def __init__(
        self,
        send: Callable[[str, FitIns], FitRes],
        at_once: int,
        run: str,
        step: Step,
        topics: list[str],
        check: Callable[[str, Shapes, Packet], None],
    ) -> None:
        self._send, self._at_once, self._run, self._step = send, at_once, run, step
        self._topics, self._check = topics, check
        self._attempt = os.urandom(16).hex()
        self._causes: dict[str, str] = {}
        self._required: list[str] = []  # those of a sum that has been opened before
        self._packets: dict[str, Packet] = {}  # the last stage's replies

    def do(self, requests: Mapping[str, FitIns], needed: int) -> Sum:
        """Ask each site its request. With fewer than `needed` in the sum, raise BelowQuorum."""
        self._invited, self._needed = sorted(requests), needed
        keys = self._advertised()
        order = Order(stage="share", attempt=self._attempt, keys=keys)

        def check_shared(site: str, answered: secure.Shared) -> None:
            if answered.sealed.keys() != keys.keys():
                raise Refused("it has not sealed shares for each site")

        shared = self._ask(dict.fromkeys(keys, order), secure.Shared, check_shared)
        total, shapes, clear = self._masked(shared, requests)

        def check_opening(site: str, answered: secure.Opening) -> None:
            if answered.shares.keys() != shared.keys():
                raise Refused("it does not hold a share for each site")

        summed, left_out = sorted(clear), dict(self._causes)
        self._needed = secure.majority(len(self._invited))
        order = Order(stage="open", attempt=self._attempt, summed=summed)
        openings = self._ask(dict.fromkeys(summed, order), secure.Opening, check_opening)
        sums = summands.decode(opened(total, summed, keys, openings, self._needed), shapes)
        return Sum(sums, clear, left_out)

    def _advertised(self) -> dict[str, secure.Keys]:
        first = Order(
            stage="keys", attempt=self._attempt, invited=self._invited, topics=self._topics
        )

        def check(site: str, answered: secure.Advertised) -> None:
            keys = (answered.keys.post, answered.keys.pair, answered.keys.own)
            content = secure.signed_content(self._run, self._step, first, site, *keys)
            if not is_signed(content, answered.keys.model_dump()["signed"]):
                raise Refused("its keys are not signed")

        answered = self._ask(dict.fromkeys(self._invited, first), secure.Advertised, check)
        for topic, sites in (pair for reply in answered.values() for pair in reply.opened.items()):
            # A sum over just these sites may have been seen. No other sum of it must ever be.
            self._needed, self._required = max(self._needed, len(sites)), sites
            because = f"The sum of {topic} has been opened over {', '.join(sites)}"
            self._causes |= dict.fromkeys(answered.keys() - sites, f"{because}, without it.")
            for site in self._causes.keys() & sites:
                if because not in self._causes[site]:
                    self._causes[site] += f" {because}, and cannot be repeated without it."
        keys = {site: reply.keys for site, reply in answered.items() if site not in self._causes}
        self._check_quorum(len(keys))
        return keys

    def _masked(
        self, shared: Mapping[str, secure.Shared], requests: Mapping[str, FitIns]
    ) -> tuple[np.ndarray, Shapes, dict[str, Packet]]:
        """Return the sum of the masked vectors, its parts, and what each site sent in the clear."""
        orders = {
            site: Order(
                stage="mask",
                attempt=self._attempt,
                sealed={sender: reply.sealed[site] for sender, reply in shared.items()},
            )
            for site in shared
        }
        answered = self._ask(orders, secure.Masked, self._check_masked, requests)
        # Only vectors with the same parts can be added.
        usual = Counter(reply.model_dump_json() for reply in answered.values()).most_common(1)[0][0]
        summed = [site for site, reply in answered.items() if reply.model_dump_json() == usual]
        self._causes |= dict.fromkeys(
            answered.keys() - summed, "Its upload has other parts than most."
        )
        self._check_quorum(len(summed))
        packets = {site: self._packets[site] for site in summed}
        total = sum(packet.sections["masked"]["vector"] for packet in packets.values())
        clear = {
            site: Packet(fields=summands.in_clear(reply.fields)) for site, reply in packets.items()
        }
        shapes = {name: tuple(shape) for name, shape in answered[summed[0]].shapes.items()}
        return np.asarray(total), shapes, clear

    def _check_masked(self, site: str, answered: secure.Masked) -> None:
        packet, length = self._packets[site], sum(map(math.prod, answered.shapes.values()))
        like = np.broadcast_to(np.uint64(0), length)
        check_arrays("array", wire.flatten(packet.sections), {"masked/vector": like})
        self._check(site, {name: tuple(shape) for name, shape in answered.shapes.items()}, packet)

    def _ask(
        self,
        orders: Mapping[str, Order],
        kind: type[Answered],
        check: Callable[[str, Answered], None],
        requests: Mapping[str, FitIns] | None = None,
    ) -> dict[str, Answered]:
        empty = FitIns(Parameters([], ""), wire.pack(Packet(fields={"step": self._step}))[1])

        def send(site: str) -> FitRes:
            ins = requests[site] if requests else empty
            config = ins.config | {secure.KEY: orders[site].model_dump_json()}
            return self._send(site, FitIns(ins.parameters, config))

        answers, self._packets = {}, {}
        with ThreadPoolExecutor(self._at_once) as pool:
            results = dict(zip(orders, pool.map(send, orders), strict=True))
        for site, result in sorted(results.items()):
            if result.status.code != Code.OK:
                self._causes[site] = result.status.message
                continue
            try:
                packet = self._packets[site] = signed_packet(self._step, site, result)
                check(site, answered := kind.model_validate(packet.fields.get(secure.KEY)))
                answers[site] = answered
            except pydantic.ValidationError:
                self._causes[site] = "Its reply was refused: its part of the sum is malformed."
            except Refused as reason:
                self._causes[site] = reason.as_cause()
        self._check_quorum(len(answers))
        return answers

    def _check_quorum(self, sites: int) -> None:
        if len(self._invited) < self._needed:
            raise ScopeError(
                f"A secure sum needs {self._needed} sites, and has {len(self._invited)}."
            )
        if sites < self._needed:
            raise BelowQuorum(self._step, self._causes, self._needed, self._required)
