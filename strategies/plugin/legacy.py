"""ELMA and DRIFT for Flower's legacy API, whose clients exchange bare lists of arrays."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from flwr.common import (
    EvaluateIns,
    EvaluateRes,
    FitIns,
    FitRes,
    MetricsAggregationFn,
    NDArrays,
    Parameters,
    Scalar,
    ndarrays_to_parameters,
    parameters_to_ndarrays,
)
from flwr.server.client_manager import ClientManager
from flwr.server.client_proxy import ClientProxy
from flwr.server.strategy import Strategy

from scope_flwr.algorithms import Arrays, elma
from scope_flwr.errors import ScopeError
from scope_flwr.protocol.checks import Refused, decoded
from scope_flwr.strategies.plugin.attendance import (
    EVALUATE,
    TRAIN,
    Attendance,
    Report,
    Sampling,
    log,
)
from scope_flwr.strategies.plugin.core import Core
from scope_flwr.strategies.plugin.proxy import BoundedProxy, NodeFailure
from scope_flwr.strategies.plugin.replies import REPLY_FIELDS, NodeReply

Scalars = dict[str, Scalar]


class LegacyElmaDrift(Strategy):
    """Use it in the place of `flwr.server.strategy.FedAvg`, whose options it shares.

    `array_names` names the entries of `initial_parameters`; without it they are "0", "1" and so
    on. The other additions are those of `ElmaDrift`.
    """

    def __init__(
        self,
        *,
        initial_parameters: Parameters,
        array_names: Sequence[str] | None = None,
        expert_layers: Sequence[elma.ExpertAxes] = (),
        drift_features: Mapping[str, int] | None = None,
        elma_temp: float = 0.5,
        seed: int = 0,
        sites: Sequence[str] = (),
        quorum: int | None = None,
        connect_timeout: float = 300,
        fraction_fit: float = 1.0,
        fraction_evaluate: float = 1.0,
        min_fit_clients: int = 2,
        min_evaluate_clients: int = 2,
        min_available_clients: int = 2,
        evaluate_fn: Callable[[int, NDArrays, Scalars], tuple[float, Scalars] | None] | None = None,
        on_fit_config_fn: Callable[[int], Scalars] | None = None,
        on_evaluate_config_fn: Callable[[int], Scalars] | None = None,
        fit_metrics_aggregation_fn: MetricsAggregationFn | None = None,
        evaluate_metrics_aggregation_fn: MetricsAggregationFn | None = None,
    ) -> None:
        if not isinstance(initial_parameters, Parameters):
            raise ScopeError("initial_parameters must come from ndarrays_to_parameters(...).")
        size = len(initial_parameters.tensors)
        self._names = list(map(str, range(size)) if array_names is None else array_names)
        if not len(self._names) == len(set(self._names)) == size:
            raise ScopeError(
                f"array_names must hold {size} different names, one for each of the "
                f"initial_parameters, but has {len(set(self._names))} in {len(self._names)}."
            )
        self._initial = initial_parameters
        self._attendance = Attendance(sites, quorum, min_available_clients, connect_timeout)
        self._core = Core(self._attendance, expert_layers, drift_features, elma_temp, seed)
        self._core.begin(1, self._named(initial_parameters))  # a wrong declaration fails here
        self._train = Sampling(TRAIN, fraction_fit, min_fit_clients)
        self._evaluate = Sampling(EVALUATE, fraction_evaluate, min_evaluate_clients)
        self._evaluate_fn = evaluate_fn
        self._fit_config, self._evaluate_config = on_fit_config_fn, on_evaluate_config_fn
        self._fit_metrics = fit_metrics_aggregation_fn
        self._evaluate_metrics = evaluate_metrics_aggregation_fn

    @property
    def reports(self) -> list[Report]:
        """One for each round's training and one for its evaluation."""
        return self._attendance.reports

    def initialize_parameters(self, client_manager: ClientManager) -> Parameters:
        return self._initial

    def configure_fit(
        self, server_round: int, parameters: Parameters, client_manager: ClientManager
    ) -> list[tuple[ClientProxy, FitIns]]:
        config = self._fit_config(server_round) if self._fit_config else {}
        targets = self._core.begin(server_round, self._named(parameters))
        ins = FitIns(parameters, {**config, **targets})
        return [(proxy, ins) for proxy in self._choose(server_round, self._train, client_manager)]

    def aggregate_fit(
        self,
        server_round: int,
        results: list[tuple[ClientProxy, FitRes]],
        failures: list[tuple[ClientProxy, FitRes] | BaseException],
    ) -> tuple[Parameters, Scalars]:
        replies = _failed(failures)
        for proxy, result in results:
            replies.append(reply := _reply(proxy, result))
            try:
                reply.arrays = self._named(result.parameters)
            except Refused as reason:
                reply.problem = str(reason)
        model, usable = self._core.finish(server_round, replies)
        return ndarrays_to_parameters(list(model.values())), _aggregate(self._fit_metrics, usable)

    def configure_evaluate(
        self, server_round: int, parameters: Parameters, client_manager: ClientManager
    ) -> list[tuple[ClientProxy, EvaluateIns]]:
        config = self._evaluate_config(server_round) if self._evaluate_config else {}
        proxies = self._choose(server_round, self._evaluate, client_manager)
        return [(proxy, EvaluateIns(parameters, config)) for proxy in proxies]

    def aggregate_evaluate(
        self,
        server_round: int,
        results: list[tuple[ClientProxy, EvaluateRes]],
        failures: list[tuple[ClientProxy, EvaluateRes] | BaseException],
    ) -> tuple[float, Scalars]:
        losses = {proxy.cid: result.loss for proxy, result in results}

        def check_loss(reply: NodeReply) -> None:
            if not np.isfinite(losses[reply.node]):
                raise Refused("its loss is NaN or infinite")

        replies = _failed(failures) + [_reply(proxy, result) for proxy, result in results]
        usable = self._attendance.settle(server_round, EVALUATE, replies, check_loss)
        counts = [reply.count for reply in usable]
        loss = float(np.average([losses[reply.node] for reply in usable], weights=counts))
        return loss, _aggregate(self._evaluate_metrics, usable)

    def evaluate(self, server_round: int, parameters: Parameters) -> tuple[float, Scalars] | None:
        if self._evaluate_fn is None:
            return None
        return self._evaluate_fn(server_round, parameters_to_ndarrays(parameters), {})

    def _choose(self, number: int, sampling: Sampling, manager: ClientManager) -> list[ClientProxy]:
        proxies: dict[str, ClientProxy] = {}

        def connected() -> list[str]:
            now = dict(manager.all())  # a copy, since another thread keeps it up to date
            proxies.update(now)
            return list(now)

        nodes = self._attendance.choose(number, sampling, connected)
        return [BoundedProxy(proxies[node]) for node in nodes]

    def _named(self, parameters: Parameters) -> Arrays:
        if len(parameters.tensors) != len(self._names):
            raise Refused(f"it has {len(parameters.tensors)} arrays, not {len(self._names)}")
        return decoded(
            "its arrays",
            lambda: dict(zip(self._names, parameters_to_ndarrays(parameters), strict=True)),
        )


def _reply(proxy: ClientProxy, result: FitRes | EvaluateRes) -> NodeReply:
    metrics = {key: value for key, value in result.metrics.items() if key not in REPLY_FIELDS}
    return NodeReply(proxy.cid, result.metrics, result.num_examples, metrics)


def _failed(failures: Sequence[tuple[ClientProxy, Any] | BaseException]) -> list[NodeReply]:
    replies = []
    for failure in failures:
        if isinstance(failure, NodeFailure):
            replies.append(NodeReply(failure.node, problem=f"it failed: {failure}"))
        elif isinstance(failure, BaseException):  # its node is reported as silent
            log.warning("A client failed: %s", failure)
        else:
            replies.append(
                NodeReply(failure[0].cid, problem=f"it failed: {failure[1].status.message}")
            )
    return replies


def _aggregate(function: MetricsAggregationFn | None, usable: Sequence[NodeReply]) -> Scalars:
    return function([(reply.count, dict(reply.metrics)) for reply in usable]) if function else {}
