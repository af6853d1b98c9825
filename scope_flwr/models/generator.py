"""TransFed's generator: from a site's embedding to its projection matrices."""

import torch
from torch import Tensor, nn

from scope_flwr.algorithms import Arrays
from scope_flwr.models.network import Named

HIDDEN = 150


class Generator(Named):
    """Turns a site's embedding into its matrices. Its last bias starts at those of `start`."""

    def __init__(self, embedding_size: int, start: Arrays) -> None:
        super().__init__()
        self._shapes = {name: array.shape for name, array in start.items()}
        layers: list[nn.Module] = [nn.Linear(embedding_size, HIDDEN)]
        for _ in range(3):
            layers += [nn.ReLU(), nn.Linear(HIDDEN, HIDDEN)]
        self.body = nn.Sequential(*layers)
        flat = torch.cat([torch.tensor(array).flatten() for array in start.values()])
        self.out = nn.Linear(HIDDEN, len(flat))  # every block's output layer, side by side
        with torch.no_grad():
            self.out.bias.copy_(flat)

    def forward(self, embedding: Tensor) -> dict[str, Tensor]:
        sizes = [rows * columns for rows, columns in self._shapes.values()]
        parts = zip(self._shapes.items(), self.out(self.body(embedding)).split(sizes), strict=True)
        return {name: part.view(shape) for (name, shape), part in parts}
