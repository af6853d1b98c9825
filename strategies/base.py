"""One exchange at the server: Flower's `Strategy` over named sites, and the hooks of a method.

`configure_fit` asks the step's `Stage` what each site is sent. `aggregate_fit` checks the replies,
counts the quorum, and gives them to the stage. A training stage passes both on to the method's
`ask` and `learn`.
"""

import functools
from abc import abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np
from flwr.common import (
    EvaluateIns,
    FitIns,
    FitRes,
    Parameters,
    Scalar,
    ndarrays_to_parameters,
    parameters_to_ndarrays,
)
from flwr.server.client_manager import ClientManager
from flwr.server.client_proxy import ClientProxy
from flwr.server.strategy import Strategy

from scope_flwr import wire
from scope_flwr.algorithms import Arrays
from scope_flwr.algorithms.layout import Shapes, taps_of
from scope_flwr.config.protection import is_plain_method
from scope_flwr.errors import ScopeError
from scope_flwr.privacy.head_check import noisy_head_check
from scope_flwr.protocol import common
from scope_flwr.protocol.checks import Refused, check_arrays, decoded
from scope_flwr.protocol.message import Exchange, Message, Phase
from scope_flwr.protocol.quorum import MISNAMED, BelowQuorum, SitesAtFault, quorum_of
from scope_flwr.protocol.secure import fewest_summed
from scope_flwr.protocol.sizes import TOO_LARGE, Bounds, check_sizes, most_steps
from scope_flwr.seeding import derive_rng
from scope_flwr.store.model_file import TrainedModel
from scope_flwr.strategies import aggregation
from scope_flwr.strategies.aggregation import Round
from scope_flwr.strategies.aggregators import aggregator_of
from scope_flwr.strategies.context import Record, RunContext
from scope_flwr.strategies.replies import Reply, SummedRes, signed_packet, unpacked
from scope_flwr.strategies.round_log import RoundLog
from scope_flwr.strategies.selection import Selection, Snapshot
from scope_flwr.strategies.stages import MethodStage, Stage
from scope_flwr.tasks import TASKS
from scope_flwr.wire import Packet, Step


class SiteStrategy(Strategy):
    """A strategy whose Flower round n is the exchange `steps[n - 1]`.

    A proxy's `cid` is its site's name. Every exchange is a `fit`: sites score the incoming model
    there, which saves a message. Flower's `Parameters` are the arrays of `global_model`, in the
    order of their names.

    Attributes:
        training: The types of a round's request and reply.
        members: The sites that train.
        memory: Whatever must outlast an exchange and is in no snapshot. It is checkpointed.
        selection: The latest round, and the best one so far.
        lineage: Gives the runs and sites that the model descends from, for the sites' own models.
    """

    training: ClassVar[Exchange] = common.TRAIN

    def __init__(self, context: RunContext, record: Record) -> None:
        self.context, self.settings, self.record = context, context.settings, record
        self.members = list(context.sites)
        self.memory = Packet()
        self.selection = Selection(
            context.settings, lambda event: self.record(event), context.validation
        )
        self.lineage: Callable[[], list[dict[str, Any]] | None] = lambda: None
        self.aggregator = aggregator_of(context.settings)
        self._log = RoundLog(TASKS[context.settings.task])
        self._stages: dict[str, Stage] = {}
        self._metrics: dict[str, Scalar] = {}
        self._groups: dict[str, int] = {}
        self._prepared = self._aggregated = 0
        self._returned: tuple[Arrays, Parameters] | None = None

    # Flower's calls.

    def initialize_parameters(self, client_manager: ClientManager) -> Parameters:
        """Return the shared arrays that the run starts with."""
        return self._parameters()

    def configure_fit(
        self, server_round: int, parameters: Parameters, client_manager: ClientManager
    ) -> list[tuple[ClientProxy, FitIns]]:
        """Return a request for each site that takes part in this exchange."""
        step = self.steps[server_round - 1]
        if self._prepared != server_round:
            self._take(parameters)
            self.prepare(step)
            self._prepared = server_round
        proxies, instructions = client_manager.all(), []
        last: list[Any] = []
        packed = ndarrays_to_parameters([])
        for site in self.participants(step):
            request = common.Request.of(self.stage(step).ask(step, site))
            self._add_common_fields(request, step, site)
            arrays, header = wire.pack(request)
            if list(map(id, arrays)) != list(map(id, last)):  # Most sites get the same bytes.
                last, packed = arrays, ndarrays_to_parameters(arrays)
            instructions.append((proxies[site], FitIns(packed, header)))
        return instructions

    def aggregate_fit(
        self,
        server_round: int,
        results: list[tuple[ClientProxy, FitRes]],
        failures: list[tuple[ClientProxy, FitRes] | BaseException],
    ) -> tuple[Parameters, dict[str, Scalar]]:
        """Check the replies, and learn from those that pass. Too few raise BelowQuorum.

        A result is one site's, or a `SummedRes` under secure aggregation and with many sites.
        """
        step = self.steps[server_round - 1]
        stage, causes, replies = self.stage(step), {}, []
        for failure in failures:
            if isinstance(failure, BaseException):
                raise failure
            causes[failure[0].cid] = failure[1].status.message
        for proxy, result in results:
            try:
                replies.append(self.checked(step, proxy.cid, result))
            except Refused as reason:
                causes[proxy.cid] = reason.as_cause()
        replies.sort(key=lambda reply: min(reply.by_site))
        if sum(len(reply.by_site) for reply in replies) < self.needed(step):
            raise BelowQuorum(step, causes, self.needed(step))
        self._note_left_out(step, causes)
        self._note_replies(step, replies)
        stage.learn(step, replies)
        return self._parameters(), self._metrics

    def configure_evaluate(
        self, server_round: int, parameters: Parameters, client_manager: ClientManager
    ) -> list[tuple[ClientProxy, EvaluateIns]]:
        """Ask nobody: the sites score a model when they get it for the next round."""
        return []

    def aggregate_evaluate(
        self, server_round: int, results: list[Any], failures: list[Any]
    ) -> tuple[None, dict[str, Scalar]]:
        """There is nothing to aggregate, as nobody was asked."""
        return None, {}

    def evaluate(self, server_round: int, parameters: Parameters) -> None:
        """The server scores nothing here."""

    # The hooks, which docs/adding-a-method.md describes.

    @abstractmethod
    def ask(self, step: Step, site: str) -> Packet:
        """Return what a site is sent to train."""

    @abstractmethod
    def uploads(self, step: Step, site: str) -> dict[str, Shapes]:
        """Return the shapes of the arrays that the site must send back, by section and name."""

    def refuse(self, step: Step, reply: Reply) -> str | None:
        """Return a further reason to leave out a reply that has passed all other checks."""
        return None

    @abstractmethod
    def learn(self, step: Step, replies: list[Reply]) -> None:
        """Take in the replies, which are sorted by site, and call `advance` at a round's end."""

    def aggregate(self, round: Round) -> Arrays:
        """Return the next global model. By default the setting `aggregator` decides."""
        self._aggregated = round.number
        return self.aggregator(round)

    def prepare(self, step: Step) -> None:
        """Do the server's own work before an exchange. It is done once, even for a retry."""
        self.stage(step).prepare(step)

    def participants(self, step: Step) -> list[str]:
        """Return the sites that are asked."""
        return self.stage(step).participants(step)

    def needed(self, step: Step) -> int:
        """Return the fewest usable replies with which the exchange counts."""
        return self.stage(step).needed(step)

    def model_for(self, snapshot: Snapshot, site: str) -> Arrays:
        """Return the server's part of one site's model, as of a snapshot."""
        return snapshot.model

    @abstractmethod
    def schedule(self) -> list[Step]:
        """Return the run's exchanges, in order."""

    @abstractmethod
    def global_model(self) -> Arrays:
        """Return the shared arrays as they stand."""

    @abstractmethod
    def trained(self, snapshot: Snapshot) -> TrainedModel:
        """Return what the run's model file would hold for a snapshot."""

    def addable(self, sections: dict[str, Arrays]) -> dict[str, Arrays]:
        """Return a reply's arrays in a form that can be added to those of its group."""
        return sections

    # What a method or a stage calls.

    @functools.cached_property
    def steps(self) -> list[Step]:
        """The run's exchanges, in order."""
        return self.schedule()

    @property
    def latest(self) -> Snapshot:
        """The federation after the last round that has ended."""
        return self.selection.latest

    @property
    def chosen(self) -> Snapshot:
        """The round that the run would keep if it ended now."""
        return self.selection.chosen

    @property
    def feature_width(self) -> int:
        """The length of the feature vector that the head reads."""
        backbone = self.context.backbone
        dense = backbone.width * taps_of(self.settings)
        return int(dense if self.settings.is_dense else backbone.feature_width)

    def add_stage(self, stage: Stage) -> None:
        """Serve a further kind of exchange, or replace the stage that serves one."""
        self._stages[stage.exchange.kind] = stage

    def stage(self, step: Step) -> Stage:
        """Return the stage of a step. The hooks serve any kind that `round_steps` has added."""
        if step.kind in self._stages:
            return self._stages[step.kind]
        return MethodStage(self, Exchange(step.kind, common.TrainRequest, common.Answer))

    def exchange(self, step: Step) -> Exchange:
        """Return the types of a step's request and reply."""
        return self.stage(step).exchange

    def quorum(self, sites: int) -> int:
        """Return the fewest usable replies that will do when that many sites are asked."""
        fewest = fewest_summed(sites) if self.settings.secure_aggregation and sites else 0
        return max(quorum_of(sites, self.settings), fewest)

    def round_sites(self, number: int) -> list[str]:
        """Draw a round's sites. Each has a turn before any has a second, so none is left out."""
        sites = len(self.members)
        count = self.settings.sites_a_round(sites)
        lap, turn = divmod(number - 1, -(-sites // count))
        order = derive_rng(self.settings.seed, "sample", lap).permutation(sites)
        return [self.members[index] for index in sorted(np.roll(order, -turn * count)[:count])]

    def scores_now(self, step: Step) -> bool:
        """Whether the sites first score the latest model on their validation images."""
        waiting = self.latest.has_model and not self.latest.judged
        can = self.settings.protocol != "unlabelled" and not self.settings.dp_epsilon
        return waiting and can and self.stage(step).validates()

    def aggregated(self, number: int, replies: list[Reply], models: list[Arrays]) -> Arrays:
        """Call `aggregate` on one model for each reply, keep its state, and check its result."""
        sites = [site for reply in replies for site in reply.by_site]
        counts = [self.context.sites[site] for site in sites]
        sums = [reply.count for reply in replies] if replies[0].summed else None
        state = aggregation.load_state(self.memory)
        given = Round(number, sites, models, counts, self.global_model(), state, sums)
        returned = self.aggregate(given)
        aggregation.store_state(self.memory, given.state)
        name = self.settings.aggregator
        author = f"{type(self).__name__}.aggregate" if name == "mean" else f"aggregator={name}"
        return aggregation.checked_model(returned, models[0], author)

    def advance(
        self,
        number: int,
        sections: dict[str, Arrays],
        event: Mapping[str, Any] | None = None,
        by_site: Mapping[str, Mapping[str, Any]] | None = None,
    ) -> None:
        """End a round.

        Args:
            number: The round.
            sections: The arrays of its snapshot. The section "model" is the global model.
            event: Further figures for the round's line in metrics.jsonl.
            by_site: Further figures for each site in that line.
        """
        if self.settings.aggregator != "mean" and self._aggregated != number:
            raise ScopeError(
                f"aggregator={self.settings.aggregator} would do nothing: {type(self).__name__} "
                "ends a round without calling `super().aggregate(round)`."
            )
        heard = list(self._log.sites)
        trained = self.latest.trained | dict.fromkeys(heard, number)
        self.selection.advance(Snapshot(number, sections, heard, trained, groups=self._groups))
        line = self._log.close(number, event or {}, by_site or {})
        self._metrics |= {key: value for key, value in line.items() if isinstance(value, float)}
        self.record(line)

    def adopt(self, model: Arrays) -> None:
        """Go on from these shared arrays."""
        adopted = replace(self.latest, sections=self.latest.sections | {"model": model})
        if self.chosen is self.latest:
            self.selection.chosen = adopted
        self.selection.latest = adopted

    def start_from(self, head: Arrays) -> None:
        """Make this head round 0's model."""
        self.memory.sections["first_head"] = head
        self.adopt(self.latest.model | head)

    def centred(self, snapshot: Snapshot) -> TrainedModel | None:
        """Return a round's model with its centre, or None if that has not been measured."""
        sections, measured = self.memory.sections, self.memory.fields.get("centred", {})
        if measured.get("round") == snapshot.round:
            return self.trained(snapshot).centred([sections["centred"]], measured["sites"])
        if snapshot.round == 0 and "first_centre" in sections:
            return self.trained(snapshot).centred([sections["first_centre"]], 1)
        return None

    # The checks of a reply.

    def checked(self, step: Step, site: str, result: FitRes) -> Reply[Message]:
        """Decode a result, and raise Refused if it must be left out."""
        stage = self.stage(step)
        if isinstance(result, SummedRes):  # Whoever added it up has made the checks.
            total = stage.exchange.reply.of(unpacked(result))
            return Reply(site, result.num_examples, total, result.sites)
        packet = stage.exchange.reply.of(signed_packet(step, site, result))
        self.context.check_fingerprint(packet)
        if (count := result.num_examples) != (images := self.context.sites[site]):
            raise Refused(f"it counts {count} training images, but joined with {images}")
        expected = wire.flatten(stage.uploads(step, site))
        check_arrays("array", wire.flatten(packet.sections), expected)
        packet.check(self.context.sender(site))
        self.check_sizes(step, packet, [site])
        if self.scores_now(step) and packet.fields.get("incoming") is None:
            raise Refused("the field 'incoming' is missing")
        if site in self.memory.fields.get("faulty", ()) and step.kind != wire.FINISH:
            raise Refused(f"its sums at the set-up were {TOO_LARGE}")
        if reason := self.refuse(step, reply := Reply(site, count, packet)):
            raise Refused(reason)
        return reply

    def check_sizes(self, step: Step, packet: Packet, sites: list[str]) -> None:
        """Raise Refused if one site's upload, or several sites' sum, is too large to be right."""
        images = [self.context.sites[site] for site in sites]
        bounds = Bounds(
            images=sum(images),
            head_weight=self._most_head_weight(sum(images)),
            start=self.global_model() if "model" in packet.sections else {},
            steps=most_steps(self.settings, max(images)),
            scale=self.context.scale,
            is_plain=is_plain_method(self.settings),
            is_noisy_head=noisy_head_check(self.settings, images),
        )
        check_sizes(step.kind, packet.sections, bounds, self.settings)

    def _most_head_weight(self, images: int) -> float:
        """What that many images can weigh together in the closed-form head."""
        if "class_counts" not in self.memory.fields or self.settings.dp_epsilon:
            return images
        counts = np.array(self.memory.fields["class_counts"])
        heaviest = images * max(1, TASKS[self.settings.task].head_weights(counts).max())
        # The weights are made to add up to all the images. Masks are a sample, which can be off.
        return min(
            heaviest, sum(self.context.sites.values()) * (4 if self.settings.is_dense else 1)
        )

    # The bookkeeping of every exchange.

    def _add_common_fields(self, request: common.Request, step: Step, site: str) -> None:
        sections, fields = self.memory.sections, self.memory.fields
        request.score = self.scores_now(step)
        request.trained = self.latest.trained.get(site, 0)
        request.chosen = self.chosen.trained.get(site, 0)
        request.centring = sections.get("centring", {})
        request.pooled_classes = fields.get("pooled_classes")
        follows_count = step.kind == wire.HEAD if self.settings.solves_head else step.round == 1
        if follows_count and self.settings.checks_labels and "directions" in sections:
            request.class_directions = sections["directions"]
            request.is_in_directions = site not in fields["not_counted"]
        if step.kind == wire.FINISH:
            request.lineage = self.lineage()
        request.fields["step"] = step

    def _note_left_out(self, step: Step, causes: dict[str, str]) -> None:
        if misnamed := {site: why for site, why in causes.items() if why.startswith(MISNAMED)}:
            # The set-up's sums hold its labels already, so leaving it out now would not do.
            lines = [f"At {site}: {cause}" for site, cause in sorted(misnamed.items())]
            heading = "The sites do not agree on what their classes are."
            raise SitesAtFault("\n".join([heading, *lines]), misnamed)
        if causes:
            event = {"event": "left_out", "round": step.round, "exchange": step.kind}
            self.record(event | {"causes": dict(sorted(causes.items()))})
        # A site whose features are wrong would train on them too, by steps of the usual size.
        if not step.round and (faulty := {s for s, cause in causes.items() if TOO_LARGE in cause}):
            self.memory.fields["faulty"] = sorted({*self.memory.fields.get("faulty", ()), *faulty})

    def _note_replies(self, step: Step, replies: list[Reply]) -> None:
        """Keep the replies' scores, losses, sizes and spent privacy."""
        is_secure, phase = self.settings.secure_aggregation, self.exchange(step).phase
        by_site = {site: sent for reply in replies for site, sent in reply.by_site.items()}
        self._metrics = {"round": step.round}
        if self.scores_now(step):
            if not is_secure:
                self.latest.add_tallies({s: sent.fields["incoming"] for s, sent in by_site.items()})
            elif replies:
                self.latest.pooled = replies[0].packet.fields.get("scores", {})
            self._metrics["validated_round"] = self.latest.round
            self._metrics |= self.selection.named(self.latest.validation())
        self._groups = {one.site: one.count for one in replies if one.summed and not is_secure}
        if phase is Phase.SETUP:
            self._log.note_setup(replies)
        elif phase is Phase.ROUND:
            for reply in replies:
                self._log.note(reply, self.context.sites)
        if self.settings.dp_epsilon:
            self.memory.fields.setdefault("spent", {}).update(
                (site, {key: sent.fields.get(key) for key in ("epsilon", "delta", "unit")})
                for site, sent in by_site.items()
            )

    def _parameters(self) -> Parameters:
        model, last = dict(sorted(self.global_model().items())), self._returned
        if not last or list(map(id, model.values())) != list(map(id, last[0].values())):
            last = self._returned = model, ndarrays_to_parameters(list(model.values()))
        return last[1]

    def _take(self, parameters: Parameters) -> None:
        """Whoever drives the strategy may hand it another model than the one that it returned."""
        if not parameters.tensors or (self._returned and parameters is self._returned[1]):
            return
        if parameters.tensors != self._parameters().tensors:
            like = dict(sorted(self.global_model().items()))
            try:
                arrays = parameters_to_ndarrays(parameters)
                given = decoded("they", lambda: dict(zip(like, arrays, strict=True)))
                check_arrays("array", given, like)
            except Refused as reason:
                raise ScopeError(f"The parameters are not this model's: {reason}.") from None
            self.adopt(given)
