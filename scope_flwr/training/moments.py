"""The client's half of DRIFT: its moments and its loss. Features are blocks × batch × width."""

import torch
from torch import Tensor

from scope_flwr.algorithms import Arrays


class Moments:
    """The mean and the population variance of features that arrive batch by batch."""

    def __init__(self) -> None:
        self._count = 0
        self._sums: Tensor | None = None

    def add(self, features: Tensor) -> None:
        """Add a batch of features, as blocks × batch × width."""
        exact = features.detach().double()  # E[x²] − E[x]² cancels badly in float32
        sums = torch.stack([exact.sum(dim=1), exact.square().sum(dim=1)])
        self._sums = sums if self._sums is None else self._sums + sums
        self._count += features.shape[1]

    def arrays(self) -> Arrays:
        """Return "mean" and "var", each as blocks × width."""
        assert self._sums is not None, "no features were added"
        mean, square = self._sums / self._count
        var = (square - mean.square()).clamp_min(0)
        return {"mean": mean.float().cpu().numpy(), "var": var.float().cpu().numpy()}


def drift_loss(
    features: Tensor,
    mean: Tensor,
    var: Tensor,
    lambda_mean: float,
    lambda_var: float,
    scale_free: bool,
) -> Tensor:
    """The mean over blocks and features of λ_mean (μ̂ − μ)² + λ_var (σ̂² − σ²)².

    The scale-free form compares σ̂ with σ, and divides each block by its mean target variance.
    A batch of one has no variance term.
    """
    loss = lambda_mean * (features.mean(dim=1) - mean).square()
    if features.shape[1] > 1:
        spread = features.var(dim=1)
        # The small constant keeps the root's slope finite when a batch has no spread.
        gap = (spread + 1e-12).sqrt() - var.sqrt() if scale_free else spread - var
        loss = loss + lambda_var * gap.square()
    if scale_free:
        loss = loss / var.mean(dim=1, keepdim=True).clamp_min(1e-6)
    return loss.mean()
