"""The course of a run that all methods share: set-up, rounds, the choice of round, the close.

A method keeps whatever must outlast an exchange in a `Snapshot` or in `memory`. Checkpoints and
resuming then need no code of its own.
"""

from abc import abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from scope_flwr import wire
from scope_flwr.algorithms import Arrays, ridge
from scope_flwr.algorithms.layout import HEAD_BIAS, HEAD_WEIGHT, Shapes
from scope_flwr.algorithms.scores import scores
from scope_flwr.runs.model_file import TrainedModel
from scope_flwr.seeding import derive_rng
from scope_flwr.strategies.base import Record, Reply, SiteStrategy, Task
from scope_flwr.strategies.checks import count_problem
from scope_flwr.wire import Packet, Step


@dataclass
class Snapshot:
    """The federation after a round. Its arrays never change, so they are stored only once."""

    round: int
    sections: dict[str, Arrays] = field(default_factory=dict)
    sites: list[str] = field(default_factory=list)  # those whose replies made it
    trained: dict[str, int] = field(default_factory=dict)  # each site's last accepted round
    tallies: dict[str, list[list[int]]] = field(default_factory=dict)  # validation, by site
    judged: bool = False

    @property
    def model(self) -> Arrays:
        return self.sections.get("model", {})

    def validation(self, sites: Mapping[str, Any] | None = None) -> dict[str, float]:
        tallies = [own for site, own in self.tallies.items() if sites is None or site in sites]
        return scores(np.sum(tallies, axis=0)) if tallies else {}


@dataclass(frozen=True)
class Outcome:
    model: TrainedModel
    summary: dict[str, Any]  # for result.json


class RoundStrategy(SiteStrategy):
    def __init__(self, task: Task, record: Record) -> None:
        super().__init__(task, record)
        # Shown each round's model, for the held-out curve. Nothing comes back from it.
        self.watch: Callable[[int, TrainedModel], None] | None = None
        self.members = list(task.sites)  # the sites that train
        self.latest = self.chosen = Snapshot(0)
        self.memory = Packet()
        self._uploads = {"setup_upload_values": 0, "upload_values": 0}
        self._this_round: dict[str, dict[str, Any]] = {}

    # What a method says.

    def round_steps(self, number: int) -> list[Step]:
        return [Step(wire.TRAIN, number)]

    @abstractmethod
    def ask(self, step: Step, site: str) -> Packet:
        """What a site is sent in an exchange of a round."""

    @abstractmethod
    def uploads(self, step: Step, site: str) -> dict[str, Shapes]:
        """The arrays that it must send back."""

    @abstractmethod
    def learn(self, step: Step, replies: list[Reply]) -> None:
        """Take in the replies, and call `advance` at the round's end."""

    def model_for(self, snapshot: Snapshot, site: str) -> Arrays:
        """The server's part of a site's model."""
        return snapshot.model

    def trained(self, snapshot: Snapshot) -> TrainedModel:
        """What the run's model file holds."""
        return TrainedModel(snapshot.model, [])

    # The course of a run.

    def schedule(self) -> list[Step]:
        last = self.settings.comm
        ridge_head = self.settings.head_init == "ridge"
        setup = [Step(wire.COUNT, 0), Step(wire.HEAD, 0)] if ridge_head else []
        rounds = [step for number in range(1, last + 1) for step in self.round_steps(number)]
        return [*setup, *rounds, Step(wire.SCORE, last), Step(wire.FINISH, last)]

    def round_sites(self, number: int) -> list[str]:
        """Every site has its turn before any has a second, so a short run leaves none out."""
        sites = len(self.members)
        count = max(1, round(self.settings.client_fraction * sites))
        lap, turn = divmod(number - 1, -(-sites // count))
        order = derive_rng(self.settings.seed, "sample", lap).permutation(sites)
        return [self.members[index] for index in sorted(np.roll(order, -turn * count)[:count])]

    def participants(self, step: Step) -> list[str]:
        if step.kind == wire.TRAIN:
            return self.round_sites(step.round)
        return list(self.task.sites) if step.kind == wire.FINISH else self.members

    def request(self, step: Step, site: str) -> Packet:
        if step.kind == wire.COUNT:
            packet = Packet()
        elif step.kind == wire.HEAD:
            weights = ridge.class_weights(np.array(self.memory.fields["class_counts"]))
            packet = Packet(fields={"class_weights": weights.tolist()})
        elif step.kind in (wire.SCORE, wire.FINISH):
            snapshot = self.latest if step.kind == wire.SCORE else self.chosen
            packet = Packet({"model": self.model_for(snapshot, site)})
        else:
            packet = self.ask(step, site)
        # A site goes on from the last round that the server took from it, so a reply that came
        # late or was refused leaves no trace in its private state either.
        packet.fields |= {
            "score": self.scores_now(step),
            "trained": self.latest.trained.get(site, 0),
            "chosen": self.chosen.trained.get(site, 0),
        }
        return packet

    def scores_now(self, step: Step) -> bool:
        """Whether the sites score the latest model on their validation images."""
        there = self.latest.round > 0 or self.settings.head_init == "ridge"
        due = step.kind == wire.TRAIN and self.latest.round % self.settings.validate_every == 0
        able = self.settings.protocol != "unlabelled"
        return (due or step.kind == wire.SCORE) and there and able and not self.latest.judged

    def expected(self, step: Step, site: str) -> dict[str, Shapes]:
        classes = len(self.task.classes)
        if step.kind == wire.COUNT:
            return {"counts": {"classes": (classes,)}}
        if step.kind == wire.HEAD:
            size = self.task.backbone.width + 1
            return {"head": {"gram": (size, size), "cross": (size, classes)}}
        return {} if step.kind in (wire.SCORE, wire.FINISH) else self.uploads(step, site)

    def expected_fields(self, step: Step) -> list[str]:
        training = ["losses", "seconds"] if step.kind == wire.TRAIN else []
        return training + (["incoming"] if self.scores_now(step) else [])

    def refuse(self, step: Step, reply: Reply) -> str | None:
        counts = reply.packet.sections.get("counts")
        return count_problem(counts["classes"], reply.count) if counts else None

    def absorb(self, step: Step, replies: list[Reply]) -> None:
        if self.scores_now(step):
            self.latest.tallies |= {own.site: own.packet.fields["incoming"] for own in replies}
        if step.kind in (wire.COUNT, wire.HEAD):
            self._uploads["setup_upload_values"] += max(reply.packet.values for reply in replies)
            self._set_up(step, replies)
        elif step.kind == wire.SCORE:
            self.judge_latest()
        elif step.kind != wire.FINISH:
            if step.kind not in wire.CLOSING:
                for reply in replies:
                    self._note(reply)
            self.learn(step, replies)

    def advance(
        self,
        number: int,
        sections: dict[str, Arrays],
        event: Mapping[str, Any] | None = None,
        by_site: Mapping[str, Mapping[str, Any]] | None = None,
    ) -> None:
        """End round `number` with the snapshot of `sections`. The rest goes to metrics.jsonl."""
        self.judge_latest()
        sites, self._this_round = self._this_round, {}
        trained = self.latest.trained | dict.fromkeys(sites, number)
        self.latest = Snapshot(number, sections, list(sites), trained)
        if self.settings.keeps_last_round:
            self.chosen = self.latest
        losses = [own.pop("losses") for own in sites.values()]
        counts = [own["images"] for own in sites.values()]
        means = {
            name: float(np.average([own[name] for own in losses], weights=counts))
            for name in (losses[0] if losses else ())
            if name not in ("event", "round") and all(name in own for own in losses)
        }
        largest = max((own["upload_values"] for own in sites.values()), default=0)
        self._uploads["upload_values"] = max(self._uploads["upload_values"], largest)
        sites = {site: own | dict((by_site or {}).get(site, {})) for site, own in sites.items()}
        self.record({"event": "train", "round": number, **means, **(event or {}), "sites": sites})

    def outcome(self) -> Outcome:
        summary = {"selected_round": self.chosen.round, "validation": self.chosen.validation()}
        return Outcome(self.trained(self.chosen), summary | self._uploads)

    def _set_up(self, step: Step, replies: list[Reply]) -> None:
        sections = [reply.packet.sections for reply in replies]
        if step.kind == wire.COUNT:
            counts = np.sum([own["counts"]["classes"] for own in sections], 0, dtype=np.float64)
            self.memory.fields["class_counts"] = counts.tolist()
        else:
            weight, bias = ridge.solve([own["head"] for own in sections])
            head = self.memory.sections["first_head"] = {HEAD_WEIGHT: weight, HEAD_BIAS: bias}
            self.latest = self.chosen = Snapshot(0, {"model": head})
            self.record({"event": "setup", "round": 0})

    def _note(self, reply: Reply) -> None:
        fields = reply.packet.fields
        own = self._this_round.setdefault(reply.site, {"images": reply.count, "upload_values": 0})
        own["upload_values"] += reply.packet.values
        if "local" in fields:
            own["local_accuracy"] = scores(np.array(fields["local"])).get("accuracy")
        if "losses" in fields:
            own["loss"] = fields["losses"]["loss"]
        own |= {key: fields[key] for key in ("losses", "expert_use", "seconds") if key in fields}

    def judge_latest(self) -> None:
        latest, chosen = self.latest, self.chosen
        if latest.judged or not latest.tallies:
            return
        latest.judged = True
        by_site = {site: scores(np.array(counts)) for site, counts in latest.tallies.items()}
        self.record(
            {"event": "validation", "round": latest.round, **latest.validation(), "sites": by_site}
        )
        if self.watch:
            self.watch(latest.round, self.trained(latest))
        # Only sites that scored both rounds count. A tie goes to the later round, and any trained
        # round replaces round 0, which has no library.
        if (measure := self.settings.select_by) == "last":
            return
        best = chosen.validation(latest.tallies).get(measure, 0.0) if chosen.round else 0.0
        if latest.validation(chosen.tallies).get(measure, 0.0) >= best:
            self.chosen = latest

    # Checkpoints.

    def state(self) -> tuple[Packet, dict[str, Arrays]]:
        """Between rounds: what changes with each, and the snapshots' arrays by name."""
        snapshots = {"latest": self.latest, "chosen": self.chosen}
        fields: dict[str, Any] = {
            key: vars(own) | {"sections": None} for key, own in snapshots.items()
        }
        fields["uploads"] = self._uploads
        arrays = {f"round-{own.round}": wire.flatten(own.sections) for own in snapshots.values()}
        changing = Packet(self.memory.sections, fields | {"memory": self.memory.fields})
        return changing, {name: own for name, own in arrays.items() if own}

    def restore(self, changing: Packet, snapshots: Mapping[str, Arrays]) -> None:
        fields = changing.fields

        def snapshot(facts: dict[str, Any]) -> Snapshot:
            sections = wire.unflatten(snapshots.get(f"round-{facts['round']}", {}))
            return replace(Snapshot(**facts), sections=sections)

        self.latest = snapshot(fields["latest"])
        same = fields["chosen"]["round"] == self.latest.round
        self.chosen = self.latest if same else snapshot(fields["chosen"])
        self.memory = Packet(changing.sections, fields["memory"])
        self._uploads = fields["uploads"]
