"""The course of a run that all methods share: set-up, rounds, the last score and the close.

A method keeps whatever must outlast an exchange in a `Snapshot` or in `memory`. Checkpoints and
resuming then need no code of its own.
"""

import functools
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from scope_flwr import wire
from scope_flwr.algorithms import Arrays
from scope_flwr.config.protection import no_secure_sum
from scope_flwr.protocol.message import Phase
from scope_flwr.protocol.private import TRAIN as PRIVATE_TRAIN
from scope_flwr.store.model_file import TrainedModel
from scope_flwr.strategies import aggregators, earlier_model, private, stages, text_head
from scope_flwr.strategies.aggregation import OnlyTheSum, Round
from scope_flwr.strategies.assessing import Assessing
from scope_flwr.strategies.base import SiteStrategy
from scope_flwr.strategies.context import Record, RunContext
from scope_flwr.strategies.counting import CountingClasses, TakingCensus
from scope_flwr.strategies.selection import Snapshot
from scope_flwr.strategies.stages import Training
from scope_flwr.wire import Packet, Step

# A class that overrides one of these deals with single sites, unless it declares `training` anew.
_HOOKS_ON_SITES = ("learn", "refuse", "uploads", "participants", "round_steps")


@dataclass(frozen=True)
class Outcome:
    """What a run has made: the model to store, and the figures for result.json."""

    model: TrainedModel
    summary: dict[str, Any]


class RoundStrategy(SiteStrategy):
    """A strategy with the stages that every run has, in their order, and with checkpoints."""

    def __init__(self, context: RunContext, record: Record) -> None:
        super().__init__(context, record)
        self._assessing = Assessing(self)
        for stage in (TakingCensus, CountingClasses, stages.SolvingHead):
            self.add_stage(stage(self))
        self.add_stage(Training(self, self.training))
        self.add_stage(stages.ScoringLastRound(self))
        self.add_stage(self._assessing)
        self.add_stage(stages.Finishing(self))
        if context.settings.dp_epsilon:
            self.add_stage(private.SolvingPrivateHead(self))
            self.add_stage(private.TrainingPrivately(self, PRIVATE_TRAIN))
            self.add_stage(private.FinishingPrivately(self))

    def round_steps(self, number: int) -> list[Step]:
        """Return the exchanges of one round. A method may override this hook."""
        return [Step(wire.TRAIN, number)]

    def schedule(self) -> list[Step]:
        settings, last = self.settings, self.settings.comm
        rounds = [step for number in range(1, last + 1) for step in self.round_steps(number)]
        if settings.dp_epsilon:
            setup, closing = [wire.PRIVATE_HEAD] * settings.solves_head, []
        else:
            setup = [wire.COUNT] * (settings.solves_head or settings.centres)
            setup += [wire.HEAD] * settings.solves_head
            if setup and settings.secure_aggregation and self.context.holders:
                setup.insert(0, wire.CENSUS)
            closing = [wire.SCORE, *[wire.ASSESS] * settings.assesses]
        ending = [Step(kind, last) for kind in (*closing, wire.FINISH)]
        return [*(Step(kind, 0) for kind in setup), *rounds, *ending]

    def prepare(self, step: Step) -> None:
        settings, started = self.settings, "first_head" in self.memory.sections
        if settings.init_from and step.round and not self.latest.has_model:
            earlier = earlier_model.read_earlier(settings, self.context.backbone.fingerprint)
            means = self.memory.sections.get("centring", {}).get("means")
            like = self.global_model()
            self.adopt(earlier_model.starting_model(earlier, self.context.classes, like, means))
        elif settings.head_init == "text" and not (started or settings.init_from):
            self.start_from(text_head.zero_shot_head(self.context))
        super().prepare(step)

    def outcome(self) -> Outcome:
        """Return the chosen round's model and figures, once all the exchanges are done."""
        summary: dict[str, Any] = {
            "selected_round": self.chosen.round,
            "validation": self.selection.named(self.chosen.validation()),
        }
        privacy = private.privacy_of(self.settings, self.memory.fields.get("spent", {}))
        summary |= {"epsilon": privacy and privacy["epsilon"], "privacy": privacy}
        model = self.centred(self.chosen) or self.trained(self.chosen)
        summary |= self._log.uploads | self._assessing.summary()
        return Outcome(self._assessing.attached_to(model), summary)

    # Which exchanges are added up before the strategy sees them.

    @classmethod
    def why_each_upload(cls, method: str, aggregator: str) -> str | None:
        """Say why a round's uploads cannot be summed first, or return None if they can.

        The reply that `training` declares decides it, and the aggregator. The arguments are the
        values of the settings of those names.
        """
        needs = f"method={method} needs each site's upload"
        if not cls.training.is_summable:
            return needs
        for base in cls.__mro__:
            if "training" in vars(base):
                break
            for hook in filter(vars(base).__contains__, _HOOKS_ON_SITES):
                return f"{needs}, since {base.__name__} overrides `{hook}`"
        if aggregators.needs_each_upload(aggregator):
            return f"aggregator={aggregator} needs each site's upload"
        return None

    def is_secure_sum(self, step: Step) -> bool:
        """Whether the exchange goes as a secure sum. Raise if the method cannot work with one."""
        sites = self.participants(step)
        if not (self.settings.secure_aggregation and sites):
            return False
        if reason := self._why_not_summed:
            raise no_secure_sum(reason)
        stage = self.stage(step)
        trains = stage.exchange.phase is Phase.ROUND
        return trains or self.scores_now(step) or any(stage.uploads(step, sites[0]).values())

    def groups(self, step: Step) -> int:
        """Return the number of groups in which replies are added up, or 0 if each stays whole."""
        most, exchange = self.settings.reply_groups, self.exchange(step)
        if not most or self.settings.is_protected or len(self.participants(step)) <= most:
            return 0
        is_held_back = exchange.phase is Phase.ROUND and self._why_not_summed
        return most if exchange.is_summable and not is_held_back else 0

    @functools.cached_property
    def _why_not_summed(self) -> str | None:
        """A user's `aggregate` or aggregator shows what it reads only when it is called."""
        settings = self.settings
        if reason := self.why_each_upload(settings.traits.name, settings.aggregator):
            return reason
        if settings.ttablend_target == "both":
            return "ttablend_target=both needs each site's upload"
        is_the_mean = type(self).aggregate is SiteStrategy.aggregate
        if not settings.comm or (is_the_mean and settings.aggregator == "mean"):
            return None
        trial = type(self)(self.context, lambda event: None)  # The call must leave no trace here.
        model, counts = trial.global_model(), list(self.context.sites.values())
        try:
            trial.aggregate(Round(1, list(self.context.sites), [model], counts, model, {}, [1]))
        except OnlyTheSum:
            name = settings.aggregator
            reader = f"{type(self).__name__}.aggregate" if name == "mean" else f"aggregator={name}"
            return f"{reader} reads `round.models`, so it needs each site's upload"
        except Exception:  # The first real round reports any other fault.
            return None
        return None

    # Checkpoints.

    def checkpoint_state(self) -> tuple[Packet, dict[str, Arrays]]:
        """Return the state that changes with each round, and the snapshots' arrays by name."""
        snapshots = {"latest": self.latest, "chosen": self.chosen}
        fields: dict[str, Any] = {
            key: vars(snapshot) | {"sections": None} for key, snapshot in snapshots.items()
        }
        fields |= {"uploads": self._log.uploads, "memory": self.memory.fields}
        arrays = {f"round-{one.round}": wire.flatten(one.sections) for one in snapshots.values()}
        return Packet(self.memory.sections, fields), {k: v for k, v in arrays.items() if v}

    def restore(self, changing: Packet, snapshots: Mapping[str, Arrays]) -> None:
        """Go on from what `checkpoint_state` returned."""
        fields, selection = changing.fields, self.selection

        def snapshot(stored: dict[str, Any]) -> Snapshot:
            sections = wire.unflatten(snapshots.get(f"round-{stored['round']}", {}))
            return replace(Snapshot(**stored), sections=sections)

        selection.latest = snapshot(fields["latest"])
        same = fields["chosen"]["round"] == self.latest.round
        selection.chosen = self.latest if same else snapshot(fields["chosen"])
        self.memory = Packet(changing.sections, fields["memory"])
        self._log.uploads = fields["uploads"]
