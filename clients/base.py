"""What every method's client shares: a site's data and state, set-up, scoring and the close."""

import time
from abc import abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
from flwr.client import NumPyClient
from flwr.common import NDArrays, Scalar

from scope_flwr import wire
from scope_flwr.algorithms import Arrays
from scope_flwr.config import Settings
from scope_flwr.runs.model_file import TrainedModel, describe_model
from scope_flwr.runs.site_state import SiteState
from scope_flwr.training.batches import Images
from scope_flwr.wire import Packet, Step


@dataclass(frozen=True)
class Site:
    name: str
    classes: list[str]
    train: Images
    val: Images
    state: SiteState
    process_images: int  # the images that this process will train on in an epoch of every round


class SiteClient(NumPyClient):
    """Built anew for each message, so whatever must last goes into `site.state`."""

    def __init__(self, settings: Settings, site: Site, backbone: Any) -> None:
        self.settings, self.site, self.backbone = settings, site, backbone

    @abstractmethod
    def load(self, shared: Arrays, private_round: int) -> None:
        """Set every tensor, for the model still holds those of this process's last client."""

    @abstractmethod
    def score(self) -> np.ndarray:
        """The loaded model's tally on the validation images."""

    @abstractmethod
    def work(self, step: Step, request: Packet, reply: Packet) -> None:
        """Do an exchange of a round with the loaded model, and fill in the reply."""

    @abstractmethod
    def own_model(self) -> Arrays:
        """The whole of the loaded model."""

    @abstractmethod
    def head_statistics(self, class_weights: np.ndarray) -> Arrays:
        """The sums for the closed-form head."""

    def fit(
        self, parameters: NDArrays, config: dict[str, Scalar]
    ) -> tuple[NDArrays, int, dict[str, Scalar]]:
        request = wire.unpack(parameters, config)
        arrays, header = wire.pack(self.answer(Step(*request.fields["step"]), request))
        return arrays, len(self.site.train), header

    def answer(self, step: Step, request: Packet) -> Packet:
        site, asked = self.site, request.fields
        stamp = {"site": site.name, "step": list(step), "fingerprint": self.backbone.fingerprint}
        reply = Packet(fields=stamp)
        shared = request.sections.get("model", {})
        if step.kind == wire.COUNT:
            reply.sections["counts"] = {"classes": self.class_counts().astype(np.float32)}
        elif step.kind == wire.HEAD:
            sums = self.head_statistics(np.array(asked["class_weights"]))
            reply.sections["head"] = {name: sums[name].astype(np.float32) for name in sums}
        elif step.kind == wire.FINISH:
            self.load(shared, asked["chosen"])
            self.finish(request, reply)
            site.state.keep_only({asked["chosen"], asked["trained"]}, step.round)
        else:
            with self.timed("total", reply):
                # In a chain of sites, the model to score is not the one to train.
                self.load(request.sections.get("scored", shared), asked["trained"])
                if asked["score"]:
                    reply.fields["incoming"] = self.score().tolist()
                if "scored" in request.sections:
                    self.load(shared, asked["trained"])
                if step.kind != wire.SCORE:
                    self.work(step, request, reply)
                    # The server has yet to accept this round, and to compare the one before.
                    site.state.keep_only(
                        {asked["chosen"], asked["trained"], step.round}, step.round
                    )
        return reply

    def finish(self, request: Packet, reply: Packet) -> None:
        """Keep the site's own model. It never leaves the site."""
        at_home = self.settings.without_adaptation()
        description = describe_model(at_home, self.site.classes, self.backbone)
        self.site.state.save_model(TrainedModel(self.own_model(), []), description)

    def class_counts(self) -> np.ndarray:
        return np.bincount(self.site.train.labels, minlength=len(self.site.classes))

    @contextmanager
    def timed(self, what: str, reply: Packet) -> Iterator[None]:
        started = time.perf_counter()
        yield
        reply.fields.setdefault("seconds", {})[what] = round(time.perf_counter() - started, 3)
