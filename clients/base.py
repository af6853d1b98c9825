"""What every method's client shares: it finds a request's handler, and keeps the site's state."""

import time
from abc import abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np
from flwr.client import NumPyClient
from flwr.common import NDArrays, Scalar

from scope_flwr import wire
from scope_flwr.algorithms import Arrays, elma
from scope_flwr.clients.assessing import Assessor
from scope_flwr.clients.reported import Reported, as_sent, with_own_means
from scope_flwr.clients.setting_up import SettingUp
from scope_flwr.clients.site import Site
from scope_flwr.config import Settings, method_of
from scope_flwr.errors import SharedError
from scope_flwr.models.products import in_training_precision
from scope_flwr.protocol import common
from scope_flwr.protocol.message import Exchange
from scope_flwr.store.model_file import TrainedModel, describe_model
from scope_flwr.store.site_state import SiteState
from scope_flwr.training.centring import SiteCentring
from scope_flwr.training.learner import shared_learner
from scope_flwr.wire import Packet, Step

Handler = Callable[[Step, Any, Any], None]  # it is given the request, and fills in the reply


class SiteClient(NumPyClient):
    """Answers the server for one site.

    It is built anew for each message, so whatever must last goes into `memory` or `site.state`.

    Attributes:
        training: The types of a round's request and reply.
        uploads_by_image: Whether it uploads a row for each image, which a site's policy can refuse.
        private: The name of the network's part that stays at the site, if one does.
        memory: A method's own arrays, as of the last round that the server accepted.
        centring: Removes the site's shift from the features, if the run has site centring.
    """

    training: ClassVar[Exchange] = common.TRAIN
    uploads_by_image: ClassVar[bool] = False

    def __init__(self, settings: Settings, site: Site, backbone: Any) -> None:
        self.settings, self.site, self.backbone = settings, site, backbone
        self.learner = shared_learner(settings, len(site.classes), backbone)
        self.network = self.learner.network
        self.private = method_of(settings).private
        self.memory: Arrays = {}
        self.centring: SiteCentring | None = None

    @abstractmethod
    def work(self, step: Step, request: Any, reply: Any) -> None:
        """Do an exchange of a round with the loaded model, and fill in the reply."""

    def handlers(self) -> dict[Exchange, Handler]:
        """Return the function that answers each kind of exchange."""
        setting_up = SettingUp(self.learner, self._reported)
        return {
            common.CENSUS: setting_up.take_census,
            common.COUNT: setting_up.count_classes,
            common.HEAD: self._sum_features,
            self.training: self.in_round(self.work),
            common.SCORE: lambda step, request, reply: self._load_and_score(request, reply),
            common.ASSESS: self._assess,
            common.FINISH: self.finish,
        }

    def fit(
        self, parameters: NDArrays, config: dict[str, Scalar]
    ) -> tuple[NDArrays, int, dict[str, Scalar]]:
        """Answer any exchange: Flower delivers each as a `fit`."""
        request = wire.unpack(parameters, config)
        arrays, header = wire.pack(self.answer(Step(*request.fields["step"]), request))
        return arrays, len(self.site.train), header

    def answer(self, step: Step, request: Packet) -> Packet:
        """Return the reply to a request. A kind that `round_steps` has added goes to `work`."""
        asked = common.Request.of(request)
        self._reported = Reported(self.site, self.learner, asked, self.settings.secure_aggregation)
        by_kind = {one.kind: (one, handler) for one, handler in self.handlers().items()}
        exchange, handle = by_kind.get(step.kind, by_kind[wire.TRAIN])
        stamp = {"site": self.site.name, "step": list(step)}
        stamp["fingerprint"] = self.backbone.fingerprint
        reply = exchange.reply.of(Packet(fields=stamp))
        with in_training_precision():
            if asked.class_directions:
                self._reported.check_labels(asked.class_directions, asked.is_in_directions)
            if asked.centring:
                means = with_own_means(self.learner, self.site.train, asked.centring["means"])
                self.centring = SiteCentring(self.learner, self.site.train, means)
            handle(step, exchange.request.of(request), reply)
        self._reported.withhold_scores(reply)
        return reply

    def in_round(self, work: Handler) -> Handler:
        """Load the model and score it before `work`, and tidy the site's state after it."""

        def handle(step: Step, request: common.Request, reply: common.Answer) -> None:
            remembered = replace(self.site.state, folder=self.site.state.folder / "memory")
            with self.timed("total", reply):
                self._load_and_score(request, reply)
                if request.trained and remembered.folder.is_dir():
                    self.memory = remembered.load(request.trained)
                work(step, request, reply)
                if self.memory or remembered.folder.is_dir():
                    self._remember(remembered, request.trained, step.round)
                # The server has yet to accept this round, and to compare the one before.
                for state in (self.site.state, remembered):
                    state.keep_only({request.chosen, request.trained, step.round}, step.round)

        return handle

    def load(self, shared: Arrays, private_round: int) -> None:
        """Load the server's arrays, and the private part as of a round, where 0 is the start.

        Every tensor is set, for the network still holds those of this process's last client.
        """
        names = self.network.part(self.private) if private_round else []
        kept = self.site.state.load(private_round) if names else {}
        start = self.network.start_at(self.site.name)
        self.network.load(start | shared | {name: kept[name] for name in names})

    def shared_arrays(self, sent: Arrays) -> Arrays:
        """Return the arrays to upload. With `elma_at=sites`, experts are numbered as in `sent`."""
        arrays = self.network.arrays(self.network.besides(self.private))
        if not self.settings.matches_at_sites:
            return arrays
        layers = self.network.expert_layers
        return elma.permute(arrays, layers, elma.match(self.network.start | sent, arrays, layers))

    def keep_private(self, number: int) -> None:
        """Store the part of the loaded model that stays at the site, as of this round."""
        if names := self.network.part(self.private):
            self.site.state.save(number, self.network.arrays(names))

    def score(self) -> np.ndarray:
        """Return the loaded model's tally on the validation images, as it will be used."""
        with self.network.with_trunk(self.settings.protocol != "unseen"):
            return self.score_as_loaded()

    def score_as_loaded(self) -> np.ndarray:
        """Return the tally on the validation images of the model with its private part."""
        return (self.centring or self.learner).score(self.site.val)

    def finish(self, step: Step, request: Any, reply: Any) -> None:
        """Keep the site's own model. It never leaves the site."""
        self.load(request.model, request.chosen)
        plain = self.settings.without_adaptation()
        description = describe_model(plain, self.site.classes, self.backbone)
        description = replace(description, lineage=common.Request.of(request).lineage)
        model = TrainedModel(self.network.arrays(), [])
        assessor = Assessor(self.site, self.learner, self.centring, step.round)
        sums = assessor.measure(bool(self.centring), None)
        if self.centring:
            model = model.shifted(sums["centred"]["shift"])
        model = model.assessed(sums)
        self.site.state.save_model(model, description)
        self.site.state.keep_only({request.chosen, request.trained}, step.round)

    @contextmanager
    def timed(self, what: str, reply: Packet) -> Iterator[None]:
        """Note in the reply, under the name `what`, the seconds that the block took."""
        started = time.perf_counter()
        yield
        reply.fields.setdefault("seconds", {})[what] = round(time.perf_counter() - started, 3)

    def _load_and_score(self, request: common.Request, reply: common.Answer) -> None:
        self.load(request.scored or request.model, request.trained)
        if request.score:
            reply.incoming = self.score().tolist()
        if request.scored:
            self.load(request.model, request.trained)

    def _remember(self, state: SiteState, trained: int, number: int) -> None:
        if not all(isinstance(array, np.ndarray) for array in self.memory.values()):
            raise SharedError("A client's memory must map names to NumPy arrays.")
        if not state.folder.is_dir():
            self.site.state.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            # Should this round be repeated, it starts empty again.
            state.save(trained, {})
        state.save(number, self.memory)

    def _sum_features(self, step: Step, request: common.HeadRequest, reply: Any) -> None:
        self.load({}, 0)
        SettingUp(self.learner, self._reported).sum_features(request, reply)

    def _assess(self, step: Step, request: common.AssessRequest, reply: common.Assessment) -> None:
        assessor = Assessor(self.site, self.learner, self.centring, step.round)
        self.load(request.model, request.chosen)
        with self.network.with_trunk(False):
            sums = assessor.measure(request.wants_centre, self._reported)
        reply.sections |= {name: as_sent(arrays) for name, arrays in sums.items()}
        if request.others and self.settings.estimates:
            self.load({}, 0)
            reply.as_new = assessor.score_as_new(request.others).tolist()
