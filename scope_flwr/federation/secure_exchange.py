"""The coordinator's side of an exchange under secure aggregation: four stages, and one sum."""

import math
import os
from collections import Counter
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, TypeVar

import numpy as np
import pydantic
from flwr.common import Code, FitIns, FitRes, Parameters

from scope_flwr import wire
from scope_flwr.algorithms.layout import Shapes
from scope_flwr.errors import ScopeError
from scope_flwr.privacy import summands
from scope_flwr.privacy.identity import is_signed
from scope_flwr.privacy.opening import opened
from scope_flwr.protocol import secure
from scope_flwr.protocol.checks import Refused, check_arrays
from scope_flwr.protocol.common import Answer, Request
from scope_flwr.protocol.private import Spent
from scope_flwr.protocol.quorum import BelowQuorum
from scope_flwr.protocol.secure import Order
from scope_flwr.strategies.base import Reply, SiteStrategy
from scope_flwr.wire import Packet, Step

if TYPE_CHECKING:
    from scope_flwr.federation.exchanges import Link

Said = TypeVar("Said", bound=pydantic.BaseModel)
_FREE_SECTIONS = ("losses/", "scores/")  # what the strategy does not list among the arrays


class SecureExchange:
    """One attempt. A site that fails at a stage is left out of the later ones."""

    def __init__(self, strategy: SiteStrategy, link: "Link", run: str, step: Step) -> None:
        self._strategy, self._link, self._run, self._step = strategy, link, run, step
        self._attempt = os.urandom(16).hex()
        self._invited = sorted(strategy.participants(step))
        self._needed = strategy.needed(step)
        self._causes: dict[str, str] = {}
        self._required: list[str] = []  # those of a sum that has been opened before
        self._packets: dict[str, Packet] = {}  # the last stage's replies

    def do(self, requests: Mapping[str, FitIns]) -> Reply:
        keys = self._advertised()
        order = Order(stage="share", attempt=self._attempt, keys=keys)

        def check_shared(site: str, said: secure.Shared) -> None:
            if said.sealed.keys() != keys.keys():
                raise Refused("it has not sealed shares for each site")

        shared = self._ask(dict.fromkeys(keys, order), secure.Shared, check_shared)
        total, shapes, clear = self._masked(shared, requests)

        def check_opening(site: str, said: secure.Opening) -> None:
            if said.shares.keys() != shared.keys():
                raise Refused("it does not hold a share for each site")

        summed, left_out = sorted(clear), dict(self._causes)
        self._needed = secure.majority(len(self._invited))
        order = Order(stage="open", attempt=self._attempt, summed=summed)
        openings = self._ask(dict.fromkeys(summed, order), secure.Opening, check_opening)
        sums = summands.decode(opened(total, summed, keys, openings, self._needed), shapes)
        self._strategy.record_left_out(self._step, left_out)
        images = sum(self._strategy.task.sites[site] for site in summed)
        packet = self._strategy.exchange(self._step).reply.of(summands.pooled(sums, images))
        return Reply("+".join(summed), images, packet, clear)

    def _advertised(self) -> dict[str, secure.Keys]:
        request = Request.of(self._strategy.request(self._step, self._invited[0]))
        first = Order(
            stage="keys",
            attempt=self._attempt,
            invited=self._invited,
            topics=secure.topics(self._step, request),
        )

        def check(site: str, said: secure.Advertised) -> None:
            keys = (said.keys.post, said.keys.pair, said.keys.own)
            content = secure.signed_content(self._run, self._step, first, site, *keys)
            if not is_signed(content, said.keys.model_dump()["signed"]):
                raise Refused("its keys are not signed")

        said = self._ask(dict.fromkeys(self._invited, first), secure.Advertised, check)
        for topic, sites in (pair for own in said.values() for pair in own.opened.items()):
            # A sum over just these sites may have been seen. No other sum of it must ever be.
            self._needed, self._required = max(self._needed, len(sites)), sites
            because = f"The sum of {topic} has been opened over {', '.join(sites)}"
            self._causes |= dict.fromkeys(said.keys() - sites, f"{because}, without it.")
            for site in self._causes.keys() & sites:
                if because not in self._causes[site]:
                    self._causes[site] += f" {because}, and cannot be repeated without it."
        keys = {site: own.keys for site, own in said.items() if site not in self._causes}
        self._check_quorum(len(keys))
        return keys

    def _masked(
        self, shared: Mapping[str, secure.Shared], requests: Mapping[str, FitIns]
    ) -> tuple[np.ndarray, Shapes, dict[str, Packet]]:
        """Return the sum of the masked vectors, its parts, and what each site said in the clear."""
        orders = {
            site: Order(
                stage="mask",
                attempt=self._attempt,
                sealed={sender: own.sealed[site] for sender, own in shared.items()},
            )
            for site in shared
        }
        said = self._ask(orders, secure.Masked, self._check_masked, requests)
        # Only vectors with the same parts can be added.
        usual = Counter(own.model_dump_json() for own in said.values()).most_common(1)[0][0]
        summed = [site for site, own in said.items() if own.model_dump_json() == usual]
        self._causes |= dict.fromkeys(said.keys() - summed, "Its upload has other parts than most.")
        self._check_quorum(len(summed))
        packets = {site: self._packets[site] for site in summed}
        total = sum(packet.sections["masked"]["vector"] for packet in packets.values())
        clear = {
            site: Packet(fields=summands.in_clear(own.fields)) for site, own in packets.items()
        }
        shapes = {name: tuple(shape) for name, shape in said[summed[0]].shapes.items()}
        return np.asarray(total), shapes, clear

    def _check_masked(self, site: str, said: secure.Masked) -> None:
        expected = wire.flatten(self._strategy.expected(self._step, site))
        arrays = {k: tuple(v) for k, v in said.shapes.items() if not k.startswith(_FREE_SECTIONS)}
        if arrays != expected or said.shapes.get("scores/sums", [3]) != [3]:
            raise Refused("its vector does not have the parts that were asked for")
        packet, length = self._packets[site], sum(map(math.prod, said.shapes.values()))
        like = np.broadcast_to(np.uint64(0), length)
        check_arrays("array", wire.flatten(packet.sections), {"masked/vector": like})
        self._strategy.check_fingerprint(packet)
        kind = Spent if self._strategy.settings.dp_epsilon else Answer
        kind.of(packet).check(self._strategy.sender(site))

    def _ask(
        self,
        orders: Mapping[str, Order],
        kind: type[Said],
        check: Callable[[str, Said], None],
        requests: Mapping[str, FitIns] | None = None,
    ) -> dict[str, Said]:
        empty = FitIns(Parameters([], ""), wire.pack(Packet(fields={"step": self._step}))[1])

        def send(site: str) -> FitRes:
            ins = requests[site] if requests else empty
            config = ins.config | {secure.KEY: orders[site].model_dump_json()}
            return self._link.send(site, FitIns(ins.parameters, config))

        answers, self._packets = {}, {}
        with ThreadPoolExecutor(self._link.at_once) as pool:
            results = dict(zip(orders, pool.map(send, orders), strict=True))
        for site, result in sorted(results.items()):
            if result.status.code != Code.OK:
                self._causes[site] = result.status.message
                continue
            try:
                packet = self._packets[site] = self._strategy.signed_packet(
                    self._step, site, result
                )
                check(site, said := kind.model_validate(packet.fields.get(secure.KEY)))
                answers[site] = said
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
