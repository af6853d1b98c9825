"""An encoder and a head, with named arrays: the model of every method but SCOPE."""

import copy
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from scope_flwr.algorithms import Arrays
from scope_flwr.algorithms.layout import Shapes
from scope_flwr.config import Settings, method_entry, method_of
from scope_flwr.config.schema import VIT
from scope_flwr.models.encoders import build_encoder
from scope_flwr.models.focalnet import PROJECTIONS
from scope_flwr.seeding import derive_seed

CNN_HEAD_WIDTH = 64


class Named(nn.Module):
    """Its arrays are its parameters and floating-point buffers. Step counters do not travel."""

    def tensors(self) -> dict[str, Tensor]:
        return {name: own for name, own in self.state_dict().items() if own.is_floating_point()}

    def arrays(self, names: Iterable[str] | None = None) -> Arrays:
        tensors = self.tensors()
        return {n: tensors[n].cpu().numpy().copy() for n in (tensors if names is None else names)}

    def shapes(self, names: Iterable[str] | None = None) -> Shapes:
        tensors = self.tensors()
        return {n: tuple(tensors[n].shape) for n in (tensors if names is None else names)}

    def load(self, arrays: Arrays) -> None:
        tensors = self.tensors()
        for name, array in arrays.items():
            tensors[name].copy_(torch.tensor(array))

    def of_layers(self, kind: type[nn.Module]) -> list[str]:
        """The arrays of every layer of one type."""
        layers = {name for name, module in self.named_modules() if isinstance(module, kind)}
        return [name for name in self.tensors() if name.rpartition(".")[0] in layers]

    def train_on(self, batch_size: int) -> None:
        """Training mode. One image has no statistics, so it is normalised with the stored ones."""
        self.train()
        for module in self.modules():
            if isinstance(module, _BatchNorm) and batch_size < 2:
                module.eval()

    @contextmanager
    def keeping_statistics(self) -> Iterator[None]:
        """Training goes on normalising by the batch, but stores nothing of it."""
        layers = [module for module in self.modules() if isinstance(module, _BatchNorm)]
        try:
            for layer in layers:
                layer.track_running_stats = False
            yield
        finally:
            for layer in layers:
                layer.track_running_stats = True


class Mlp(Named):
    """FedPall's head and amplifier: two hidden layers, each with batch normalisation."""

    def __init__(self, inputs: int, hidden: int, outputs: int, bias: bool = True) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            *(nn.Linear(inputs, hidden, bias), nn.BatchNorm1d(hidden), nn.ReLU()),
            *(nn.Linear(hidden, hidden, bias), nn.BatchNorm1d(hidden), nn.ReLU()),
            nn.Linear(hidden, outputs, bias),
        )

    def forward(self, features: Tensor) -> Tensor:
        return self.layers(features)


class Network(Named):
    """It starts from the seed, and so from the same values everywhere."""

    def __init__(self, settings: Settings, classes: int, backbone: Any) -> None:
        super().__init__()
        kind = method_of(settings).get("head")
        if settings.network != VIT and method_entry(settings.recipe_of).get("head") == "mlp":
            kind = kind or "mlp"  # or a table would compare heads, and not methods
        self.head: nn.Module
        with seeded(settings.seed, "network"):
            self.encoder = build_encoder(settings, backbone)
            width = self.width = self.encoder.width
            if kind == "mlp":
                self.head = Mlp(width, settings.head_width, classes)
            elif settings.network == "cnn":
                hidden = nn.Linear(width, CNN_HEAD_WIDTH)
                self.head = nn.Sequential(hidden, nn.ReLU(), nn.Linear(CNN_HEAD_WIDTH, classes))
            else:
                self.head = nn.Linear(width, classes)
        self.local_head = copy.deepcopy(self.head) if kind == "paired" else None
        self.start = self.arrays()

    def probabilities(self, features: Tensor) -> Tensor:
        """With a site's own head beside the global one, the mean of the two."""
        heads = [self.head] if self.local_head is None else [self.head, self.local_head]
        return torch.stack([head(features).softmax(dim=1) for head in heads]).mean(dim=0)

    def part(self, which: str | None) -> list[str]:
        """The arrays that a method's `private:` names."""
        if which == "normalisation":
            return self.of_layers(_BatchNorm)
        names = list(self.start)
        last_layer = [name for name in names if name.startswith("head.")][-2:]
        return {
            None: [],
            "all": names,
            "last_layer": last_layer,
            "projections": [name for name in names if name.endswith(PROJECTIONS)],
            "local_head": [name for name in names if name.startswith("local_head.")],
        }[which]

    def besides(self, which: str | None) -> list[str]:
        left_out = set(self.part(which))
        return [name for name in self.start if name not in left_out]


@contextmanager
def seeded(*parts: int | str) -> Iterator[None]:
    """Give torch's generators a seed that comes from names, and restore them afterwards."""
    gpus = [torch.cuda.current_device()] if torch.cuda.is_initialized() else []
    with torch.random.fork_rng(devices=gpus):
        # torch.manual_seed would also record a stack trace for each kind of device not yet started.
        torch.default_generator.manual_seed(derive_seed(*parts))
        if gpus:
            torch.cuda.manual_seed(derive_seed(*parts))
        yield
