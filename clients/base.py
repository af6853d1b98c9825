"""What every method's client shares: a site's data and state, set-up, scoring and the close."""

import time
from abc import abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np
from flwr.client import NumPyClient
from flwr.common import NDArrays, Scalar

from scope_flwr import wire
from scope_flwr.algorithms import Arrays, centring, elma, familiarity, label_check
from scope_flwr.algorithms.layout import HEAD_BIAS, HEAD_WEIGHT, expert_layers
from scope_flwr.clients.reported import Reported, frozen_sums, with_own_means
from scope_flwr.config import Settings, method_of
from scope_flwr.errors import SharedError
from scope_flwr.metrics.scores import tally
from scope_flwr.models.products import roughly
from scope_flwr.privacy.ledger import Ledger
from scope_flwr.protocol import common
from scope_flwr.protocol.message import Exchange
from scope_flwr.store.model_file import TrainedModel, describe_model
from scope_flwr.store.site_state import SiteState
from scope_flwr.training.batches import Images
from scope_flwr.training.centring import SiteCentring
from scope_flwr.training.learner import shared_learner
from scope_flwr.wire import Packet, Step

Handler = Callable[[Step, Any, Any], None]  # it is given the request, and fills in the reply


@dataclass(frozen=True)
class Site:
    name: str
    classes: list[str]
    train: Images
    val: Images
    state: SiteState
    process_images: int  # the images that this process will train on in an epoch of every round
    groups: np.ndarray | None = None  # a number for each training image's group, if any has one
    ledger: Ledger | None = None  # a real site's, which outlasts the run
    fewest_a_class: int = 1  # the fewest images of a class that it reports on
    withholds: bool = False  # whether it keeps the statistics of its small classes to itself


class SiteClient(NumPyClient):
    """Built anew for each message, so whatever must last goes into `memory` or `site.state`."""

    training: ClassVar[Exchange] = common.TRAIN
    uploads_by_image: ClassVar[bool] = False  # which a site with min_class_images refuses

    def __init__(self, settings: Settings, site: Site, backbone: Any) -> None:
        self.settings, self.site, self.backbone = settings, site, backbone
        self.learner = shared_learner(settings, len(site.classes), backbone)
        self.network = self.learner.network
        self.private = method_of(settings).private  # the part that stays at the site
        self.memory: Arrays = {}  # a method's own, as of the last round that the server accepted
        self.centring: SiteCentring | None = None

    @abstractmethod
    def work(self, step: Step, request: Any, reply: Any) -> None:
        """Do an exchange of a round with the loaded model, and fill in the reply."""

    def handlers(self) -> dict[Exchange, Handler]:
        """The exchanges that this client knows. Any other goes to `work`."""
        return {
            common.CENSUS: self._take_census,
            common.COUNT: self._count_classes,
            common.HEAD: self._sum_features,
            self.training: self.in_round(self.work),
            common.SCORE: lambda step, request, reply: self._load_and_score(request, reply),
            common.ASSESS: self._assess,
            common.FINISH: self.finish,
        }

    def fit(
        self, parameters: NDArrays, config: dict[str, Scalar]
    ) -> tuple[NDArrays, int, dict[str, Scalar]]:
        request = wire.unpack(parameters, config)
        arrays, header = wire.pack(self.answer(Step(*request.fields["step"]), request))
        return arrays, len(self.site.train), header

    def answer(self, step: Step, request: Packet) -> Packet:
        known = {exchange.kind: (exchange, does) for exchange, does in self.handlers().items()}
        other = Exchange(step.kind, self.training.request, self.training.reply)
        exchange, handle = known.get(step.kind, (other, self.in_round(self.work)))
        stamp = {"site": self.site.name, "step": list(step)}
        stamp["fingerprint"] = self.backbone.fingerprint
        reply = exchange.reply.of(Packet(fields=stamp))
        asked = common.Request.of(request)
        self._reported = Reported(self.site, self.learner, asked, self.settings.secure_aggregation)
        with roughly():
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
        """Set every tensor, for the network still holds those of this process's last client."""
        names = self.network.part(self.private) if private_round else []
        kept = self.site.state.load(private_round) if names else {}
        start = self.network.start_at(self.site.name)
        self.network.load(start | shared | {name: kept[name] for name in names})

    def shared_arrays(self, sent: Arrays) -> Arrays:
        """What it uploads of the loaded model. With `elma_at=sites`, numbered as in `sent`."""
        arrays = self.network.arrays(self.network.besides(self.private))
        if not self.settings.matches_at_sites:
            return arrays
        layers = expert_layers(self.network.shared_slots)
        return elma.permute(arrays, layers, elma.match(self.network.start | sent, arrays, layers))

    def keep_private(self, number: int) -> None:
        if names := self.network.part(self.private):
            self.site.state.save(number, self.network.arrays(names))

    def score(self) -> np.ndarray:
        """The loaded model's tally on the validation images, as it will be used."""
        with self.network.with_trunk(self.settings.protocol != "unseen"):
            return self.score_as_loaded()

    def score_as_loaded(self) -> np.ndarray:
        return (self.centring or self.learner).score(self.site.val)

    def finish(self, step: Step, request: Any, reply: Any) -> None:
        """Keep the site's own model. It never leaves the site."""
        self.load(request.model, request.chosen)
        plain = self.settings.without_adaptation()
        description = describe_model(plain, self.site.classes, self.backbone)
        description = replace(description, lineage=common.Request.of(request).lineage)
        model = TrainedModel(self.network.arrays(), [])
        sums = self._measured(self.site.train, bool(self.centring), stays_here=True)
        if self.centring:
            model = model.shifted(sums["centred"]["shift"])
        model = model.assessed(sums)
        self.site.state.save_model(model, description)
        self.site.state.keep_only({request.chosen, request.trained}, step.round)

    def class_counts(self) -> np.ndarray:
        return self.learner.count(self.site.train).astype(np.float32)

    @contextmanager
    def timed(self, what: str, reply: Packet) -> Iterator[None]:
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
            # Should this round be repeated, it starts empty again
            state.save(trained, {})
        state.save(number, self.memory)

    def _take_census(self, step: Step, request: common.CensusRequest, reply: common.Census) -> None:
        reply.census = {"images": self._reported.for_census(request.shared_classes)}

    def _count_classes(self, step: Step, request: Packet, reply: common.ClassCounts) -> None:
        images, settings = self._reported.train, self.settings
        reply.counts = {"classes": self.learner.count(images).astype(np.float32)}
        if settings.centres or settings.checks_labels:
            sums = frozen_sums(self.learner, images)
            reply.features = _as_sent({"sums": sums["sums"]}) if settings.centres else {}
            reply.directions = (
                _as_sent(label_check.directions(sums)) if settings.checks_labels else {}
            )

    def _sum_features(
        self, step: Step, request: common.HeadRequest, reply: common.HeadSums
    ) -> None:
        self.load({}, 0)
        images, means = self._reported.train, request.centring.get("means")
        if not len(images):
            size, classes = self.network.width + 1, len(self.site.classes)
            reply.head = _as_sent(
                {"gram": np.zeros((size, size)), "cross": np.zeros((size, classes))}
            )
            return
        shift = (
            0 if means is None else centring.site_shift(frozen_sums(self.learner, images), means)
        )
        weights = np.array(request.class_weights)
        reply.head = _as_sent(self.learner.head_statistics(images, weights, shift))

    def _assess(self, step: Step, request: common.AssessRequest, reply: common.Assessment) -> None:
        self.load(request.model, request.chosen)
        with self.network.with_trunk(False):
            sums = self._measured(self._reported.train, request.wants_centre, stays_here=False)
        reply.sections |= {name: _as_sent(arrays) for name, arrays in sums.items()}
        if request.others and self.settings.estimates:
            reply.as_new = self._score_as_new(request.others).tolist()

    def _measured(self, images: Images, wants_centre: bool, stays_here: bool) -> dict[str, Arrays]:
        """The loaded model's sums, by the sections of an `Assessment`."""
        settings, site, sums = self.settings, self.site, {}
        features, labels = np.zeros((0, self.network.width), np.float32), images.labels
        if len(images) and (wants_centre or settings.flag_unfamiliar):
            features, labels = self.learner.sample(images, site.fewest_a_class)
        if wants_centre and self.centring:
            # This sum may lack sites of the census, so only the site's own images count here.
            kept = np.ones(len(labels), bool) if stays_here else self._reported.are_large(labels)
            if kept.any():
                sums["centred"] = self.centring.measure(features[kept], labels[kept])
            else:
                shapes = common.centred_shapes(len(site.classes), features.shape[1])
                sums["centred"] = {name: np.zeros(shape) for name, shape in shapes.items()}
        if settings.flag_unfamiliar:
            sums["familiar"] = familiarity.sums(features)
        if settings.calibrate:
            answers = (self.centring or self.learner).answers(site.val)
            sums["calibration"] = self.learner.task.calibration_sums(answers, site.val.labels)
        return sums

    def _score_as_new(self, others: Arrays) -> np.ndarray:
        """The other sites' closed-form head, which meets this one's images without their labels."""
        self.load({}, 0)
        with self.learner.as_at_setup():
            features = self.learner.features(self.site.train).cpu().numpy()
        weight, bias = others[HEAD_WEIGHT], others[HEAD_BIAS]
        if "means" in others:
            features -= centring.Centre(others["means"], others["variance"]).shift(features, weight)
        predicted = (features @ weight.T + bias).argmax(axis=1)
        return tally(self.site.train.labels, predicted, len(self.site.classes))


def _as_sent(arrays: Arrays) -> Arrays:
    return {name: array.astype(np.float32) for name, array in arrays.items()}
