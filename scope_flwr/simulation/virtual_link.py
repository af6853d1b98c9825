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
    def send(self, number: int, ins: FitIns, timeout: float) -> FitRes:
        """Ask the client with this number."""


@dataclass(frozen=True)
class VirtualNodes:
    """Those of `flwr run`."""

    mailbox: Mailbox
    ids: list[int]

    @classmethod
    def of(cls, grid: Grid) -> "VirtualNodes":
        """A simulation's nodes register as the server starts."""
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
        reply = self.mailbox.send(self.ids[number % len(self.ids)], ins, timeout)
        # Flower never replaces a dead worker, so whatever the quorum this federation is spent.
        if reply and reply.has_error() and wording.worker_died(reply.error.reason):
            raise ScopeError(WORKER_DIED)
        return result_of(reply, timeout)


class VirtualLink:
    def __init__(self, settings: Settings, run: str, sites: list[str], nodes: Nodes | None) -> None:
        self._settings, self._run, self._nodes = settings, run, nodes
        self._number = {site: number for number, site in enumerate(sites)}
        # A few requests wait beside each running one, so that no worker idles between clients.
        self.at_once = 3 * (settings.parallel_clients or 10) if nodes else 1

    def gather(self, sites: list[str], needed: int) -> None:
        """Virtual nodes are always there."""

    def may_recover(self, causes: dict[str, str]) -> bool:
        return False

    def send(self, site: str, ins: FitIns) -> FitRes:
        ins, timeout = addressed(ins, self._settings, self._run, site), self._settings.round_timeout
        if self._nodes is None:
            return node.answer(ins)
        return self._nodes.send(self._number[site], ins, timeout)
