"""The app on Flower's Message API."""

from flwr.app import ArrayRecord, ConfigRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid, ServerApp

from moe_app.task import DRIFT_FEATURES, EXPERT_LAYERS, Site, load, starting_model
from scope_flwr.clients import reply_fields
from scope_flwr.strategies import ElmaDrift

server_app = ServerApp()
client_app = ClientApp()


@server_app.main()
def main(grid: Grid, context: Context) -> None:
    strategy = ElmaDrift(expert_layers=EXPERT_LAYERS, drift_features=DRIFT_FEATURES)
    rounds = int(context.run_config["rounds"])
    result = strategy.start(
        grid,
        ArrayRecord(starting_model().state_dict()),
        num_rounds=rounds,
        timeout=600,
        train_config=ConfigRecord({"lr": context.run_config["lr"]}),
    )
    print(f"Validation accuracy: {result.evaluate_metrics_clientapp[rounds]['accuracy']:.4f}")


@client_app.train()
def train(message: Message, context: Context) -> Message:
    site = Site(int(context.node_config["partition-id"]))
    model = load(message.content.array_records["arrays"].to_numpy_ndarrays())
    fields = site.train(model, message.content.config_records["config"])
    content = RecordDict(
        {
            "arrays": ArrayRecord(model.state_dict()),
            "metrics": MetricRecord({"num-examples": len(site.y)}),
            "scope": ConfigRecord(fields),
        }
    )
    return Message(content, reply_to=message)


@client_app.evaluate()
def evaluate(message: Message, context: Context) -> Message:
    site = Site(int(context.node_config["partition-id"]))
    loss, accuracy = site.score(load(message.content.array_records["arrays"].to_numpy_ndarrays()))
    metrics = MetricRecord({"num-examples": len(site.val_y), "loss": loss, "accuracy": accuracy})
    content = RecordDict({"metrics": metrics, "scope": ConfigRecord(reply_fields(site.name))})
    return Message(content, reply_to=message)
