"""FedAvg (McMahan et al., 2017) over the arrays that a method does not keep private."""

from scope_flwr.algorithms import Arrays
from scope_flwr.algorithms.averaging import weighted_mean
from scope_flwr.algorithms.layout import Shapes
from scope_flwr.config import method_of
from scope_flwr.runs.model_file import TrainedModel
from scope_flwr.strategies.base import Record, Reply, Task
from scope_flwr.strategies.rounds import RoundStrategy, Snapshot
from scope_flwr.training.learner import Learner
from scope_flwr.wire import Packet, Step


class FedAvgStrategy(RoundStrategy):
    def __init__(self, task: Task, record: Record) -> None:
        super().__init__(task, record)
        self.learner = Learner(self.settings, len(task.classes), task.backbone)
        self.network = self.learner.network
        self.shared = self.network.besides(method_of(self.settings).get("private"))

    def ask(self, step: Step, site: str) -> Packet:
        return Packet({"model": self.model_for(self.latest, site)})

    def uploads(self, step: Step, site: str) -> dict[str, Shapes]:
        return {"model": self.network.shapes(self.shared)}

    def learn(self, step: Step, replies: list[Reply]) -> None:
        mean = weighted_mean(models_of(replies), [reply.count for reply in replies])
        self.advance(step.round, {"model": mean})

    def model_for(self, snapshot: Snapshot, site: str) -> Arrays:
        """A site that keeps its own head starts it from the closed-form one, whenever it begins."""
        return self.memory.sections.get("first_head", {}) | self.shared_part(snapshot)

    def trained(self, snapshot: Snapshot) -> TrainedModel:
        return TrainedModel(self.shared_part(snapshot), [])

    def shared_part(self, snapshot: Snapshot) -> Arrays:
        return {name: self.network.start[name] for name in self.shared} | snapshot.model


def models_of(replies: list[Reply]) -> list[Arrays]:
    return [reply.packet.sections.get("model", {}) for reply in replies]
