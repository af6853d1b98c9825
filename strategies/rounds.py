"""The course of a run that all methods share: set-up, rounds, the last score and the close.

A method keeps whatever must outlast an exchange in a `Snapshot` or in `memory`. Checkpoints and
resuming then need no code of its own.
"""

from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np
from flwr.common import Scalar

from scope_flwr import wire
from scope_flwr.algorithms import Arrays
from scope_flwr.algorithms.layout import Shapes
from scope_flwr.protocol import common
from scope_flwr.protocol.message import Exchange, Phase
from scope_flwr.runs.model_file import TrainedModel
from scope_flwr.seeding import derive_rng
from scope_flwr.strategies import aggregation, stages, text_head
from scope_flwr.strategies.aggregation import Round
from scope_flwr.strategies.base import Record, Reply, SiteStrategy, Task
from scope_flwr.strategies.round_log import RoundLog
from scope_flwr.strategies.selection import Selection, Snapshot
from scope_flwr.wire import Packet, Step


@dataclass(frozen=True)
class Outcome:
    model: TrainedModel
    summary: dict[str, Any]  # for result.json


class RoundStrategy(SiteStrategy):
    training: ClassVar[Exchange] = common.TRAIN

    def __init__(self, task: Task, record: Record) -> None:
        super().__init__(task, record)
        self.members = list(task.sites)  # the sites that train
        self.memory = Packet()
        self.selection = Selection(task.settings, lambda event: self.record(event))
        self._log = RoundLog()
        self._metrics: dict[str, Scalar] = {}
        self._stages: dict[str, stages.Stage] = {}
        for stage in (stages.CountingClasses, stages.SolvingHead, stages.Scoring):
            self.add_stage(stage(self))
        self.add_stage(stages.MeasuringCentre(self))
        self.add_stage(stages.Finishing(self))
        self.add_stage(stages.Training(self, self.training))

    # What a method says.

    def round_steps(self, number: int) -> list[Step]:
        return [Step(wire.TRAIN, number)]

    @abstractmethod
    def ask(self, step: Step, site: str) -> Packet:
        """What a site is sent to train."""

    @abstractmethod
    def uploads(self, step: Step, site: str) -> dict[str, Shapes]:
        """The arrays that it must send back."""

    @abstractmethod
    def learn(self, step: Step, replies: list[Reply]) -> None:
        """Take in the replies, and call `advance` at the round's end."""

    def aggregate(self, round: Round) -> Arrays:
        """The next global model."""
        return round.mean()

    def model_for(self, snapshot: Snapshot, site: str) -> Arrays:
        """The server's part of a site's model."""
        return snapshot.model

    @abstractmethod
    def trained(self, snapshot: Snapshot) -> TrainedModel:
        """What the run's model file holds."""

    # What a method calls.

    @property
    def latest(self) -> Snapshot:
        return self.selection.latest

    @property
    def chosen(self) -> Snapshot:
        return self.selection.chosen

    def add_stage(self, stage: stages.Stage) -> None:
        """Serve a further kind of exchange, or replace the stage that serves one."""
        self._stages[stage.exchange.kind] = stage

    def start_from(self, head: Arrays) -> None:
        """Make this head round 0's model."""
        self.memory.sections["first_head"] = head
        self.adopt(self.latest.model | head)

    def round_sites(self, number: int) -> list[str]:
        """Every site has its turn before any has a second, so a short run leaves none out."""
        sites = len(self.members)
        count = max(1, round(self.settings.client_fraction * sites))
        lap, turn = divmod(number - 1, -(-sites // count))
        order = derive_rng(self.settings.seed, "sample", lap).permutation(sites)
        return [self.members[index] for index in sorted(np.roll(order, -turn * count)[:count])]

    def aggregated(self, number: int, replies: list[Reply], models: list[Arrays]) -> Arrays:
        """Call `aggregate` with its state, and check what it returns."""
        sites, counts = [reply.site for reply in replies], [reply.count for reply in replies]
        previous, *shown = map(aggregation.read_only, [self.global_model(), *models])
        given = Round(number, sites, shown, counts, previous, aggregation.load_state(self.memory))
        returned = self.aggregate(given)
        aggregation.store_state(self.memory, given.state)
        return aggregation.checked_model(returned, models[0], f"{type(self).__name__}.aggregate")

    def advance(
        self,
        number: int,
        sections: dict[str, Arrays],
        event: Mapping[str, Any] | None = None,
        by_site: Mapping[str, Mapping[str, Any]] | None = None,
    ) -> None:
        """End round `number` with the snapshot of `sections`. The rest goes to metrics.jsonl."""
        heard = list(self._log.sites)
        trained = self.latest.trained | dict.fromkeys(heard, number)
        self.selection.advance(Snapshot(number, sections, heard, trained))
        line = self._log.close(number, event or {}, by_site or {})
        self._metrics |= {key: found for key, found in line.items() if isinstance(found, float)}
        self.record(line)

    def scores_now(self, step: Step) -> bool:
        """Whether the sites score the latest model on their validation images."""
        waiting = self.latest.has_model and not self.latest.judged
        return waiting and self.settings.protocol != "unlabelled" and self._stage(step).validates()

    # The course of a run.

    def schedule(self) -> list[Step]:
        last = self.settings.comm
        ridge_head = self.settings.head_init == "ridge"
        setup = [Step(wire.COUNT, 0), Step(wire.HEAD, 0)] if ridge_head else []
        rounds = [step for number in range(1, last + 1) for step in self.round_steps(number)]
        centre = [Step(wire.CENTRE, last)] if self.settings.centres else []
        return [*setup, *rounds, Step(wire.SCORE, last), *centre, Step(wire.FINISH, last)]

    def exchange(self, step: Step) -> Exchange:
        return self._stage(step).exchange

    def prepare(self, step: Step) -> None:
        if self.settings.head_init == "text" and "first_head" not in self.memory.sections:
            self.start_from(text_head.zero_shot_head(self.task))
        self._stage(step).prepare(step)

    def participants(self, step: Step) -> list[str]:
        return self._stage(step).participants(step)

    def needed(self, step: Step) -> int:
        return self._stage(step).needed(step)

    def request(self, step: Step, site: str) -> Packet:
        request = common.Request.of(self._stage(step).ask(step, site))
        request.score = self.scores_now(step)
        request.trained = self.latest.trained.get(site, 0)
        request.chosen = self.chosen.trained.get(site, 0)
        request.centring = self.memory.sections.get("centring", {})
        return request

    def expected(self, step: Step, site: str) -> dict[str, Shapes]:
        return self._stage(step).uploads(step, site)

    def objection(self, step: Step, reply: Reply[common.Answer]) -> str | None:
        if self.scores_now(step) and reply.packet.incoming is None:
            return "the field 'incoming' is missing"
        return super().objection(step, reply)

    def absorb(self, step: Step, replies: list[Reply]) -> dict[str, Scalar]:
        stage, self._metrics = self._stage(step), {"round": step.round}
        if self.scores_now(step):
            self.latest.tallies |= {reply.site: reply.packet.incoming for reply in replies}
            self._metrics["validated_round"] = self.latest.round
            self._metrics |= self.latest.validation()
        if stage.exchange.phase is Phase.SETUP:
            self._log.note_setup(replies)
        elif stage.exchange.phase is Phase.ROUND:
            for reply in replies:
                self._log.note(reply)
        stage.learn(step, replies)
        return self._metrics

    def adopt(self, model: Arrays) -> None:
        adopted = replace(self.latest, sections=self.latest.sections | {"model": model})
        if self.chosen is self.latest:
            self.selection.chosen = adopted
        self.selection.latest = adopted

    def outcome(self) -> Outcome:
        summary = {"selected_round": self.chosen.round, "validation": self.chosen.validation()}
        model = self.centred(self.chosen) or self.trained(self.chosen)
        return Outcome(model, summary | self._log.uploads)

    def centred(self, snapshot: Snapshot) -> TrainedModel | None:
        """The round's model with its centre, if that has been measured."""
        sections, measured = self.memory.sections, self.memory.fields.get("centred", {})
        if measured.get("round") == snapshot.round:
            return self.trained(snapshot).centred([sections["centred"]], measured["sites"])
        if snapshot.round == 0 and "first_centre" in sections:
            return self.trained(snapshot).centred([sections["first_centre"]], 1)
        return None

    def _stage(self, step: Step) -> stages.Stage:
        if step.kind not in self._stages:
            self.add_stage(stages.MethodStage(self, common.undeclared(step.kind)))
        return self._stages[step.kind]

    # Checkpoints.

    def checkpoint_state(self) -> tuple[Packet, dict[str, Arrays]]:
        """Between rounds: what changes with each, and the snapshots' arrays by name."""
        snapshots = {"latest": self.latest, "chosen": self.chosen}
        fields: dict[str, Any] = {
            key: vars(snapshot) | {"sections": None} for key, snapshot in snapshots.items()
        }
        fields |= {"uploads": self._log.uploads, "memory": self.memory.fields}
        arrays = {f"round-{one.round}": wire.flatten(one.sections) for one in snapshots.values()}
        return Packet(self.memory.sections, fields), {k: v for k, v in arrays.items() if v}

    def restore(self, changing: Packet, snapshots: Mapping[str, Arrays]) -> None:
        fields, selection = changing.fields, self.selection

        def snapshot(stored: dict[str, Any]) -> Snapshot:
            sections = wire.unflatten(snapshots.get(f"round-{stored['round']}", {}))
            return replace(Snapshot(**stored), sections=sections)

        selection.latest = snapshot(fields["latest"])
        same = fields["chosen"]["round"] == self.latest.round
        selection.chosen = self.latest if same else snapshot(fields["chosen"])
        self.memory = Packet(changing.sections, fields["memory"])
        self._log.uploads = fields["uploads"]
