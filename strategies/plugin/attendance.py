"""Who takes part in a round: waiting, sampling, the quorum, and the report by site."""

import logging
import math
import random
import time
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

from scope_flwr.errors import ScopeError
from scope_flwr.protocol.checks import Refused
from scope_flwr.strategies.plugin.replies import NodeReply, check_basics, is_number

log = logging.getLogger("flwr")  # the one that `flwr run --stream` shows

TRAIN, EVALUATE = "train", "evaluate"


@dataclass
class Report:
    """What became of one round's training or evaluation."""

    round: int
    stage: str
    sites: list[str]  # whose replies were used
    left_out: dict[str, str]  # site: reason
    missing: list[str]  # known sites that sent nothing
    anchor: str | None = None
    orders: dict[str, dict[str, list[int]]] = field(default_factory=dict)  # site: layer: order


@dataclass(frozen=True)
class Sampling:
    """How many of the connected nodes take part in training, or in evaluation."""

    stage: str
    fraction: float
    minimum: int

    def __post_init__(self) -> None:
        if not (is_number(self.fraction) and 0 <= self.fraction <= 1):
            raise ScopeError(
                f"The fraction to {self.stage} must be from 0 to 1, not {self.fraction!r}."
            )
        if not isinstance(self.minimum, int) or self.minimum < 0:
            raise ScopeError(
                f"The least number to {self.stage} must be 0 or more, not {self.minimum!r}."
            )

    def size(self, nodes: int) -> int:
        """Return the number to sample from that many nodes."""
        return max(int(nodes * self.fraction), self.minimum, 1)


class Attendance:
    """Keeps track of the sites: `choose` opens an exchange, and `settle` closes it."""

    def __init__(
        self, sites: Sequence[str], quorum: int | None, min_available: int, connect_timeout: float
    ) -> None:
        named = not isinstance(sites, str) and all(isinstance(s, str) and s for s in sites)
        if not named or len(set(sites)) < len(sites):
            raise ScopeError(f"sites must be a list of different names, not {sites!r}.")
        if quorum is not None and (not isinstance(quorum, int) or quorum < 1):
            raise ScopeError(f"quorum is a number of sites, 1 or more, not {quorum!r}.")
        if quorum and sites and quorum > len(sites):
            raise ScopeError(f"quorum={quorum} cannot be met by {len(sites)} sites.")
        if not (is_number(connect_timeout) and 0 <= connect_timeout < math.inf):
            raise ScopeError(f"connect_timeout must be a number of seconds: {connect_timeout!r}.")
        self.sites, self.quorum = set(sites), quorum
        self.min_available, self.connect_timeout = min_available, connect_timeout
        self.reports: list[Report] = []
        self.asked: list[str] = []
        self._passed_over: set[str] = set()
        self._needed = 0
        self._names: dict[str, str] = {}  # node: the name that it last gave

    def choose(
        self, number: int, sampling: Sampling, connected: Callable[[], Iterable[str]]
    ) -> list[str]:
        """Wait for enough nodes, within the limit, and sample from them."""
        self.asked = []
        if not sampling.fraction:
            return []
        expected = max(self.min_available, len(self.sites))
        floor = (self.quorum or 0) if sampling.stage == TRAIN else 0
        # Everyone is awaited once. After that a lost site does not hold up every round.
        awaited = self.min_available if self.reports else expected
        awaited = max(awaited, sampling.minimum, floor, self._quorum_of(sampling.size(expected)))
        deadline = time.monotonic() + self.connect_timeout
        while len(nodes := list(connected())) < awaited and time.monotonic() < deadline:
            time.sleep(0.2)
        size = max(sampling.size(max(len(nodes), expected)), floor)
        self._needed = self._quorum_of(size)
        if len(nodes) < awaited:
            text = (
                f"Round {number} ({sampling.stage}): {len(nodes)} of {awaited} nodes are connected "
                f"after {self.connect_timeout:g} s, and the quorum is {self._needed}. "
                f"{self._absent(nodes)}"
            )
            if len(nodes) < self._needed:
                raise ScopeError(text)
            log.warning("%s", text)
        self.asked = random.sample(nodes, min(size, len(nodes)))
        self._passed_over = set(nodes) - set(self.asked)
        return self.asked

    def settle(
        self,
        number: int,
        stage: str,
        replies: Sequence[NodeReply],
        check: Callable[[NodeReply], None] | None = None,
    ) -> list[NodeReply]:
        """Return the usable replies, sorted by site so that arrival order changes nothing."""
        answered = {reply.node for reply in replies}
        silent = [node for node in self.asked if node not in answered]
        everyone = [
            *replies,
            *(NodeReply(node, problem="no reply came in time") for node in silent),
        ]
        claims = Counter(reply.site for reply in replies if reply.site)
        usable, left_out = [], {}
        for reply in sorted(everyone, key=lambda reply: (reply.site, reply.node)):
            try:
                self._check_name(reply, claims[reply.site])
                check_basics(reply)
                if check:
                    check(reply)
                usable.append(reply)
            except Refused as reason:
                name = reply.site or self._names.get(reply.node, f"unnamed node {reply.node}")
                left_out[name] = str(reason)
        missing = self._missing(set(claims), everyone)
        sites = [reply.site for reply in usable]
        self.reports.append(Report(number, stage, sites, dict(sorted(left_out.items())), missing))
        lines = [f"{name} is left out: {reason}" for name, reason in sorted(left_out.items())]
        lines += [f"Nothing came from: {', '.join(missing)}"] if missing else []
        needed = max(self._needed, 1)
        if len(usable) < needed:
            head = f"Round {number} ({stage}): {len(usable)} usable, but the quorum is {needed}."
            raise ScopeError("\n  ".join([head, *lines]))
        for line in lines:
            log.warning("Round %d (%s): %s", number, stage, line)
        return usable

    def _quorum_of(self, size: int) -> int:
        return min(self.quorum or size, size)

    def _check_name(self, reply: NodeReply, claims: int) -> None:
        if not reply.site:
            return
        if self.sites and reply.site not in self.sites:
            raise Refused(f"its name is not one of {', '.join(sorted(self.sites))}")
        self._names[reply.node] = reply.site
        if claims > 1:  # nothing says which is the real one, so none is used
            raise Refused(f"{claims} replies carry this name")

    def _missing(self, heard: set[str], everyone: Sequence[NodeReply]) -> list[str]:
        known = set(self._names.values())
        # A site never heard from may be an unnamed node that sampling passed over.
        unnamed_failed = any(reply.node not in self._names for reply in everyone)
        if unnamed_failed or self._passed_over <= self._names.keys():
            known |= self.sites
        return sorted(known - heard - {self._names.get(node, "") for node in self._passed_over})

    def _absent(self, nodes: Sequence[str]) -> str:
        known = self.sites | set(self._names.values())
        absent = sorted(known - {self._names.get(node, "") for node in nodes})
        if not absent:
            return "The missing ones have never given a name; list them in `sites`."
        if unnamed := sum(node not in self._names for node in nodes):
            return f"Not heard from: {', '.join(absent)} ({unnamed} connected, but not yet named)."
        return f"Missing: {', '.join(absent)}."
