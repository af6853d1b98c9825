"""A trainable part in the place of one frozen layer."""

from collections.abc import Mapping

from torch import Tensor, nn

from scope_flwr.errors import SharedError
from scope_flwr.parts import TrainablePart


class AttachedPart(nn.Module):
    """A frozen layer, with one adapter's arrays as parameters under their short names.

    Attributes:
        skipped: While it is true, this acts as the frozen layer alone.
        watched: While it is true, a router keeps its load for `take_load`.
    """

    def __init__(self, frozen: nn.Module, part: TrainablePart, start: Mapping[str, Tensor]) -> None:
        super().__init__()
        self.frozen, self._part, self._names = frozen, part, tuple(start)
        self.skipped = self.watched = False
        self._load: Tensor | None = None
        for name, tensor in start.items():
            if hasattr(self, name):
                raise SharedError(f"The trainable part cannot call an array '{name}'. Rename it.")
            self.register_parameter(name, nn.Parameter(tensor))

    @property
    def arrays(self) -> dict[str, Tensor]:
        """The adapter's parameters, by their short names."""
        return {name: getattr(self, name) for name in self._names}

    @property
    def is_idle(self) -> bool:
        """Whether it is known to give the frozen layer's output just now."""
        outputs = [getattr(self, name) for name in self._part.output_arrays]
        return self.skipped or (bool(outputs) and not any(array.any() for array in outputs))

    def forward(self, x: Tensor) -> Tensor:
        if self.skipped:
            return self.frozen(x)
        out, load = self.adapted(x)
        if self.watched:
            self._load = load
        return out

    def adapted(self, x: Tensor) -> tuple[Tensor, Tensor | None]:
        """Return the layer's output and, if it has a router, the load as `route` gives it."""
        return self._part.forward(self.frozen, x, self.arrays), None

    def take_load(self) -> Tensor | None:
        """Return the load of the last watched pass, and forget it."""
        load, self._load = self._load, None
        return load
