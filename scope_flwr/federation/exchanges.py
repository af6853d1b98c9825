"""Drive a strategy with Flower's server, over sites that are known by name."""

import logging
from typing import Any, Protocol

from flwr.common import FitIns, FitRes, Parameters
from flwr.server import Server, SimpleClientManager
from flwr.server.client_proxy import ClientProxy

from scope_flwr.federation.grouped_exchange import grouped_replies
from scope_flwr.federation.secure_exchange import summed_reply
from scope_flwr.protocol.quorum import BelowQuorum
from scope_flwr.strategies.base import SiteStrategy


class Link(Protocol):
    """How requests reach the sites."""

    at_once: int  # the most requests that may be under way

    def gather(self, sites: list[str], needed: int) -> None:
        """Wait, within a limit, until `needed` of `sites` can be reached."""

    def send(self, site: str, ins: FitIns) -> FitRes:
        """Deliver a request, and wait for the reply within a limit."""

    def may_recover(self, causes: dict[str, str]) -> bool:
        """Whether an exchange that failed for these causes is worth one more try."""


class _SiteProxy(ClientProxy):
    def __init__(self, site: str, link: Link) -> None:
        super().__init__(site)
        self._link = link

    def fit(self, ins: FitIns, timeout: float | None, group_id: int | None) -> FitRes:
        return self._link.send(self.cid, ins)

    def _unused(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError("Every exchange is a fit.")

    get_properties = get_parameters = evaluate = reconnect = _unused


class Exchanges:
    def __init__(self, strategy: SiteStrategy, link: Link, run: str) -> None:
        self._strategy, self._link, self._run = strategy, link, run
        manager = SimpleClientManager()
        for site in strategy.task.sites:
            manager.register(_SiteProxy(site, link))
        self._server = Server(client_manager=manager, strategy=strategy)
        self._server.set_max_workers(link.at_once)

    def do(self, index: int) -> None:
        try:
            self._attempt(index)
        except BelowQuorum as error:
            if not (error.required or self._link.may_recover(error.causes)):
                raise
            print(f"{error}\nTrying once more.", flush=True)
            self._link.gather(error.required, len(error.required))
            self._attempt(index)

    def _attempt(self, index: int) -> None:
        strategy, flower_log = self._strategy, logging.getLogger("flwr")
        step, level = strategy.steps[index], flower_log.level
        self._link.gather(strategy.participants(step), strategy.needed(step))
        if strategy.is_summed(step) or strategy.groups(step):
            # Flower's round is one request and its reply, and it holds all the replies.
            nothing = self._server.parameters = Parameters([], "")
            asked = strategy.configure_fit(index + 1, nothing, self._server.client_manager())
            requests = {proxy.cid: ins for proxy, ins in asked}
            if groups := strategy.groups(step):
                replies = grouped_replies(strategy, self._link, step, requests, groups)
            else:
                replies = [summed_reply(strategy, self._link, self._run, step, requests)]
            strategy.absorb(step, replies)
            return
        flower_log.setLevel(logging.WARNING)  # its lines count exchanges, and ours count rounds
        try:
            parameters, *_ = self._server.fit_round(index + 1, None) or [None]
        finally:
            flower_log.setLevel(level)
        # With no site to ask, Flower skips the aggregation, and the strategy goes on from its own.
        self._server.parameters = parameters or Parameters([], "")
