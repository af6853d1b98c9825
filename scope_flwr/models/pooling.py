"""Join the features of a scan's views into one vector."""

import torch
from torch import Tensor, nn


class ViewPooling(nn.Module):
    """A weighted mean over the views, z = Σ_v a_v h_v.

    Without attention every view weighs the same, and there is nothing to train. With it,
    a = softmax_v(w · h_v). The vector w starts at zero, so a model starts as the mean, for which
    its closed-form head was solved.
    """

    def __init__(self, width: int, has_attention: bool) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(width)) if has_attention else None

    def shares(self, features: Tensor) -> Tensor:
        """Turn batch × views × width features into batch × views weights that add up to 1."""
        if self.weight is None:
            return torch.full_like(features[..., 0], 1 / features.shape[1])
        return (features * self.weight).sum(dim=2).softmax(dim=1)

    def forward(self, features: Tensor) -> Tensor:
        return (self.shares(features)[..., None] * features).sum(dim=1)
