"""A server that trains on its own labelled images: the baseline, and half, of DualAdapt."""

from scope_flwr import wire
from scope_flwr.algorithms import Arrays
from scope_flwr.strategies.context import Record, RunContext
from scope_flwr.strategies.fedavg import FedAvgStrategy
from scope_flwr.strategies.stages import Training
from scope_flwr.training.course import one_span
from scope_flwr.training.loop import train
from scope_flwr.training.step import Batch, BatchLosses, FastPath, Objective
from scope_flwr.wire import Step


class ServerFirst(Training):
    """The server trains before the sites are asked."""

    server: "SourceOnlyStrategy"

    def prepare(self, step: Step) -> None:
        self.server.train_server(step.round)

    def participants(self, step: Step) -> list[str]:
        return self.server.helpers(step.round)


class SourceOnlyStrategy(FedAvgStrategy):
    """Round 1 pretrains, and each later round makes `server_epochs` passes."""

    def __init__(self, context: RunContext, record: Record) -> None:
        super().__init__(context, record)
        self.add_stage(ServerFirst(self, self.training))

    def schedule(self) -> list[Step]:
        """The sites have no labels, and so no part in the head's set-up or in scoring."""
        last = self.settings.comm
        return [*(Step(wire.TRAIN, n) for n in range(1, last + 1)), Step(wire.FINISH, last)]

    def helpers(self, number: int) -> list[str]:
        """The sites that take part in a round."""
        return []

    def train_server(self, number: int) -> None:
        """Do the server's own training of a round, before any site is asked."""
        model, losses = self.train_on_source(number)
        self.advance(number, {"model": model}, losses)
        self.validate()

    def train_on_source(
        self, number: int, changes: Arrays | None = None
    ) -> tuple[Arrays, dict[str, float]]:
        """Go on from the latest model, with `changes`."""
        settings, images = self.settings, self.context.source[0]
        self.network.load(self.shared_part(self.latest) | (changes or {}))
        if number == 1 and settings.head_init == "ridge":
            self.network.load(self.learner.solved_head(images))
        log_prior = self.learner.log_prior(images)

        def supervised(batch: Batch) -> BatchLosses:
            encoding = self.learner.encode(batch.pixels)
            return BatchLosses(self.learner.supervised(encoding, batch.labels, log_prior))

        def passes(rounds: int) -> int:
            return rounds and settings.pretrain_epochs + (rounds - 1) * settings.server_epochs

        first, last, total = passes(number - 1), passes(number), passes(settings.comm)
        stretch = (first / total, last / total)
        course = one_span(len(images), settings, last - first, None, stretch, ("source", number))
        objectives = [*self.before_source_step(), supervised]
        work = len(images) * total
        record = train(self.learner, images, objectives, course, FastPath.of(self.learner, work))
        model = self.network.arrays()
        # A site that has no head of its own gets the global one twice, which is no ensemble.
        heads = self.network.part("local_head")
        return model | {name: model[name.removeprefix("local_")] for name in heads}, record.losses

    def before_source_step(self) -> list[Objective]:
        """Further steps on each of the source's batches."""
        return []

    def validate(self) -> None:
        """The sites have no labels, so only the source can say how the model does."""
        self.network.load(self.latest.model)
        self.latest.tallies = {"source": self.learner.score(self.context.source[1]).tolist()}
        self.selection.judge()
