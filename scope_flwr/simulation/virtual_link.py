"""Reach a simulation's virtual clients: on Flower's nodes, or in turn in this process."""

import time
from dataclasses import dataclass
from typing import Protocol

from flwr.common import FitIns, FitRes
from flwr.serverapp import Grid

from scope_flwr.config import Settings
from scope_flwr.errors import WORKER_DIED, ScopeError
from scope_flwr.flower import wording
from scope_flwr.flower.messages import Mailbox, addressed, result_of
from scope_flwr.simulation import node

NODE_WAIT_SECONDS = 60


class Nodes(Protocol):
    """Workers that answer for virtual clients."""

    @property
    def at_once(self) -> int:
        """The most requests that may be under way."""

    def send(self, number: int, ins: FitIns, timeout: float) -> FitRes:
        """Return the reply of the client with this number, or a failure after `timeout` seconds."""


@dataclass(frozen=True)
class VirtualNodes:
    """The simulated nodes that `flwr run` starts.

    A client's state is on the disk, so any node can answer for it, and there may be fewer nodes
    than clients.
    """

    mailbox: Mailbox
    ids: list[int]
    at_once = 30

    @classmethod
    def of(cls, grid: Grid) -> "VirtualNodes":
        """Wait until all the nodes have registered, which they do as the server starts."""
        mailbox, deadline = Mailbox(grid, 0.1), time.monotonic() + NODE_WAIT_SECONDS
        nodes: list[int] = []
        while (now := mailbox.nodes()) != nodes or not now:
            if time.monotonic() > deadline:
                raise ScopeError(
                    f"No node joined within {NODE_WAIT_SECONDS} s. "
                    "For a deployment, name its sites with sites=a+b+c."
                )
            nodes = now
            time.sleep(0.3)
        return cls(mailbox, nodes)

    def send(self, number: int, ins: FitIns, timeout: float) -> FitRes:
        """Have one of the nodes answer for the client with this number."""
        reply = self.mailbox.send(self.ids[number % len(self.ids)], ins, timeout)
        # Flower never replaces a dead worker, so whatever the quorum this federation is spent.
        if reply and reply.has_error() and wording.worker_died(reply.error.reason):
            raise ScopeError(WORKER_DIED)
        return result_of(reply, timeout)


class VirtualLink:
    """The `Link` of a simulation. Without `nodes`, the `sites` answer in turn in this process."""

    def __init__(self, settings: Settings, run: str, sites: list[str], nodes: Nodes | None) -> None:
        self._settings, self._run, self._nodes = settings, run, nodes
        self._number = {site: number for number, site in enumerate(sites)}
        self.at_once = nodes.at_once if nodes else 1

    def gather(self, sites: list[str], needed: int) -> None:
        """Return at once, for virtual sites are always there."""

    def may_recover(self, causes: dict[str, str]) -> bool:
        """A virtual site that has failed would only fail again."""
        return False

    def send(self, site: str, ins: FitIns) -> FitRes:
        """Send a request to a site, and return its reply or a failure with the cause."""
        ins, timeout = addressed(ins, self._settings, self._run, site), self._settings.round_timeout
        if self._nodes is None:
            return node.answer(ins)
        return self._nodes.send(self._number[site], ins, timeout)
