"""An exchange with so many sites that their replies are added up in groups as they arrive.

They are added in the order of the sites' names, so the order of arrival changes no byte.
"""

from collections import deque
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import islice

import numpy as np
from flwr.common import Code, FitIns, FitRes

from scope_flwr.algorithms import Arrays
from scope_flwr.privacy import summands
from scope_flwr.protocol.checks import Refused
from scope_flwr.strategies.replies import SummedRes
from scope_flwr.strategies.rounds import RoundStrategy
from scope_flwr.wire import Packet, Step


def grouped_sums(
    strategy: RoundStrategy,
    send: Callable[[str, FitIns], FitRes],
    at_once: int,
    step: Step,
    requests: Mapping[str, FitIns],
) -> tuple[dict[str, SummedRes], dict[str, str]]:
    """Send each site its request, with at most `at_once` under way, and check each reply.

    Return each group's sum by the group's name, and why any site is in none.
    """
    sites, causes, sums = sorted(requests), {}, {}
    results, kind = _in_order(send, at_once, sites, requests), strategy.exchange(step).reply
    for group in np.array_split(np.arange(len(sites)), strategy.groups(step)):
        total: Arrays = {}
        heard: dict[str, Packet] = {}
        for site, result in islice(results, len(group)):
            if result.status.code != Code.OK:
                causes[site] = result.status.message
                continue
            try:
                reply = strategy.checked(step, site, result)
            except Refused as reason:
                causes[site] = reason.as_cause()
                continue
            arrays = kind.of(Packet(strategy.addable(reply.packet.sections)))
            for name, array in summands.summands(arrays, reply.count).items():
                total[name] = np.add(array, total.get(name, 0), out=array)
            heard[site] = Packet(fields=reply.packet.fields)
        if heard:
            images, (first, *others) = sum(strategy.context.sites[site] for site in heard), heard
            name = f"{first} to {others[-1]}" if others else first
            sums[name] = SummedRes.of(summands.pooled(total, images, kind), images, heard)
    return sums, causes


def _in_order(
    send: Callable[[str, FitIns], FitRes],
    at_once: int,
    sites: list[str],
    requests: Mapping[str, FitIns],
) -> Iterator[tuple[str, FitRes]]:
    """No more replies are ever held than requests may be under way."""
    pending: deque[tuple[str, Future[FitRes]]] = deque()
    with ThreadPoolExecutor(at_once) as pool:
        for site in [*sites, *[None] * at_once]:
            if pending and (site is None or len(pending) == at_once):
                oldest, reply = pending.popleft()
                yield oldest, reply.result()
            if site is not None:
                pending.append((site, pool.submit(send, site, requests[site])))
