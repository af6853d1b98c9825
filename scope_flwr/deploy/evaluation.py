"""The coordinator's side of `deploy evaluate`: send a run's model, and add the counts up."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
from flwr.common import Code, FitIns, FitRes, ndarrays_to_parameters, parameters_to_ndarrays

import scope_flwr
from scope_flwr import wire
from scope_flwr.config import Settings, stored_settings
from scope_flwr.deploy.roster import ABSENT, TWICE
from scope_flwr.errors import ScopeError
from scope_flwr.files import read_mapping
from scope_flwr.flower.messages import Mailbox, addressed, result_of
from scope_flwr.inference.thresholds import positive_class, threshold_of
from scope_flwr.protocol.checks import Refused, check_arrays, decoded
from scope_flwr.protocol.evaluation import EvaluationRequest, SiteCounts
from scope_flwr.protocol.message import Sender
from scope_flwr.runs import model_file
from scope_flwr.runs.evaluation_file import NEW, UNUSED, VALIDATION, Evaluation, Scored
from scope_flwr.runs.folder import RunFolder
from scope_flwr.tasks import TASKS
from scope_flwr.wire import Packet, Step

GREETING_SECONDS = 60


class SiteEvaluation:
    """Building it checks all that can be checked before a site is asked."""

    def __init__(
        self, folder: RunFolder, sites: list[str], sensitivity: float | None, positive: str | None
    ) -> None:
        if (result := folder.result()) is None:
            raise ScopeError(f"{folder.path} is not the folder of a finished run.")
        self._name, self._result, self._sites = folder.path.name, result, sites
        self._trained, description = model_file.load_model(folder.model)
        self._classes, self._fingerprint = description.classes, description.backbone["fingerprint"]
        self._settings = _as_sent(folder, sites, description.run_settings().window)
        self._positive, self._sensitivity = positive_class(self._classes, positive), sensitivity
        self._threshold = None
        if self._settings.has_one_model:
            found = threshold_of(
                self._trained, self._settings.task, self._classes, sensitivity, positive
            )
            self._threshold = found.described(self._classes) if found else None

    def do(self, mailbox: Mailbox) -> Evaluation:
        nodes, causes = self._greet(mailbox)
        with ThreadPoolExecutor(max(1, len(nodes))) as pool:
            sent = {
                site: pool.submit(self._ask, mailbox, node, site) for site, node in nodes.items()
            }
        scored, warnings = {}, []
        for site, outcome in sorted(sent.items()):
            if (result := outcome.result()).status.code != Code.OK:
                causes[site] = result.status.message
                continue
            try:
                scored[site], left_out = self._checked(result)
            except Refused as reason:
                causes[site] = reason.as_cause()
                continue
            if left_out:
                warnings.append(
                    f"{site} left out {left_out:,} images, of classes that the model lacks or that "
                    "its policy does not report on."
                )
        missing = [f"{site} was not scored. {cause}" for site, cause in sorted(causes.items())]
        if not scored:
            raise ScopeError("\n".join(missing))
        rest = (self._positive, self._threshold, scored, missing + warnings, self._settings.task)
        return Evaluation(self._name, self._classes, Scored.pooled(list(scored.values())), *rest)

    def _greet(self, mailbox: Mailbox) -> tuple[dict[str, int], dict[str, str]]:
        """Each site's node, and why any has none. Only these get the model."""
        online, hello = mailbox.nodes(), Packet(fields={"step": Step(wire.EVALUATE, 0, 0)})
        with ThreadPoolExecutor(max(1, len(online))) as pool:
            replies = list(
                pool.map(
                    lambda node: self._send(mailbox, node, "", hello, GREETING_SECONDS), online
                )
            )
        nodes, causes = {}, {}
        for site in self._sites:
            own = [
                pair
                for pair in zip(online, replies, strict=True)
                if pair[1].metrics.get("site") == site
            ]
            if len(own) == 1 and own[0][1].status.code == Code.OK:
                nodes[site] = own[0][0]
            else:
                causes[site] = TWICE if own[1:] else own[0][1].status.message if own else ABSENT
        return nodes, causes

    def _ask(self, mailbox: Mailbox, node: int, site: str) -> FitRes:
        request = EvaluationRequest(
            fingerprint=self._fingerprint,
            took_part=site in self._result["clients"],
            sensitivity=self._sensitivity,
            positive=self._positive,
        )
        request.fields["step"] = Step(wire.EVALUATE, 0, 1)
        request.sections = self._trained.sections() if self._settings.has_one_model else {}
        return self._send(mailbox, node, site, request, self._settings.round_timeout)

    def _send(
        self, mailbox: Mailbox, node: int, site: str, packet: Packet, timeout: float
    ) -> FitRes:
        arrays, header = wire.pack(packet)
        more = {"classes": self._classes, "version": scope_flwr.__version__}
        ins = addressed(
            FitIns(ndarrays_to_parameters(arrays), header),
            self._settings,
            self._result["run"],
            site,
            **more,
        )
        return result_of(mailbox.send(node, ins, timeout, lambda seconds: None), timeout)

    def _checked(self, result: FitRes) -> tuple[Scored, int]:
        packet = decoded(
            "it", lambda: wire.unpack(parameters_to_ndarrays(result.parameters), result.metrics)
        )
        reply, kind = SiteCounts.of(packet), TASKS[self._settings.task].counts_type
        shapes = {name: np.zeros(shape) for name, shape in kind.shapes(len(self._classes)).items()}
        expected = {"by_image": shapes} | ({"by_group": shapes} if reply.by_group else {})
        check_arrays("array", wire.flatten(reply.sections), wire.flatten(expected))
        reply.check(Sender(len(self._classes), 0, None))
        if reply.on not in (NEW, UNUSED, VALIDATION):
            raise Refused("it does not say what it was scored on")
        counts = [kind.from_arrays(own) for own in (reply.by_image, reply.by_group) if own]
        negative = any((array < 0).any() for array in wire.flatten(reply.sections).values())
        if negative or not all(own.size and own.is_possible for own in counts):
            raise Refused("its counts are impossible")
        flags = (reply.unfamiliar[0], reply.unfamiliar[1]) if reply.unfamiliar else None
        return Scored(counts[0], counts[1] if counts[1:] else None, flags, reply.on), reply.left_out


def _as_sent(folder: RunFolder, sites: list[str], window: str) -> Settings:
    settings = stored_settings(read_mapping(folder.settings), folder.traits())
    if not settings.sites:
        raise ScopeError(
            f"{folder.path} is a simulation. Hand its export to the sites, which can then run "
            "`scope-flwr evaluate`."
        )
    everyone = "+".join(dict.fromkeys([*settings.site_names, *sites]))
    return settings.replace(sites=everyone, window=window).without_places()
