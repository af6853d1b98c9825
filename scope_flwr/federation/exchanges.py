"""Drive a strategy with Flower's server, over sites that are known by name."""

import logging
from typing import Any, Protocol

from flwr.common import FitIns, FitRes, Parameters
from flwr.server import Server, SimpleClientManager
from flwr.server.client_proxy import ClientProxy

from scope_flwr.federation.grouped_exchange import grouped_sums
from scope_flwr.federation.secure_exchange import secure_sum
from scope_flwr.flower.messages import failure
from scope_flwr.protocol.quorum import BelowQuorum
from scope_flwr.strategies.rounds import RoundStrategy
from scope_flwr.wrapping import say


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
    """Does a strategy's exchanges one by one. Each ends in the strategy's `aggregate_fit`.

    Args:
        strategy: Says what the sites are asked, and learns from their replies.
        link: Reaches the sites.
        run: The run's id, which the sites sign in a secure sum.
    """

    def __init__(self, strategy: RoundStrategy, link: Link, run: str) -> None:
        self._strategy, self._link, self._run = strategy, link, run
        manager = SimpleClientManager()
        for site in strategy.context.sites:
            manager.register(_SiteProxy(site, link))
        self._server = Server(client_manager=manager, strategy=strategy)
        self._server.set_max_workers(link.at_once)

    def do(self, index: int) -> None:
        """Do the exchange `strategy.steps[index]`, with one retry if the sites may recover."""
        try:
            self._attempt(index)
        except BelowQuorum as error:
            if not (error.required or self._link.may_recover(error.causes)):
                raise
            say(f"{error}\nTrying once more.")
            self._link.gather(error.required, len(error.required))
            self._attempt(index)

    def _attempt(self, index: int) -> None:
        strategy, step = self._strategy, self._strategy.steps[index]
        self._link.gather(strategy.participants(step), strategy.needed(step))
        is_summed = strategy.is_secure_sum(step) or strategy.groups(step)
        parameters = self._summed_round(index + 1) if is_summed else self._plain_round(index + 1)
        # With no site to ask, Flower skips the aggregation, and the strategy goes on from its own.
        self._server.parameters = parameters or Parameters([], "")

    def _plain_round(self, number: int) -> Parameters | None:
        flower_log = logging.getLogger("flwr")
        level = flower_log.level
        flower_log.setLevel(logging.WARNING)  # Its lines count exchanges, and ours count rounds.
        try:
            parameters, *_ = self._server.fit_round(number, None) or [None]
        finally:
            flower_log.setLevel(level)
        return parameters

    def _summed_round(self, number: int) -> Parameters:
        """Flower's own round cannot do this: it asks each site once, and holds every reply."""
        strategy, link, server = self._strategy, self._link, self._server
        asked = strategy.configure_fit(number, server.parameters, server.client_manager())
        step, requests = strategy.steps[number - 1], {proxy.cid: ins for proxy, ins in asked}
        if strategy.groups(step):
            sums, causes = grouped_sums(strategy, link.send, link.at_once, step, requests)
        else:
            sums, causes = secure_sum(strategy, link.send, link.at_once, self._run, step, requests)
        return strategy.aggregate_fit(
            number,
            [(_SiteProxy(name, link), result) for name, result in sums.items()],
            [(_SiteProxy(site, link), failure(cause, site)) for site, cause in causes.items()],
        )[0]
