"""The client's half of DRIFT for any torch model. Features are {name: batch × width}."""

from collections import defaultdict
from collections.abc import Iterable, Mapping

import torch
from torch import Tensor

from scope_flwr.algorithms import Arrays
from scope_flwr.errors import ScopeError, suggest
from scope_flwr.training import moments

Features = Mapping[str, Tensor]


def drift_loss(
    features: Features,
    targets: Mapping[str, Arrays],
    *,
    lambda_mean: float = 0.5,
    lambda_var: float = 0.5,
    scale_free: bool = True,
) -> Tensor:
    """How far a batch's moments are from the targets; zero when there are no targets.

    Every named feature counts alike, whatever its width. The published loss is
    `lambda_mean=5, lambda_var=5, scale_free=False`.
    """
    _check(features)
    if not (lambda_mean >= 0 and lambda_var >= 0):
        raise ScopeError("lambda_mean and lambda_var must be 0 or more.")
    losses = []
    for name in sorted(targets):
        if name not in features:
            raise ScopeError(f"The server has a target for '{name}'. {suggest(name, features)}")
        # Squares of half-precision features overflow.
        batch = features[name].to(torch.promote_types(features[name].dtype, torch.float32))
        mean, var = (batch.new_tensor(targets[name][part]) for part in ("mean", "var"))
        if batch.shape[1:] != mean.shape:
            raise ScopeError(f"'{name}' is {batch.shape[1]} wide, but its target {len(mean)}.")
        losses.append(
            moments.drift_loss(
                batch[None], mean[None], var[None], lambda_mean, lambda_var, scale_free
            )
        )
    if not losses:
        return torch.zeros((), device=next(iter(features.values())).device)
    return torch.stack(losses).mean()


@torch.no_grad()
def collect_moments(batches: Iterable[Features]) -> dict[str, Arrays]:
    """Return {name: {"mean", "var"}} over all the batches. A generator runs without gradients."""
    totals: defaultdict[str, moments.Moments] = defaultdict(moments.Moments)
    widths: dict[str, int] = {}
    for features in batches:
        _check(features)
        batch_widths = {name: batch.shape[1] for name, batch in features.items()}
        if widths and batch_widths != widths:
            raise ScopeError(f"One batch has the features {widths}, and another {batch_widths}.")
        widths = batch_widths
        for name, batch in features.items():
            totals[name].add(batch[None])
    if not totals:
        raise ScopeError("There are no batches to collect moments from.")
    return {
        name: {part: rows[0] for part, rows in total.arrays().items()}
        for name, total in totals.items()
    }


def _check(features: Features) -> None:
    if not isinstance(features, Mapping) or not features:
        raise ScopeError("Features must be a dict from a name to a batch × width tensor.")
    for name, batch in features.items():
        if not isinstance(batch, Tensor) or batch.ndim != 2 or not len(batch):
            given = tuple(batch.shape) if isinstance(batch, Tensor) else type(batch).__name__
            raise ScopeError(
                f"The feature '{name}' must be a batch × width tensor, not {given}. "
                "Pool over tokens or pixels first."
            )
