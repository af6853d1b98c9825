"""The client of a run with dp_epsilon. conf/privacy.yaml says which clients it stands in for."""

import functools
from typing import Any

import numpy as np
import torch

from scope_flwr import activity
from scope_flwr.clients.base import Handler, SiteClient
from scope_flwr.data.options import ReadingOptions
from scope_flwr.errors import SharedError
from scope_flwr.privacy import accounting, head, units
from scope_flwr.privacy.ledger import Ledger
from scope_flwr.protocol import private
from scope_flwr.protocol.common import Request
from scope_flwr.protocol.message import Exchange
from scope_flwr.training.private import PrivateTraining, head_chunks
from scope_flwr.wire import Packet, Step


class PrivateClient(SiteClient):
    """Sends only noisy sums and what DP-SGD has trained, and charges each to the ledger."""

    training = private.TRAIN

    def handlers(self) -> dict[Exchange, Handler]:
        return {
            private.HEAD: self._release_sums,
            private.TRAIN: self.in_round(self.work),
            private.FINISH: self.finish,
        }

    def answer(self, step: Step, request: Packet) -> Packet:
        asked = Request.of(request)
        if asked.score or asked.centring or step.kind not in (e.kind for e in self.handlers()):
            raise SharedError("With dp_epsilon it sends only noisy sums and what DP-SGD trained.")
        with activity.doing("working privately", private=True):
            reply = private.Spent.of(super().answer(step, request))
        reply.seconds = None  # they grow with the number of images that were drawn
        releases = self._ledger.releases(self.site.state.run)
        reply.epsilon = accounting.epsilon(releases, self.settings.dp_delta)
        reply.delta = self.settings.dp_delta
        reply.unit = units.Unit.of(self.site.groups, self._ledger.form).kind
        return reply

    def work(self, step: Step, request: private.PrivateRequest, reply: Any) -> None:
        release = self._charged(step, self._plan.round)
        counts = np.array(request.class_counts or [0] * len(self.site.classes))
        prior = np.log1p(counts.clip(min=0) * self.settings.balanced_loss)
        log_prior = torch.tensor(prior, dtype=torch.float32, device=self.learner.device)
        training = PrivateTraining(self.learner, self.site.train, self._units, log_prior)
        training.train(release, step.round)
        if self.site.ledger:  # nobody watches a simulated site's clock
            training.even_out(release)
        self.keep_private(step.round)
        reply.model = self.shared_arrays(request.model)

    def _release_sums(self, step: Step, request: Request, reply: private.NoisySums) -> None:
        release = self._charged(step, self._plan.head)
        self.load({}, 0)
        chunks = functools.partial(head_chunks, self.learner, self.site.train, self._units)
        reply.head = head.release(chunks, len(self._units), len(self.site.classes), release.noise)

    def _charged(self, step: Step, release: accounting.Release | None) -> accounting.Release:
        settings = self.settings
        if release is None or settings.dp_epsilon is None:
            raise SharedError("This run's privacy budget has no part for this request.")
        limit = (settings.dp_epsilon, settings.dp_delta)
        self._ledger.charge(self.site.state.run, step, release, self.site.groups, *limit)
        return release

    @property
    def _ledger(self) -> Ledger:
        return self.site.ledger or Ledger(
            self.site.state.folder, form=ReadingOptions.of(self.settings)
        )

    @property
    def _plan(self) -> accounting.ReleasePlan:
        return accounting.plan(self.settings, len(self._units))

    @functools.cached_property
    def _units(self) -> list[np.ndarray]:
        return units.members(self.site.groups, len(self.site.train))
