"""FedAvg (McMahan et al., 2017) over the arrays that a method does not keep private."""

from scope_flwr.algorithms import Arrays
from scope_flwr.algorithms.layout import Shapes
from scope_flwr.config import method_of
from scope_flwr.protocol import common
from scope_flwr.store.model_file import TrainedModel
from scope_flwr.strategies.context import Record, RunContext
from scope_flwr.strategies.replies import Reply
from scope_flwr.strategies.rounds import RoundStrategy
from scope_flwr.strategies.selection import Snapshot
from scope_flwr.training.learner import Learner
from scope_flwr.wire import Packet, Step


class FedAvgStrategy(RoundStrategy):
    """Sends the shared arrays of any network, and aggregates those that come back."""

    training = common.TRAIN

    def __init__(self, context: RunContext, record: Record) -> None:
        super().__init__(context, record)
        self.learner = Learner(self.settings, len(context.classes), context.backbone)
        self.network = self.learner.network
        self.shared = self.network.besides(method_of(self.settings).private)

    def ask(self, step: Step, site: str) -> Packet:
        return self.training.request.of(Packet({"model": self.model_for(self.latest, site)}))

    def uploads(self, step: Step, site: str) -> dict[str, Shapes]:
        return {"model": self.network.shapes(self.shared)}

    def learn(self, step: Step, replies: list[Reply]) -> None:
        self.advance(
            step.round, {"model": self.aggregated(step.round, replies, models_of(replies))}
        )

    def model_for(self, snapshot: Snapshot, site: str) -> Arrays:
        """A site that keeps its own head starts it from the closed-form one, whenever it begins."""
        agreed = snapshot.model if self.network.starts_apart else self.shared_part(snapshot)
        return self.memory.sections.get("first_head", {}) | agreed

    def global_model(self) -> Arrays:
        model = self.shared_part(self.latest)
        return {name: model[name] for name in self.shared}

    def trained(self, snapshot: Snapshot) -> TrainedModel:
        return TrainedModel(self.network.constants | self.shared_part(snapshot), [])

    @property
    def feature_width(self) -> int:
        return self.network.width

    def shared_part(self, snapshot: Snapshot) -> Arrays:
        """Return a snapshot's model, with the start for any shared array that it lacks."""
        return {name: self.network.start[name] for name in self.shared} | snapshot.model


def models_of(replies: list[Reply]) -> list[Arrays]:
    """Return the section "model" of each reply."""
    return [reply.packet.sections.get("model", {}) for reply in replies]
