"""The course of a run that all methods share: set-up, rounds, the last score and the close.

A method keeps whatever must outlast an exchange in a `Snapshot` or in `memory`. Checkpoints and
resuming then need no code of its own.
"""

from abc import abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np
from flwr.common import Scalar

from scope_flwr import wire
from scope_flwr.algorithms import Arrays
from scope_flwr.algorithms.layout import Shapes, taps_of
from scope_flwr.protocol import common
from scope_flwr.protocol.message import Exchange, Phase
from scope_flwr.protocol.private import TRAIN as PRIVATE_TRAIN
from scope_flwr.protocol.sizes import TOO_LARGE
from scope_flwr.seeding import derive_rng
from scope_flwr.store.model_file import TrainedModel
from scope_flwr.strategies import aggregation, earlier_model, private, stages, text_head
from scope_flwr.strategies.aggregation import Round
from scope_flwr.strategies.assessing import Assessing
from scope_flwr.strategies.base import Record, Reply, SiteStrategy, Task
from scope_flwr.strategies.counting import CountingClasses, TakingCensus
from scope_flwr.strategies.round_log import RoundLog
from scope_flwr.strategies.selection import Selection, Snapshot
from scope_flwr.tasks import TASKS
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
        self.selection = Selection(task.settings, lambda event: self.record(event), task.validation)
        # The runs and sites that the model descends from, for the sites' own models.
        self.lineage: Callable[[], list[dict[str, Any]] | None] = lambda: None
        self._log = RoundLog(TASKS[task.settings.task])
        self._metrics: dict[str, Scalar] = {}
        self._groups: dict[str, int] = {}
        self._stages: dict[str, stages.Stage] = {}
        for stage in (TakingCensus, CountingClasses, stages.SolvingHead, stages.Scoring):
            self.add_stage(stage(self))
        self._assessing = Assessing(self)
        self.add_stage(self._assessing)
        self.add_stage(stages.Finishing(self))
        self.add_stage(stages.Training(self, self.training))
        if task.settings.dp_epsilon:
            self.add_stage(private.SolvingPrivateHead(self))
            self.add_stage(private.TrainingPrivately(self, PRIVATE_TRAIN))
            self.add_stage(private.FinishingPrivately(self))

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

    @property
    def feature_width(self) -> int:
        """Of what the head reads."""
        backbone = self.task.backbone
        dense = backbone.width * taps_of(self.settings)
        return int(dense if self.settings.is_dense else backbone.feature_width)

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
        count = self.settings.sites_a_round(sites)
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
        self.selection.advance(Snapshot(number, sections, heard, trained, groups=self._groups))
        line = self._log.close(number, event or {}, by_site or {})
        self._metrics |= {key: found for key, found in line.items() if isinstance(found, float)}
        self.record(line)

    def scores_now(self, step: Step) -> bool:
        """Whether the sites score the latest model on their validation images."""
        waiting = self.latest.has_model and not self.latest.judged
        can = self.settings.protocol != "unlabelled" and not self.settings.dp_epsilon
        return waiting and can and self._stage(step).validates()

    # The course of a run.

    def schedule(self) -> list[Step]:
        settings, last = self.settings, self.settings.comm
        rounds = [step for number in range(1, last + 1) for step in self.round_steps(number)]
        if settings.dp_epsilon:
            setup, closing = [wire.PRIVATE_HEAD] * settings.solves_head, []
        else:
            setup = [wire.COUNT] * (settings.solves_head or settings.centres)
            setup += [wire.HEAD] * settings.solves_head
            if setup and settings.secure_aggregation and self.task.holders:
                setup.insert(0, wire.CENSUS)
            closing = [wire.SCORE, *[wire.ASSESS] * settings.assesses]
        ending = [Step(kind, last) for kind in (*closing, wire.FINISH)]
        return [*(Step(kind, 0) for kind in setup), *rounds, *ending]

    def exchange(self, step: Step) -> Exchange:
        return self._stage(step).exchange

    def prepare(self, step: Step) -> None:
        settings, started = self.settings, "first_head" in self.memory.sections
        if settings.init_from and step.round and not self.latest.has_model:
            earlier = earlier_model.read_earlier(settings, self.task.backbone.fingerprint)
            means = self.memory.sections.get("centring", {}).get("means")
            like = self.global_model()
            self.adopt(earlier_model.starting_model(earlier, self.task.classes, like, means))
        elif settings.head_init == "text" and not (started or settings.init_from):
            self.start_from(text_head.zero_shot_head(self.task))
        self._stage(step).prepare(step)

    def is_summed(self, step: Step) -> bool:
        sites = self.participants(step)
        if not (self.settings.secure_aggregation and sites):
            return False
        trains = self.exchange(step).phase is Phase.ROUND
        return trains or self.scores_now(step) or any(self.expected(step, sites[0]).values())

    def groups(self, step: Step) -> int:
        most, stage = self.settings.reply_groups, self._stage(step)
        if not most or self.settings.is_protected or len(self.participants(step)) <= most:
            return 0
        # A subclass may look at each site's upload, so it does not inherit `averages`.
        averages = vars(type(self)).get("averages") and self.settings.averages_uploads
        return most if stage.is_a_sum or (averages and isinstance(stage, stages.Training)) else 0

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
        request.pooled_classes = self.memory.fields.get("pooled_classes")
        follows_count = step.kind == wire.HEAD if self.settings.solves_head else step.round == 1
        if follows_count and self.settings.checks_labels and "directions" in self.memory.sections:
            request.class_directions = self.memory.sections["directions"]
            request.is_in_directions = site not in self.memory.fields["not_counted"]
        if step.kind == wire.FINISH:
            request.lineage = self.lineage()
        return request

    def most_head_weight(self, images: int) -> float:
        if "class_counts" not in self.memory.fields or self.settings.dp_epsilon:
            return images
        counts = np.array(self.memory.fields["class_counts"])
        heaviest = images * max(1, TASKS[self.settings.task].head_weights(counts).max())
        # The weights are made to add up to all the images. Masks are a sample, which can be off.
        return min(heaviest, sum(self.task.sites.values()) * (4 if self.settings.is_dense else 1))

    def expected(self, step: Step, site: str) -> dict[str, Shapes]:
        return self._stage(step).uploads(step, site)

    def objection(self, step: Step, reply: Reply[common.Answer]) -> str | None:
        if self.scores_now(step) and reply.packet.incoming is None:
            return "the field 'incoming' is missing"
        if reply.site in self.memory.fields.get("faulty", ()) and step.kind != wire.FINISH:
            return f"its sums at the set-up were {TOO_LARGE}"
        return super().objection(step, reply)

    def record_left_out(self, step: Step, causes: dict[str, str]) -> None:
        """A site whose features are wrong would train on them too, by steps of the usual size."""
        super().record_left_out(step, causes)
        if not step.round and (faulty := {s for s, cause in causes.items() if TOO_LARGE in cause}):
            self.memory.fields["faulty"] = sorted({*self.memory.fields.get("faulty", ()), *faulty})

    def absorb(self, step: Step, replies: list[Reply]) -> dict[str, Scalar]:
        stage, self._metrics = self._stage(step), {"round": step.round}
        if self.scores_now(step):
            for reply in replies:
                if self.settings.secure_aggregation:
                    self.latest.pooled = reply.packet.fields.get("scores", {})
                else:
                    self.latest.tallies |= {
                        s: p.fields["incoming"] for s, p in reply.by_site.items()
                    }
            self.latest.tallies = _of_one_width(self.latest.tallies)
            self._metrics["validated_round"] = self.latest.round
            self._metrics |= self.selection.named(self.latest.validation())
        self._groups = {one.site: one.count for one in replies} if self.groups(step) else {}
        if stage.exchange.phase is Phase.SETUP:
            self._log.note_setup(replies)
        elif stage.exchange.phase is Phase.ROUND:
            for reply in replies:
                self._log.note(reply, self.task.sites)
        if self.settings.dp_epsilon:
            for site, said in (pair for reply in replies for pair in reply.by_site.items()):
                self.memory.fields.setdefault("spent", {})[site] = private.spending_of(said)
        stage.learn(step, replies)
        return self._metrics

    def adopt(self, model: Arrays) -> None:
        adopted = replace(self.latest, sections=self.latest.sections | {"model": model})
        if self.chosen is self.latest:
            self.selection.chosen = adopted
        self.selection.latest = adopted

    def outcome(self) -> Outcome:
        summary: dict[str, Any] = {
            "selected_round": self.chosen.round,
            "validation": self.selection.named(self.chosen.validation()),
        }
        privacy = private.privacy_of(self.settings, self.memory.fields.get("spent", {}))
        summary |= {"epsilon": privacy and privacy["epsilon"], "privacy": privacy}
        model = self.centred(self.chosen) or self.trained(self.chosen)
        summary |= self._log.uploads | self._assessing.summary()
        return Outcome(self._assessing.attached_to(model), summary)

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


def _of_one_width(tallies: dict[str, list[list[int]]]) -> dict[str, list[list[int]]]:
    """Only some sites' tallies have the further column of their small classes."""
    width = max((len(own[0]) for own in tallies.values()), default=0)
    return {site: [row + [0] * (width - len(row)) for row in own] for site, own in tallies.items()}
