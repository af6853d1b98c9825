"""Fed-MCD's server: it averages the extractors that the sites aligned, and trains on the source.

Maximum classifier discrepancy (Saito et al., 2018), federated as in DualAdapt's comparison.
"""

from scope_flwr.algorithms.layout import Shapes
from scope_flwr.protocol import common
from scope_flwr.strategies.fedavg import models_of
from scope_flwr.strategies.replies import Reply
from scope_flwr.strategies.source_only import SourceOnlyStrategy
from scope_flwr.wire import Packet, Step


class FedMcdStrategy(SourceOnlyStrategy):
    """A snapshot holds the model as the source left it, and the sites' mean extractor."""

    training = common.TRAIN

    def helpers(self, number: int) -> list[str]:
        return self.round_sites(number)

    def train_server(self, number: int) -> None:
        aligned = self.latest.sections.get("aligned", {})
        self._model, self._losses = self.train_on_source(number, aligned)

    def ask(self, step: Step, site: str) -> Packet:
        return common.TrainRequest(model=self._model)

    def uploads(self, step: Step, site: str) -> dict[str, Shapes]:
        return {"model": self.network.shapes(self.network.part("extractor"))}

    def learn(self, step: Step, replies: list[Reply]) -> None:
        aligned = self.aggregated(step.round, replies, models_of(replies))
        self.advance(step.round, {"model": self._model, "aligned": aligned}, self._losses)
        self.validate()
