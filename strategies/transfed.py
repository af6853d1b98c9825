"""TransFed's server: it generates each site's projections from a learnt embedding of the site.

From "TransFed: A way to epitomize Focal Modulation using Transformer-based Federated Learning"
(WACV 2024), with the training rule of FedTP (Li et al., 2023).
"""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from scope_flwr import wire
from scope_flwr.algorithms import Arrays
from scope_flwr.algorithms.layout import Shapes
from scope_flwr.errors import ScopeError
from scope_flwr.models.generator import Generator
from scope_flwr.models.network import seeded
from scope_flwr.protocol.common import TrainRequest, UnsummedUpdate
from scope_flwr.protocol.message import Exchange, Phase
from scope_flwr.seeding import derive_rng
from scope_flwr.strategies.context import Record, RunContext
from scope_flwr.strategies.fedavg import FedAvgStrategy, models_of
from scope_flwr.strategies.replies import Reply
from scope_flwr.strategies.rounds import Outcome
from scope_flwr.strategies.selection import Snapshot
from scope_flwr.strategies.stages import Stage
from scope_flwr.training.loop import check_finite
from scope_flwr.training.server_optimizer import ServerOptimizer
from scope_flwr.wire import Packet, Step


class Joining(Stage):
    """A site that comes after training has ended trains as the others did, to fit its embedding."""

    exchange = Exchange(wire.JOIN, TrainRequest, UnsummedUpdate, Phase.CLOSING)
    server: "TransFedStrategy"

    def prepare(self, step: Step) -> None:
        if step.part == 0:
            self.server.start_late_embeddings()

    def participants(self, step: Step) -> list[str]:
        return self.server.late

    def ask(self, step: Step, site: str) -> Packet:
        model = self.server.model_for(self.server.chosen, site)
        return TrainRequest(model=model, progress=[0, 0])  # at the first rate of the schedule

    def uploads(self, step: Step, site: str) -> dict[str, Shapes]:
        return self.server.uploads(step, site)

    def learn(self, step: Step, replies: list[Reply]) -> None:
        self.server.fit_late_embeddings(replies)


class TransFedStrategy(FedAvgStrategy):
    """Averages the shared layers, and fits the generator to the sites' own projections."""

    training = Exchange(wire.TRAIN, TrainRequest, UnsummedUpdate)

    def __init__(self, context: RunContext, record: Record) -> None:
        super().__init__(context, record)
        self.add_stage(Joining(self))
        settings, start = self.settings, self.network.start
        self.late = late_sites(settings.late_sites, list(context.sites), settings.seed)
        self.members = [site for site in context.sites if site not in self.late]
        self._generated, self.shared = (
            self.network.part("projections"),
            self.network.besides("projections"),
        )
        with seeded(settings.seed, "generator"):
            self.generator = Generator(
                settings.embedding_size, {n: start[n] for n in self._generated}
            )
        draws = [derive_rng(settings.seed, "embedding", site) for site in self.members]
        embeddings = np.stack([rng.standard_normal(settings.embedding_size) for rng in draws])
        self._start = {
            "generator": self.generator.arrays(),
            "embeddings": {"all": embeddings.astype(np.float32)},
        }
        self._loaded: Snapshot | None = None

    def schedule(self) -> list[Step]:
        *steps, finish = super().schedule()
        joins = range(self.settings.join_rounds if self.late else 0)
        return [*steps, *(Step(wire.JOIN, finish.round, part) for part in joins), finish]

    def model_for(self, snapshot: Snapshot, site: str) -> Arrays:
        if site in self.late:
            embedding = self.memory.sections["joined"]["all"][self.late.index(site)]
        else:
            embedding = self._embeddings(snapshot)[self.members.index(site)]
        with torch.no_grad():
            generated = self._generator_of(snapshot)(torch.tensor(embedding))
        return self.shared_part(snapshot) | {n: matrix.numpy() for n, matrix in generated.items()}

    def uploads(self, step: Step, site: str) -> dict[str, Shapes]:
        return {"model": self.network.shapes()}

    def learn(self, step: Step, replies: list[Reply]) -> None:
        generator = self._generator_of(self.latest)
        embeddings = torch.tensor(self._embeddings(self.latest), requires_grad=True)
        counts = [reply.count for reply in replies]
        rows = [self.members.index(reply.site) for reply in replies]
        targets, shares = models_of(replies), np.divide(counts, sum(counts))
        loss = self._fit(
            "members",
            dict(generator.named_parameters()) | {"all": embeddings},
            lambda: projection_loss(generator, list(embeddings[rows]), targets, shares),
        )
        self._loaded = None
        trained = [{name: model[name] for name in self.shared} for model in targets]
        sections = {
            "model": self.aggregated(step.round, replies, trained),
            "generator": generator.arrays(),
            "embeddings": {"all": embeddings.detach().numpy()},
        }
        self.advance(step.round, sections, {"projection_loss": loss})

    def outcome(self) -> Outcome:
        outcome = super().outcome()
        return Outcome(outcome.model, outcome.summary | {"late_sites": self.late})

    def start_late_embeddings(self) -> None:
        """Start each late site's embedding at the mean of the members'."""
        mean = self._embeddings(self.chosen).mean(axis=0)
        self.memory.sections["joined"] = {"all": np.tile(mean, (len(self.late), 1))}
        self.memory.sections["optimizer/joined"] = {}

    def fit_late_embeddings(self, replies: list[Reply]) -> None:
        """Fit the late sites' embeddings to their replies. No member's model changes."""
        embeddings = torch.tensor(self.memory.sections["joined"]["all"], requires_grad=True)
        rows = [self.late.index(reply.site) for reply in replies]
        generator, targets = self._generator_of(self.chosen), models_of(replies)
        self._fit(
            "joined",
            {"all": embeddings},
            lambda: projection_loss(generator, list(embeddings[rows]), targets, np.ones(len(rows))),
        )
        self.memory.sections["joined"] = {"all": embeddings.detach().numpy()}

    def _fit(self, name: str, parameters: dict[str, Tensor], loss: Callable[[], Tensor]) -> float:
        """Take `server_epochs` steps. Returns the loss before the first."""
        state = self.memory.sections.get(f"optimizer/{name}", {})
        optimizer = ServerOptimizer.of(parameters, state, self.settings)
        values = []
        for _ in range(self.settings.server_epochs):
            optimizer.descend(value := loss())
            values.append(value.item())
        check_finite(sum(values), parameters, "server_lr")
        self.memory.sections[f"optimizer/{name}"] = optimizer.state()
        return values[0]

    def _embeddings(self, snapshot: Snapshot) -> np.ndarray:
        return (self._start | snapshot.sections)["embeddings"]["all"]

    def _generator_of(self, snapshot: Snapshot) -> Generator:
        if self._loaded is not snapshot:
            self.generator.load((self._start | snapshot.sections)["generator"])
            self._loaded = snapshot
        return self.generator


def projection_loss(
    generator: Generator, embeddings: list[Tensor], trained: list[Arrays], shares: np.ndarray
) -> Tensor:
    """J = ½ Σ_k a_k ‖h(e_k) − P̃_k‖². Its gradients are FedTP's Jacobian products with Δ_k."""
    parts = [
        float(share) / 2 * (matrix - torch.tensor(model[name])).square().sum()
        for embedding, model, share in zip(embeddings, trained, shares, strict=True)
        for name, matrix in generator(embedding).items()
    ]
    return torch.stack(parts).sum()


def late_sites(given: str | None, sites: list[str], seed: int) -> list[str]:
    """Return the sites that join late. `given` is names joined with +, or a number to draw."""
    late = given.split("+") if given else []
    if given and given.isdigit() and given not in sites:
        late = derive_rng(seed, "late").permutation(sites)[: int(given)].tolist()
    if set(late) - set(sites) or set(late) == set(sites):
        raise ScopeError(
            f"late_sites={given} must name some of the sites, but not all: {', '.join(sites)}."
        )
    return [site for site in sites if site in late]
