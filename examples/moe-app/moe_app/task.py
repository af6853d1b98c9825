"""The model, made-up data and local training: the same for both of Flower's APIs."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from scope_flwr.clients import collect_moments, drift_loss, drift_targets, reply_fields
from scope_flwr.strategies import ExpertLayer, check_expert_layers

EXPERT_LAYERS = [
    ExpertLayer(
        "moe",
        signatures="gate.weight",
        axes={"gate.weight": 0, "gate.bias": 0},
        per_expert=["experts.{}"],
    )
]
DRIFT_FEATURES = {"stem": 16, "moe": 12}


class Net(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.stem = nn.Linear(8, 16)
        self.gate = nn.Linear(16, 4)
        self.experts = nn.ModuleList(nn.Sequential(nn.Linear(16, 12), nn.GELU()) for _ in range(4))
        self.head = nn.Linear(12, 3)

    def forward(self, x: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        stem = self.stem(x).tanh()
        outputs = torch.stack([expert(stem) for expert in self.experts], dim=1)
        mixed = (self.gate(stem).softmax(dim=1)[..., None] * outputs).sum(dim=1)
        return self.head(mixed), {"stem": stem, "moe": mixed}


def load(arrays: list[np.ndarray]) -> Net:
    model = Net()
    model.load_state_dict(dict(zip(model.state_dict(), map(torch.tensor, arrays), strict=True)))
    return model


def starting_model() -> Net:
    """A new model, with the declaration of its experts checked against it."""
    torch.manual_seed(0)
    model, batch = Net(), torch.randn(32, 8)
    check_expert_layers(
        EXPERT_LAYERS, model.state_dict(), lambda arrays: load(list(arrays.values()))(batch)[0]
    )
    return model


class Site:
    """Three classes of points, which every site sees with its own shift and scale."""

    def __init__(self, number: int) -> None:
        self.name = f"site-{number}"
        rng = torch.Generator().manual_seed(number)
        y = torch.randint(3, (320,), generator=rng)
        x = 3 * F.one_hot(y, 8) + torch.randn(320, 8, generator=rng)
        x = x * (0.5 + torch.rand(8, generator=rng)) + 0.5 * torch.randn(8, generator=rng)
        self.x, self.y, self.val_x, self.val_y = x[:256], y[:256], x[256:], y[256:]

    def train(self, model: Net, config: Mapping[str, Any]) -> dict[str, Any]:
        """Train for one epoch, and return the fields that the strategy needs."""
        targets = drift_targets(config)
        optimizer = torch.optim.Adam(model.parameters(), lr=config["lr"])
        for x, y in zip(self.x.split(32), self.y.split(32), strict=True):
            logits, features = model(x)
            loss = F.cross_entropy(logits, y) + drift_loss(
                features, targets, lambda_mean=0.1, lambda_var=0.1
            )
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        moments = collect_moments(model(x)[1] for x in self.x.split(64))
        return reply_fields(self.name, accuracy=self.score(model)[1], moments=moments)

    @torch.no_grad()
    def score(self, model: Net) -> tuple[float, float]:
        """The loss and the accuracy on the validation data."""
        logits = model(self.val_x)[0]
        accuracy = (logits.argmax(dim=1) == self.val_y).float().mean()
        return F.cross_entropy(logits, self.val_y).item(), accuracy.item()
