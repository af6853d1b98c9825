"""The coordinator's side of `deploy evaluate`: send a run's model, and add the counts up.

Counts come as a secure sum, or in the clear from a site that shares its own. The sites that trained
and those that did not are summed apart: the run's validation is of the first kind alone, and could
be taken from a sum of both.
"""

from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
from flwr.common import Code, FitIns, FitRes, ndarrays_to_parameters, parameters_to_ndarrays

import scope_flwr
from scope_flwr import wire
from scope_flwr.algorithms import Arrays
from scope_flwr.algorithms.layout import Shapes
from scope_flwr.config import Settings
from scope_flwr.config.groups.run import MULTILABEL
from scope_flwr.config.protection import FEWEST_IMAGES, FEWEST_SITES, MOST_SITES
from scope_flwr.deploy.asking import ask
from scope_flwr.deploy.roster import ABSENT, TWICE
from scope_flwr.deploy.status import refused_sites
from scope_flwr.errors import ScopeError
from scope_flwr.federation.secure_exchange import SecureExchange, Sum
from scope_flwr.flower.messages import Mailbox, addressed, result_of
from scope_flwr.inference.thresholds import positive_class, threshold_of
from scope_flwr.privacy import small_classes
from scope_flwr.protocol import evaluation, secure
from scope_flwr.protocol.checks import Refused, check_arrays, decoded
from scope_flwr.protocol.evaluation import (
    CENSUS,
    GREETING,
    KEEPS_ITS_SCORES,
    SCORING,
    EvaluationRequest,
)
from scope_flwr.protocol.quorum import BelowQuorum
from scope_flwr.store import evaluation_file, model_file
from scope_flwr.store.checkpoint import Checkpoints
from scope_flwr.store.evaluation_file import Evaluation, Scored
from scope_flwr.store.folder import RunFolder
from scope_flwr.tasks import TASKS
from scope_flwr.wire import Packet, Step

GREETING_SECONDS = 60
_TO_SHARE = (
    f"{KEEPS_ITS_SCORES} To send them, it adds the line "
    "`share_scores = true` to its node.toml, and starts its node again."
)
_TOO_FEW = (
    f"A secure sum needs {FEWEST_SITES} to {MOST_SITES} sites that all trained, or of which none "
    f"did. {_TO_SHARE}"
)


class SiteEvaluation:
    """One evaluation at the sites. Building it checks all that can be checked before any is asked.

    Args:
        folder: The finished run whose model is scored.
        sites: The sites to ask, which need not have trained.
        sensitivity: With two classes, the sensitivity for which a threshold is set.
        positive: The class that this threshold is for, or None for the second.
    """

    def __init__(
        self, folder: RunFolder, sites: list[str], sensitivity: float | None, positive: str | None
    ) -> None:
        if (result := folder.result()) is None:
            raise ScopeError(f"{folder.path} is not the folder of a finished run.")
        self._name, self._result, self._sites = folder.path.name, result, sites
        self._trained, description = model_file.load_model(folder.model)
        self._classes, self._fingerprint = description.classes, description.backbone["fingerprint"]
        self._settings = _as_sent(folder, sites, description.settings)
        self._as_validated = _centring_of(folder, result["selected_round"])
        self._positive, self._sensitivity = positive_class(self._classes, positive), sensitivity
        self._kind = TASKS[self._settings.task].counts_type
        self._threshold = None
        if self._settings.has_one_model:
            threshold = threshold_of(
                self._trained, self._settings.task, self._classes, sensitivity, positive
            )
            self._threshold = threshold.described(self._classes) if threshold else None
        self._nodes: dict[str, int] = {}
        self._causes: dict[str, str] = {}  # why a site is in no figure
        self._counts: dict[str, dict[str, Arrays]] = {}  # of a site, or of several as in "a+b+c"

    def do(self, mailbox: Mailbox) -> Evaluation:
        """Ask the sites, and return their scores.

        A site that gives no counts is named in a warning. Only if none does is that a ScopeError.
        """
        self._mailbox = mailbox
        sharing = self._greet()
        alone = set(self._nodes)
        for took_part in (True, False):
            pool = [s for s in sorted(alone - sharing) if self._took_part(s) == took_part]
            if FEWEST_SITES <= len(pool) <= MOST_SITES:
                alone -= self._ask_together(pool)
        with ThreadPoolExecutor(max(1, len(alone))) as threads:
            list(threads.map(lambda site: self._ask_alone(site, site in sharing), sorted(alone)))
        return self._evaluation()

    def _evaluation(self) -> Evaluation:
        scored, warnings = {}, []
        for name, sections in sorted(self._counts.items()):
            try:
                scored[name], left_out = self._scored(sections)
            except Refused as reason:
                self._causes[name] = reason.as_cause()
                continue
            if left_out:
                warnings.append(
                    f"{name} left out {left_out:,} images, of classes that the model lacks or that "
                    f"have too few images to report on. That takes {FEWEST_IMAGES}, or what a "
                    "site's policy says."
                )
        missing = [f"{site} is in no figure. {why}" for site, why in sorted(self._causes.items())]
        if not scored:
            raise ScopeError("\n".join(missing))
        rest = (self._positive, self._threshold, scored, missing + warnings, self._settings.task)
        overall = Scored.pooled(list(scored.values()))
        return Evaluation(self._name, self._classes, overall, *rest, _adaptation(scored))

    def _greet(self) -> set[str]:
        """Find each site's node, for only those get the model. Return the sites that share."""
        online, refused = self._mailbox.nodes(), refused_sites()
        with ThreadPoolExecutor(max(1, len(online))) as threads:
            replies = list(threads.map(self._hello, online))
        sharing = set()
        for site in self._sites:
            greetings = [
                pair
                for pair in zip(online, replies, strict=True)
                if pair[1].metrics.get("site") == site
            ]
            if len(greetings) == 1 and greetings[0][1].status.code == Code.OK:
                self._nodes[site] = greetings[0][0]
                sharing |= {site} if greetings[0][1].metrics.get("shares") is True else set()
            elif greetings:
                self._causes[site] = TWICE if greetings[1:] else greetings[0][1].status.message
            else:
                self._causes[site] = refused[site].refused if site in refused else ABSENT
        return sharing

    def _ask_alone(self, site: str, shares: bool) -> None:
        """Have one site score the model. If it does not share its counts, it keeps them."""
        result = self._send(site, _packed(self._request(site), SCORING))
        if result.status.code != Code.OK:
            self._causes[site] = result.status.message
        elif not shares:
            cause = self._causes.get(site)
            if not cause or not cause.endswith(KEEPS_ITS_SCORES):  # Sharing would not help then.
                self._causes[site] = f"{cause} {_TO_SHARE}" if cause else _TOO_FEW
        else:
            try:
                arrays = decoded("it", lambda: parameters_to_ndarrays(result.parameters))
                self._counts[site] = decoded(
                    "it", lambda: wire.unpack(arrays, result.metrics)
                ).sections
            except Refused as reason:
                self._causes[site] = reason.as_cause()

    def _ask_together(self, sites: list[str]) -> set[str]:
        """Take a census of their classes, then sum their counts. Return the sites in the sum."""
        shape = small_classes.census_shape(len(self._classes), self._settings.task == MULTILABEL)
        try:
            asked = {site: EvaluationRequest(took_part=self._took_part(site)) for site in sites}
            census = self._sum(CENSUS, asked, {"census": {"images": shape}})
            self._causes |= census.left_out
            asked = {site: self._request(site) for site in census.in_clear}
            are_large = ~small_classes.are_small(census.arrays["census/images"])
            for request in asked.values():
                request.pooled_classes = np.flatnonzero(are_large).tolist()
            total = self._sum(
                SCORING, asked, evaluation.count_shapes(self._kind, len(self._classes))
            )
        except BelowQuorum as error:
            lacking = f"Its secure sum could not be made without {', '.join(sorted(error.causes))}."
            self._causes |= dict.fromkeys(sites, lacking) | error.causes
            return set()
        self._counts["+".join(sorted(total.in_clear))] = wire.unflatten(total.arrays)
        return set(total.in_clear)

    def _sum(
        self, step: Step, asked: dict[str, EvaluationRequest], parts: dict[str, Shapes]
    ) -> Sum:
        def check(site: str, shapes: Shapes, packet: Packet) -> None:
            if shapes != wire.flatten(parts):
                raise Refused("its vector does not have the parts that were asked for")

        run, topics = self._result["run"], [secure.EVALUATION]
        exchange = SecureExchange(self._send, len(asked), run, step, topics, check)
        requests = {site: _packed(request, step) for site, request in asked.items()}
        return exchange.do(requests, secure.fewest_summed(len(asked)))

    def _request(self, site: str) -> EvaluationRequest:
        request = EvaluationRequest(
            fingerprint=self._fingerprint,
            took_part=self._took_part(site),
            sensitivity=self._sensitivity,
            positive=self._positive,
            as_validated=self._as_validated if self._took_part(site) else {},
        )
        request.sections |= self._trained.sections() if self._settings.has_one_model else {}
        return request

    def _took_part(self, site: str) -> bool:
        return site in self._result["clients"]

    def _send(self, site: str, ins: FitIns) -> FitRes:
        ins = self._addressed(site, ins)
        return ask(self._mailbox, self._nodes[site], site, ins, self._settings, print)

    def _hello(self, node: int) -> FitRes:
        ins = self._addressed("", _packed(Packet(), GREETING))
        reply = self._mailbox.send(node, ins, GREETING_SECONDS, lambda seconds: None)
        return result_of(reply, GREETING_SECONDS)

    def _addressed(self, site: str, ins: FitIns) -> FitIns:
        more = {"classes": self._classes, "version": scope_flwr.__version__}
        return addressed(ins, self._settings, self._result["run"], site, **more)

    def _scored(self, sent: dict[str, Arrays]) -> tuple[Scored, int]:
        """Check one site's counts or a sum of them. Also return the images that were left out."""
        shapes = wire.flatten(evaluation.count_shapes(self._kind, len(self._classes)))
        check_arrays("array", wire.flatten(sent), {k: np.zeros(v) for k, v in shapes.items()})
        sections = evaluation.in_units(sent, 1 / evaluation.UNIT)
        counts = [self._kind.from_arrays(sections[level]) for level in evaluation.LEVELS]
        negative = any((array < 0).any() for array in wire.flatten(sections).values())
        if negative or not all(
            level_counts.size and level_counts.is_possible for level_counts in counts
        ):
            raise Refused("its counts are impossible")
        total = dict(zip(evaluation.TOTALS, map(int, sections["images"]["totals"]), strict=True))
        kinds = {
            evaluation_file.NEW: total["on_new"],
            evaluation_file.UNUSED: total["on_unused"],
            evaluation_file.VALIDATION: total["on_validation"],
        }
        if not (on := [name for name, sites in kinds.items() if sites]):
            raise Refused("it does not say what it was scored on")
        scored = Scored(
            by_image=counts[0],
            by_group=counts[1] if total["has_groups"] else None,
            unfamiliar=(total["flagged"], total["flagged_and_right"])
            if total["can_flag"]
            else None,
            on=evaluation_file.UNUSED_AND_VALIDATION if on[1:] else on[0],
            unadapted=counts[2] if total["adapted"] else None,
        )
        return scored, total["left_out"]


def _adaptation(scored: dict[str, Scored]) -> dict[str, Any]:
    """How the sites adapted the model, for evaluation.json."""
    kinds = {scores.on for scores in scored.values() if scores.unadapted}
    ways = ["Each site adapted the model to its test images, as a whole site's."] * bool(
        kinds - {evaluation_file.VALIDATION}
    )
    ways += [
        "From its validation images a site removed its own shift, which it knows from its labels, "
        "as it did in the run. A new site has no labels for that."
    ] * bool(kinds & {evaluation_file.VALIDATION, evaluation_file.UNUSED_AND_VALIDATION})
    reason = " ".join(ways) or "Not adapted: each image was answered alone."
    return {"adapted": bool(kinds), "parts": [], "reason": reason}


def _packed(packet: Packet, step: Step) -> FitIns:
    arrays, header = wire.pack(Packet(packet.sections, packet.fields | {"step": step}))
    return FitIns(ndarrays_to_parameters(arrays), header)


def _centring_of(folder: RunFolder, selected: int) -> Arrays:
    """What a site needs to score its validation images as the run did, if the run centred."""
    checkpoint = Checkpoints(folder.checkpoints).load()
    if checkpoint is None or "centring" not in (memory := checkpoint.state.sections):
        return {}
    means, measured = memory["centring"]["means"], checkpoint.state.fields["memory"].get("centred")
    is_shifted = measured and measured["round"] == selected
    shift = (
        memory["centred"]["shift"] / measured["sites"] if is_shifted else np.zeros(means.shape[1])
    )
    return {"means": means, "shift": shift.astype(np.float32)}


def _as_sent(folder: RunFolder, sites: list[str], of_the_model: dict[str, Any]) -> Settings:
    settings = folder.stored_settings()
    if not settings.sites:
        raise ScopeError(
            f"{folder.path} is a simulation. Hand its export to the sites, which can then run "
            "`scope-flwr evaluate`."
        )
    everyone = "+".join(dict.fromkeys([*settings.site_names, *sites]))
    return settings.replace(sites=everyone).with_fitted(of_the_model).without_places()
