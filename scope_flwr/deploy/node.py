"""A real node's side of an exchange.

The node config alone names its files and sets its policy. The server hears only the cause of an
error, and the site's log has the rest. Every reply is in the audit log before it leaves.
"""

import json
import traceback
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from flwr.common import (
    Code,
    FitIns,
    FitRes,
    Parameters,
    Status,
    ndarrays_to_parameters,
    parameters_to_ndarrays,
)

import scope_flwr
from scope_flwr import activity, wire
from scope_flwr.deploy import logs, notices
from scope_flwr.deploy.bundles import Bundle
from scope_flwr.deploy.node_config import NodeConfig
from scope_flwr.deploy.policy import (
    check_evaluation,
    check_model,
    check_new_private_run,
    check_step,
    check_training,
)
from scope_flwr.deploy.site_run import SiteRun
from scope_flwr.deploy.site_settings import site_settings
from scope_flwr.errors import ScopeError, SharedError, reported_as
from scope_flwr.federation import secure_node
from scope_flwr.federation.site_client import fit
from scope_flwr.flower.messages import failure
from scope_flwr.privacy import accounting
from scope_flwr.privacy.identity import Identity
from scope_flwr.privacy.ledger import Ledger
from scope_flwr.privacy.site_sum import SiteSum
from scope_flwr.protocol import secure
from scope_flwr.protocol.evaluation import CENSUS, GREETING, EvaluationRequest
from scope_flwr.store.site_state import SiteState
from scope_flwr.wire import Packet, Step
from scope_flwr.wrapping import say

if TYPE_CHECKING:
    from scope_flwr.deploy.site_data import SiteData

LOG_NAME = "site.log"
NOT_OURS = "It runs only the scope-flwr that it has installed, and this is no request of that."


def answer(ins: FitIns, node_config: Mapping[str, Any]) -> FitRes:
    """Answer a request on a node that has no bundle, given its node config as a mapping."""
    try:
        config = NodeConfig.of(node_config, Path.cwd())
    except ScopeError as error:
        return failure(str(error), str(node_config.get("name", "")))
    return answer_as(ins, config, None)


def answer_as(ins: FitIns, config: NodeConfig, bundle: Bundle | None) -> FitRes:
    """Answer a request as the site that `config` describes, and record that in its audit log.

    Any error becomes a refusal that names no file. The `bundle` has the keys for secure sums.
    """
    about: dict[str, Any] = {}  # for the audit log
    try:
        with reported_as("It failed"):
            Path(config.state).mkdir(mode=0o700, parents=True, exist_ok=True)
            result = _Request(ins, config, bundle, about).answer()
            logs.audit(Path(config.state), about, result)
    except SharedError as error:
        result = failure(str(error), config.name)
        with suppress(OSError):
            log(config, traceback.format_exc(), echo=False)
        try:
            logs.audit(Path(config.state), about, result)
        except OSError as cause:
            result = failure(f"It cannot write its audit log ({cause.strerror}).", config.name)
        path = Path(config.state, LOG_NAME)
        say(f"{config.name} refused: {error} ({path})", path, stderr=True)
    return result


class _Request:
    """One request. Building it checks the settings and the site's policy, and reads no image.

    It fills `about` with what the audit log is to say of the request.
    """

    def __init__(
        self, ins: FitIns, config: NodeConfig, bundle: Bundle | None, about: dict[str, Any]
    ) -> None:
        if not {"address", "fields"} <= ins.config.keys():
            raise SharedError(NOT_OURS)
        address = json.loads(str(ins.config["address"]))
        self._ins, self._config, self._bundle, self._about = ins, config, bundle, about
        self._fields = json.loads(str(ins.config["fields"]))
        self._step, self._classes = Step(*self._fields["step"]), address.get("classes", [])
        self._run = SiteRun(Path(config.state), address["run"])
        about |= {"run": self._run.run, "exchange": self._step.kind, "round": self._step.round}
        if address.get("version") != scope_flwr.__version__:
            raise SharedError(
                f"It runs scope-flwr {scope_flwr.__version__}, and the server does not."
            )
        self._settings = site_settings(address["settings"], config, self._run)
        about["method"] = self._settings.method
        check_model(config, self._settings, str(address["settings"]["model"]))
        if self._step.kind == wire.EVALUATE:
            check_evaluation(config, self._settings)
        else:
            check_training(config, self._settings)
            check_step(self._settings, self._step)
            if not self._run.has_joined:
                check_new_private_run(config, self._settings)
        form = replace(config.form, group_pattern=self._settings.group_pattern)
        self._ledger = Ledger(Path(config.state), config.privacy_budget, config.privacy_delta, form)

    def answer(self) -> FitRes:
        step, run, settings = self._step, self._run, self._settings
        stage = f"round {step.round}" if step.kind == wire.TRAIN else step.kind
        with run.locked(settings.round_timeout), activity.doing(stage):
            run.check_settings(settings, but=("sites",) if step.kind == wire.EVALUATE else ())
            if step.kind == wire.EVALUATE:
                return self._evaluate()
            if step.kind == wire.HELLO:
                return self._join()
            if step.kind == wire.NOTICE:
                log(self._config, notices.as_shown(self._fields.get("text")))
                return _result(Packet())
            return self._masked(self._reply) if settings.secure_aggregation else self._reply()

    def _masked(self, work: Callable[[], FitRes]) -> FitRes:
        """Do this request's stage of a secure sum."""
        # Flower's own node has no bundle. It runs any app, so a list of peers would guard nothing.
        strict = self._config.require_secure_aggregation
        identity = self._bundle.identity(strict) if self._bundle else Identity()
        site_sum = SiteSum(self._run.folder, self._run.run, self._config.name, identity)
        return secure_node.answer(self._ins, self._settings, site_sum, work)

    def _join(self) -> FitRes:
        config, settings = self._config, self._settings
        data, fingerprint = self._loaded(afresh=True)
        lines = [f"joining run {self._run.run}", *data.dataset.catalog.notes, *data.warnings]
        log(config, "\n".join(lines), echo=False)
        if self._withholds and (words := data.small_classes_note()):
            log(config, words)
        # The server answers a range that it has yet to hear of with one for all the sites.
        is_settled = data.dataset.window == settings.window
        if not is_settled and settings.dp_epsilon:
            raise SharedError(
                "Its images have more than 8 bits, and with dp_epsilon their range is not fitted "
                "to them. Give window=LOW..HIGH."
            )
        if settings.dp_epsilon:
            units = len(data.split.train) if data.groups is None else len(set(data.groups.tolist()))
            self._ledger.check_unit(data.groups)
            self._ledger.check_room(self._run.run, accounting.plan(settings, units).releases)
        # The server answers this likewise, with a number of views for all the sites.
        has_new_scans = bool(data.dataset.views) and not settings.views
        # A wrong backbone is for the server to name, and must not bind the site to it.
        if fingerprint == self._fields["fingerprint"] and is_settled and not has_new_scans:
            self._run.check_same(config.name, settings, data.dataset.fingerprint, fingerprint)
        hello: dict[str, Any] = {
            "site": config.name,
            "classes": data.classes,
            "fingerprint": fingerprint,
        }
        hello |= {"val": len(data.split.val), "consent": config.release_private_trunk}
        hello |= {} if is_settled else {"window": data.dataset.window}
        hello |= {"scans": True} if has_new_scans else {}
        _, header = wire.pack(Packet(fields=hello | {"fewest": config.min_class_images}))
        return FitRes(Status(Code.OK, ""), Parameters([], ""), len(data.split.train), header)

    def _evaluate(self) -> FitRes:
        from scope_flwr.deploy.site_evaluation import SiteEvaluator

        config, ins, step = self._config, self._ins, self._step
        if step == GREETING:
            return _result(Packet(), site=config.name, shares=config.shares_scores)
        is_summed = secure.KEY in ins.config

        def work() -> FitRes:
            request = wire.unpack(parameters_to_ndarrays(ins.parameters), ins.config)
            about = (config, self._settings, self._run, self._classes)
            evaluator = SiteEvaluator(EvaluationRequest.of(request), *about)
            if step == CENSUS and is_summed:
                reply = evaluator.census()
            else:
                reply = evaluator.score(is_summed)
                log(config, f"evaluated. For its own scores: scope-flwr report {evaluator.folder}")
            return _result(Packet(reply.sections, {"site": config.name, "step": step}))

        return self._masked(work) if is_summed else work()

    def _reply(self) -> FitRes:
        """Return the unmasked reply. A repeated request gets the stored one, with its noise."""
        step, run, config = self._step, self._run, self._config
        if result := run.earlier_reply(self._ins, self._settings):
            log(config, f"round {step.round}: {step.kind} was asked again, and is not repeated")
        elif step.kind == wire.FINISH:
            result = self._work()
            run.close()
            log(config, f"finished: this site's model is in {run.folder}")
        else:
            run.keep_reply(self._ins, self._settings, result := self._work())
            log(config, f"round {step.round}: {step.kind} done")
        self._settle()
        return result

    def _settle(self) -> None:
        if self._settings.dp_epsilon:
            self._about["charged"] = self._ledger.mark_sent(self._run.run, self._step)
            self._about["epsilon_of_all_runs"] = self._ledger.spent()

    def _work(self) -> FitRes:
        from scope_flwr.clients.site import Site
        from scope_flwr.federation.upload_check import checked

        config, run, classes = self._config, self._run, self._classes
        data, fingerprint = self._loaded(afresh=False)
        run.check_same(config.name, self._settings, data.dataset.fingerprint, fingerprint)
        train, val = (
            data.images(indices, classes) for indices in (data.split.train, data.split.val)
        )
        state = SiteState(run.folder, run.run, config.name)
        rules = (data.groups, self._ledger, config.min_class_images, self._withholds)
        site = Site(config.name, classes, train, val, state, len(train), *rules)
        try:
            return checked(self._settings, site, self._ins, fit(self._settings, site, self._ins))
        except Exception:
            self._settle()  # that the work failed can tell of the images too
            raise

    @property
    def _withholds(self) -> bool:
        """Whether it keeps small classes' statistics back. With noise there is no need to."""
        is_labelled = self._settings.protocol != "unlabelled"
        return is_labelled and not (self._config.report_small_classes or self._settings.dp_epsilon)

    def _loaded(self, afresh: bool) -> "tuple[SiteData, str]":
        """Return the site's images, and the backbone's fingerprint."""
        from scope_flwr.deploy.site_data import kept_site_data
        from scope_flwr.training.runtime import backbone_of

        with activity.doing("reading its images"):
            data = kept_site_data(self._config, self._settings, len(self._classes), afresh)
        with reported_as("It cannot load the backbone; its node config's `model` can name a copy"):
            return data, backbone_of(self._settings).fingerprint


def _result(packet: Packet, **more: Any) -> FitRes:
    arrays, header = wire.pack(packet)
    return FitRes(Status(Code.OK, ""), ndarrays_to_parameters(arrays), 0, header | more)


def log(config: NodeConfig, text: str, echo: bool = True) -> None:
    """Write to the site's log, and with `echo` to its terminal too."""
    logs.log_line(Path(config.state, LOG_NAME), text)
    if echo:
        say(f"{config.name}: {text}")
