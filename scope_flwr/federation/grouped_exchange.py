"""An exchange with so many sites that their replies are added up in groups as they arrive.

They are added in the order of the sites' names, so the order of arrival changes no byte.
"""

from collections import deque
from collections.abc import Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import islice
from typing import TYPE_CHECKING

import numpy as np
from flwr.common import Code, FitIns, FitRes

from scope_flwr.algorithms import Arrays
from scope_flwr.privacy import summands
from scope_flwr.protocol.checks import Refused
from scope_flwr.protocol.quorum import BelowQuorum
from scope_flwr.strategies.base import Reply, SiteStrategy
from scope_flwr.wire import Packet, Step

if TYPE_CHECKING:
    from scope_flwr.federation.exchanges import Link


def grouped_replies(
    strategy: SiteStrategy, link: "Link", step: Step, requests: Mapping[str, FitIns], groups: int
) -> list[Reply]:
    sites, causes, replies = sorted(requests), {}, []
    results = _in_order(link, sites, requests)
    for group in np.array_split(np.arange(len(sites)), groups):
        total: Arrays = {}
        said: dict[str, Packet] = {}
        for site, result in islice(results, len(group)):
            if result.status.code != Code.OK:
                causes[site] = result.status.message
                continue
            try:
                reply = strategy.checked(step, site, result)
            except Refused as reason:
                causes[site] = reason.as_cause()
                continue
            arrays = Packet(strategy.addable(reply.packet.sections))
            for name, array in summands.summands(arrays, reply.count).items():
                total[name] = np.add(array, total.get(name, 0), out=array)
            said[site] = Packet(fields=reply.packet.fields)
        if said:
            images = sum(strategy.task.sites[site] for site in said)
            packet = strategy.exchange(step).reply.of(summands.pooled(total, images))
            first, *others = said
            replies.append(
                Reply(f"{first} to {others[-1]}" if others else first, images, packet, said)
            )
    if len(sites) - len(causes) < strategy.needed(step):
        raise BelowQuorum(step, causes, strategy.needed(step))
    strategy.record_left_out(step, causes)
    return replies


def _in_order(
    link: "Link", sites: list[str], requests: Mapping[str, FitIns]
) -> Iterator[tuple[str, FitRes]]:
    """No more replies are ever held than requests may be under way."""
    pending: deque[tuple[str, Future[FitRes]]] = deque()
    with ThreadPoolExecutor(link.at_once) as pool:
        for site in [*sites, *[None] * link.at_once]:
            if pending and (site is None or len(pending) == link.at_once):
                oldest, reply = pending.popleft()
                yield oldest, reply.result()
            if site is not None:
                pending.append((site, pool.submit(link.send, site, requests[site])))
