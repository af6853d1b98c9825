"""SCOPE's client. It owns the images and the private trunk.

From "SCOPE: Shared Content Orchestration of Parameter-Efficient Experts for Federated Domain
Generalization". docs/scope.md has the formulas.
"""

import torch
from torch import Tensor

from scope_flwr.clients.base import Handler
from scope_flwr.clients.fedavg import FedAvgClient
from scope_flwr.errors import SharedError
from scope_flwr.models.encoding import Encoding
from scope_flwr.protocol import scope
from scope_flwr.protocol.message import Exchange
from scope_flwr.training.learner import Losses
from scope_flwr.training.moments import drift_loss
from scope_flwr.wire import Step


class ScopeClient(FedAvgClient):
    """Trains with DRIFT's pull, keeps its trunk, and uploads shared arrays and moments."""

    training = scope.TRAIN

    def work(self, step: Step, request: scope.ScopeRequest, reply: scope.ScopeUpdate) -> None:
        # 1. The shared parameters are loaded over this site's trunk. From round 2, targets come.
        device = self.learner.device
        self.targets = {k: torch.tensor(v, device=device) for k, v in request.targets.items()}

        # 2. Train the private adapters, the shared adapters and the head.
        self.train(step, request, reply)
        self.keep_private(step.round)

        # 3. Upload the shared parameters, each shared block's moments, and a score for ELMA.
        reply.model = self.shared_arrays(request.model)
        if not request.skips_own_score:
            reply.local = self.score_as_loaded().tolist()
        if self.settings.shares_moments and self.settings.moments == "exact":
            reply.moments = self.learner.moments(self.site.train)
        elif self.settings.shares_moments:
            reply.moments = self.seen.moments.arrays()

    def losses(self, encoding: Encoding, labels: Tensor) -> Losses:
        """L = CE + λ_aux L_aux + L_DRIFT."""
        settings, drift = self.settings, encoding.features.new_zeros(())
        if self.targets and encoding.blocks is not None:
            drift = drift_loss(
                encoding.blocks,
                self.targets["mean"],
                self.targets["var"],
                settings.drift_lambda_mean,
                settings.drift_lambda_var,
                scale_free=settings.drift_form == "scale_free",
            )
        return super().losses(encoding, labels) | {"drift": drift}

    def handlers(self) -> dict[Exchange, Handler]:
        return super().handlers() | {scope.FINISH: self._finish_and_release}

    def _finish_and_release(
        self, step: Step, request: scope.ReleaseRequest, reply: scope.Trunk
    ) -> None:
        """The trunk leaves only for ttablend_target=both, and only with this site's consent."""
        self.finish(step, request, reply)
        if request.release:
            if not self.settings.release_private_trunk:
                raise SharedError("This site has not consented to release its private trunk.")
            reply.private = self.network.arrays(self.network.part(self.private))
