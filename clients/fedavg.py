"""FedAvg's client (McMahan et al., 2017). It keeps the part that its method calls private.

It also serves FedBN, FedPer, Vanilla-T, local training, Arith, Fish and TransFed.
"""

import functools
from typing import Any

from torch import Tensor

from scope_flwr import wire
from scope_flwr.clients.base import SiteClient
from scope_flwr.config.groups.model import solves_own_head
from scope_flwr.errors import SharedError
from scope_flwr.models.encoding import Encoding
from scope_flwr.protocol.common import TrainRequest, Update
from scope_flwr.training import loop
from scope_flwr.training.course import RoundSchedule, epoch_by_epoch, one_span, planned
from scope_flwr.training.learner import Losses
from scope_flwr.training.step import Batch, BatchLosses, FastPath
from scope_flwr.wire import Step


class FedAvgClient(SiteClient):
    """Trains the model that it is sent, and uploads the part that is not private.

    A method changes the loss through `further_losses` or `losses`, which docs/adding-a-method.md
    describes.
    """

    seen: loop.Seen  # in the last epoch of `train`

    def work(self, step: Step, request: Any, reply: Any) -> None:
        if self.private == "all" and not request.trained and solves_own_head(self.settings):
            self.network.load(self.learner.solved_head(self.site.train))
        self.train(step, request, reply)
        reply.model = self.shared_arrays(request.model)
        self.keep_private(step.round)

    def train(self, step: Step, request: TrainRequest, reply: Update) -> None:
        """Train the loaded model on `objective`."""
        settings, site = self.settings, self.site
        course = self._course(step, request)
        passes = sum(span.batches.size for span in course.spans) / len(site.train)
        fast = FastPath.of(self.learner, round(site.process_images * passes * settings.comm))
        with self.timed("training", reply):
            self.seen = loop.train(self.learner, site.train, [self.objective], course, fast)
        reply.losses = self.seen.losses
        if self.seen.served is not None:
            shares = (self.seen.served / self.seen.served.sum(dim=1, keepdim=True)).double()
            names = [slot.name for slot in self.network.shared_slots]
            reply.expert_use = dict(zip(names, shares.round(decimals=4).tolist(), strict=True))

    def objective(self, batch: Batch) -> BatchLosses:
        """Return the named terms of one batch's loss. The step minimises their sum."""
        encoding = self.learner.encode(batch.pixels)
        encoding = encoding._replace(features=self.centred(encoding.features, batch.labels))
        losses = self.losses(encoding, batch.labels)
        further = self.further_losses(encoding.features, batch.labels)
        if not isinstance(further, dict):
            raise SharedError('further_losses must return named terms, as in {"mine": loss}.')
        added = {name: losses[name] + further[name] for name in losses.keys() & further}
        return BatchLosses(losses | further | added, encoding)

    def centred(self, features: Tensor, labels: Tensor) -> Tensor:
        """Return a batch's features, less this site's shift if the run has site centring."""
        return self.centring.in_batch(features, labels) if self.centring else features

    def losses(self, encoding: Encoding, labels: Tensor) -> Losses:
        """Return the cross-entropy and, where there are experts, the balance of their load."""
        return self.learner.supervised(encoding, labels, self.log_prior)

    def further_losses(self, features: Tensor, labels: Tensor) -> Losses:
        """Return the named terms that a method adds, each a tensor of one number.

        `features` is batch × width and already centred, and `labels` has the batch's labels.
        """
        return {}

    @functools.cached_property
    def log_prior(self) -> Tensor:
        """What the balanced loss adds to each class's logit at this site."""
        return self.learner.log_prior(self.site.train, evened=self.settings.plans_steps)

    def _course(self, step: Step, request: TrainRequest) -> RoundSchedule:
        settings, images = self.settings, len(self.site.train)
        usual = step == Step(wire.TRAIN, step.round) and not (request.steps or request.progress)
        if usual and settings.traits.model == "adapters" and not settings.plans_steps:
            return epoch_by_epoch(images, settings, step.round, self.site.name)
        start, end = request.progress or (n / settings.comm for n in (step.round - 1, step.round))
        name = (*step, self.site.name)
        steps = request.steps or settings.round_steps(images, len(self.site.classes))
        if settings.plans_steps:
            return planned(self.site.train.labels, settings, steps, (start, end), name)
        return one_span(images, settings, 1, steps, (start, end), name)
