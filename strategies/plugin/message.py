"""ELMA and DRIFT for Flower's Message API."""

from collections.abc import Callable, Iterable, Mapping, Sequence

import numpy as np
from flwr.app import (
    Array,
    ArrayRecord,
    ConfigRecord,
    Message,
    MessageType,
    Metadata,
    MetricRecord,
    RecordDict,
)
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Strategy

from scope_flwr.algorithms import Arrays, elma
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
from scope_flwr.strategies.plugin.replies import NodeReply

AggregateMetrics = Callable[[list[RecordDict], str], MetricRecord]


class ElmaDrift(Strategy):
    """Use it in the place of `flwr.serverapp.strategy.FedAvg`, whose options it shares.

    `expert_layers` turns ELMA on, and `drift_features` (name: width) turns DRIFT on. A round needs
    `quorum` usable replies, by default one from every node sampled. docs/plugin.md has the rest.
    """

    def __init__(
        self,
        *,
        expert_layers: Sequence[elma.ExpertAxes] = (),
        drift_features: Mapping[str, int] | None = None,
        elma_temp: float = 0.5,
        seed: int = 0,
        sites: Sequence[str] = (),
        quorum: int | None = None,
        connect_timeout: float = 300,
        fraction_train: float = 1.0,
        fraction_evaluate: float = 1.0,
        min_train_nodes: int = 2,
        min_evaluate_nodes: int = 2,
        min_available_nodes: int = 2,
        weighted_by_key: str = "num-examples",
        arrayrecord_key: str = "arrays",
        configrecord_key: str = "config",
        train_metrics_aggr_fn: AggregateMetrics | None = None,
        evaluate_metrics_aggr_fn: AggregateMetrics | None = None,
    ) -> None:
        self._attendance = Attendance(sites, quorum, min_available_nodes, connect_timeout)
        self._core = Core(self._attendance, expert_layers, drift_features, elma_temp, seed)
        self._train = Sampling(TRAIN, fraction_train, min_train_nodes)
        self._evaluate = Sampling(EVALUATE, fraction_evaluate, min_evaluate_nodes)
        self._count_key = weighted_by_key
        self._arrays_key, self._config_key = arrayrecord_key, configrecord_key
        self._train_metrics = train_metrics_aggr_fn or _mean_metrics
        self._evaluate_metrics = evaluate_metrics_aggr_fn or _mean_metrics
        self._requests: list[Metadata] = []

    @property
    def reports(self) -> list[Report]:
        """One for each round's training and one for its evaluation."""
        return self._attendance.reports

    def summary(self) -> None:
        layers = ", ".join(layer.name for layer in self._core.expert_layers)
        log.info("\t├──> ELMA: %s", layers or "off")
        log.info("\t├──> DRIFT: %s", ", ".join(self._core.drift_features) or "off")
        log.info("\t└──> Quorum: %s", self._attendance.quorum or "every node sampled")

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        targets = self._core.begin(server_round, _numpy(arrays))
        config = ConfigRecord({**config, **targets})
        return self._messages(server_round, self._train, arrays, config, grid)

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        if not self._train.fraction:
            return None, None
        received = [(self._read(message, TRAIN), message) for message in replies]
        model, usable = self._core.finish(server_round, [reply for reply, _ in received])
        arrays = ArrayRecord({name: Array(array) for name, array in model.items()})
        return arrays, self._train_metrics(_contents(usable, received), self._count_key)

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        return self._messages(server_round, self._evaluate, arrays, config, grid)

    def aggregate_evaluate(
        self, server_round: int, replies: Iterable[Message]
    ) -> MetricRecord | None:
        if not self._evaluate.fraction:
            return None
        received = [(self._read(message, EVALUATE), message) for message in replies]
        usable = self._attendance.settle(server_round, EVALUATE, [reply for reply, _ in received])
        return self._evaluate_metrics(_contents(usable, received), self._count_key)

    def _messages(
        self, number: int, sampling: Sampling, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> list[Message]:
        nodes = self._attendance.choose(number, sampling, lambda: map(str, grid.get_node_ids()))
        config = ConfigRecord({**config, "server-round": number})
        content = RecordDict({self._arrays_key: arrays, self._config_key: config})
        kind = MessageType.TRAIN if sampling.stage == TRAIN else MessageType.EVALUATE
        messages = [Message(content, int(node), kind) for node in nodes]
        self._requests = [message.metadata for message in messages]
        return messages

    def _read(self, message: Message, stage: str) -> NodeReply:
        if message.has_error():
            return NodeReply(
                self._failed_node(message), problem=f"it failed: {message.error.reason}"
            )
        content = message.content
        fields = {k: v for record in content.config_records.values() for k, v in record.items()}
        metrics = _metrics(content)
        count = metrics.get(self._count_key)
        reply = NodeReply(str(message.metadata.src_node_id), fields, count, metrics)
        try:
            if count is None:
                raise Refused(f"the metric '{self._count_key}' is missing")
            if stage == TRAIN:
                if self._arrays_key not in content.array_records:
                    raise Refused(f"the ArrayRecord '{self._arrays_key}' is missing")
                record = content.array_records[self._arrays_key]
                reply.arrays = decoded("its arrays", lambda: _numpy(record))
        except Refused as reason:
            reply.problem = str(reason)
        return reply

    def _failed_node(self, message: Message) -> str:
        """The SuperLink sends "Node Unavailable" in its own name, so follow the request's id."""
        answers = message.metadata.reply_to_message_id
        for request in self._requests:
            if answers and request.message_id == answers:
                return str(request.dst_node_id)
        return str(message.metadata.src_node_id)


def _numpy(record: ArrayRecord) -> Arrays:
    return {name: array.numpy() for name, array in record.items()}


def _metrics(content: RecordDict) -> dict:
    return {k: v for record in content.metric_records.values() for k, v in record.items()}


def _contents(
    usable: list[NodeReply], received: list[tuple[NodeReply, Message]]
) -> list[RecordDict]:
    by_site = {reply.site: message for reply, message in received}
    return [by_site[reply.site].content for reply in usable]


def _mean_metrics(contents: list[RecordDict], count_key: str) -> MetricRecord:
    """Average each metric over the sites that report it. Flower's own needs it from all."""
    everyone = [_metrics(content) for content in contents]
    means = MetricRecord()
    for key in sorted({key for metrics in everyone for key in metrics} - {count_key}):
        values, counts = zip(*((m[key], m[count_key]) for m in everyone if key in m), strict=True)
        if len({np.shape(value) for value in values}) > 1:
            log.warning("The metric '%s' differs in length between sites, and is dropped.", key)
        else:
            means[key] = np.average(values, axis=0, weights=counts).tolist()
    return means
