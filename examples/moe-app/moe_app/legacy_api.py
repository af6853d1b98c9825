"""The same app with a NumPyClient and Flower's legacy Strategy."""

from flwr.app import Context
from flwr.client import Client, NumPyClient
from flwr.clientapp import ClientApp
from flwr.common import Metrics, NDArrays, ndarrays_to_parameters
from flwr.server import ServerAppComponents, ServerConfig
from flwr.serverapp import ServerApp

from moe_app.task import DRIFT_FEATURES, EXPERT_LAYERS, Site, load, starting_model
from scope_flwr.clients import reply_fields
from scope_flwr.strategies import LegacyElmaDrift


class SiteClient(NumPyClient):
    def __init__(self, site: Site) -> None:
        self.site = site

    def fit(self, parameters: NDArrays, config: Metrics) -> tuple[NDArrays, int, Metrics]:
        model = load(parameters)
        fields = self.site.train(model, config)
        return [tensor.numpy() for tensor in model.state_dict().values()], len(self.site.y), fields

    def evaluate(self, parameters: NDArrays, config: Metrics) -> tuple[float, int, Metrics]:
        loss, accuracy = self.site.score(load(parameters))
        return loss, len(self.site.val_y), {"accuracy": accuracy} | reply_fields(self.site.name)


def client_fn(context: Context) -> Client:
    return SiteClient(Site(int(context.node_config["partition-id"]))).to_client()


def mean_accuracy(results: list[tuple[int, Metrics]]) -> Metrics:
    correct = sum(count * float(metrics["accuracy"]) for count, metrics in results)
    accuracy = correct / sum(count for count, _ in results)
    print(f"Validation accuracy: {accuracy:.4f}")
    return {"accuracy": accuracy}


def server_fn(context: Context) -> ServerAppComponents:
    start = starting_model().state_dict()
    strategy = LegacyElmaDrift(
        initial_parameters=ndarrays_to_parameters([tensor.numpy() for tensor in start.values()]),
        array_names=list(start),
        expert_layers=EXPERT_LAYERS,
        drift_features=DRIFT_FEATURES,
        on_fit_config_fn=lambda _: {"lr": context.run_config["lr"]},
        evaluate_metrics_aggregation_fn=mean_accuracy,
    )
    config = ServerConfig(num_rounds=int(context.run_config["rounds"]), round_timeout=600)
    return ServerAppComponents(strategy=strategy, config=config)


server_app = ServerApp(server_fn=server_fn)
client_app = ClientApp(client_fn=client_fn)
