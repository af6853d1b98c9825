"""LoRA (Hu et al., 2021): the baseline that a user would try in place of the experts."""

import torch
from torch import Tensor, nn


class LoraLinear(nn.Module):
    """frozen(x) + scale · x A B. It has `AdaptedLinear`'s switches, but no router and no load."""

    def __init__(self, frozen: nn.Linear, a: Tensor, b: Tensor, scale: float) -> None:
        super().__init__()
        self.frozen, self.scale = frozen, scale
        self.a, self.b = nn.Parameter(a), nn.Parameter(b)
        self.skipped = self.watched = False

    @property
    def is_idle(self) -> bool:
        return self.skipped or not self.b.any()

    def forward(self, x: Tensor) -> Tensor:
        if self.skipped:
            return self.frozen(x)
        tokens = x.flatten(0, -2)
        out = torch.addmm(self.frozen(tokens), tokens @ self.a, self.b, alpha=self.scale)
        return out.unflatten(0, x.shape[:-1])

    def take_load(self) -> None:
        return None
