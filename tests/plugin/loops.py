"""Flower's own two server loops, with the network replaced by function calls.

A node is a function (round, arrays, config) -> Answer. It may raise, or return None to stay silent.
"""

from dataclasses import dataclass, field
from types import SimpleNamespace

from flwr.app import Array, ArrayRecord, ConfigRecord, Error, Message, MetricRecord, RecordDict
from flwr.common import ndarrays_to_parameters, parameters_to_ndarrays
from flwr.compat.common import recorddict_compat as compat
from flwr.compat.common.typing import Code, EvaluateRes, FitRes, Status
from flwr.server import Server, SimpleClientManager
from flwr.server.compat.grid_client_proxy import GridClientProxy

from scope_flwr.strategies import ElmaDrift, LegacyElmaDrift

OK = Status(Code.OK, "")


@dataclass
class Answer:
    arrays: dict
    count: int
    fields: dict
    metrics: dict = field(default_factory=dict)


class Grid:
    def __init__(self, nodes, respond):
        self.nodes, self.respond, self.sent = nodes, respond, []

    def get_node_ids(self):
        return list(self.nodes)

    def send_and_receive(self, messages, timeout=None):
        replies = []
        place = {node: number for number, node in enumerate(self.nodes)}
        for message in sorted(messages, key=lambda m: place[m.metadata.dst_node_id]):
            self.sent.append(message)
            message.metadata.__dict__["_message_id"] = f"request {len(self.sent)}"
            try:
                content = self.respond(self.nodes[message.metadata.dst_node_id], message)
            except RuntimeError as error:  # as the SuperLink reports a lost node: in its own name
                replies.append(Message(Error(0, str(error)), reply_to=message))
                replies[-1].metadata.__dict__["_src_node_id"] = 1
                continue
            if content is not None:
                replies.append(Message(content, reply_to=message))
        return replies


def record(arrays):
    return ArrayRecord({name: Array(array) for name, array in arrays.items()})


def message_api(start, nodes, rounds=1, config=None, **options):
    def respond(node, message):
        arrays = {name: array.numpy() for name, array in message.content["arrays"].items()}
        sent = message.content["config"]
        if answer := node(sent["server-round"], arrays, sent):
            content = {"metrics": MetricRecord({"num-examples": answer.count} | answer.metrics)}
            content |= {"arrays": record(answer.arrays), "any": ConfigRecord(answer.fields)}
            return RecordDict(content)

    strategy = ElmaDrift(**{"fraction_evaluate": 0, "connect_timeout": 0} | options)
    grid = Grid(nodes, respond)
    result = strategy.start(grid, record(start), rounds, train_config=ConfigRecord(config))
    model = {name: array.numpy() for name, array in result.arrays.items()}
    packed = [array.data for array in result.arrays.values()]
    return SimpleNamespace(
        model=model, bytes=packed, reports=strategy.reports, result=result, grid=grid
    )


def legacy_api(start, nodes, rounds=1, config=None, timeout=None, **options):
    def respond(node, message):
        training = message.metadata.message_type == "train"
        unpack = compat.recorddict_to_fitins if training else compat.recorddict_to_evaluateins
        ins = unpack(message.content, keep_input=True)
        arrays = dict(zip(start, parameters_to_ndarrays(ins.parameters), strict=True))
        if not (answer := node(int(message.metadata.group_id), arrays, ins.config)):
            return None
        metrics = answer.metrics | answer.fields
        if not training:
            result = EvaluateRes(OK, metrics.pop("loss"), answer.count, metrics)
            return compat.evaluateres_to_recorddict(result)
        parameters = ndarrays_to_parameters(list(answer.arrays.values()))
        return compat.fitres_to_recorddict(FitRes(OK, parameters, answer.count, metrics), False)

    names = {
        "fraction_train": "fraction_fit",
        "min_train_nodes": "min_fit_clients",
        "min_available_nodes": "min_available_clients",
    }
    options = {names.get(key, key): value for key, value in options.items()}
    strategy = LegacyElmaDrift(
        initial_parameters=ndarrays_to_parameters(list(start.values())),
        array_names=list(start),
        on_fit_config_fn=lambda _: config or {},
        **{"fraction_evaluate": 0, "connect_timeout": 0} | options,
    )
    grid, manager = Grid(nodes, respond), SimpleClientManager()
    for node in nodes:
        manager.register(GridClientProxy(node, grid, 1))
    server = Server(client_manager=manager, strategy=strategy)
    server.set_max_workers(1)
    history, _ = server.fit(rounds, timeout)
    model = dict(zip(start, parameters_to_ndarrays(server.parameters), strict=True))
    packed = server.parameters.tensors
    return SimpleNamespace(
        model=model, bytes=packed, reports=strategy.reports, result=history, grid=grid
    )
