"""The interface of a trainable part."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from types import MappingProxyType
from typing import Any, ClassVar

import numpy as np

# The layers that a part can take the place of, with each one's path inside a ViT's block.
LAYERS = {"norm1": "norm1", "qkv": "attn.qkv", "proj": "attn.proj", "norm2": "norm2", "mlp": "mlp"}


class TrainablePart(ABC):
    """A few small arrays that change some layers of a frozen ViT.

    A part holds no values. It says which arrays each layer gets, how they start and how they
    act, and the run then trains, uploads, averages, blends and stores them. If a subclass is a
    dataclass, each of its fields is a setting.

    Attributes:
        layers: The layers that it changes in each block of `adapter_blocks`, out of `LAYERS`.
        expert_axes: If it holds several experts, the arrays that have one entry for each, with
            that axis. ELMA compares the sites' experts by the first, and renumbers them in all.
        relative_arrays: The arrays whose learning rate `relative_lr` scales by the size of the
            frozen layer's `weight`.
        output_arrays: Arrays such that it changes nothing while all of them are zero. The
            cached features of the frozen backbone are then used.
        needs_all_tokens: False lets the last block compute only the class token after its
            attention, which is right if the part treats each token on its own.
    """

    layers: tuple[str, ...]
    expert_axes: ClassVar[Mapping[str, int]] = MappingProxyType({})
    relative_arrays: ClassVar[tuple[str, ...]] = ()
    output_arrays: ClassVar[tuple[str, ...]] = ()
    needs_all_tokens: ClassVar[bool] = True

    @abstractmethod
    def shapes(self, inputs: int, outputs: int) -> dict[str, tuple[int, ...]]:
        """Return each array's shape by its name, for a layer with these widths."""

    def start(self, name: str, shape: tuple[int, ...], rng: np.random.Generator) -> np.ndarray:
        """Return one array's starting values, which are zeros by default.

        Together they should leave the layer's output as it is, since the head is first solved on
        the frozen backbone. Draw only from `rng`, which is the same on every machine.
        """
        return np.zeros(shape)

    def forward(self, layer: Any, x: Any, arrays: Mapping[str, Any]) -> Any:
        """Return what takes the place of `layer(x)`, as a tensor of batch × tokens × outputs.

        Args:
            layer: The backbone's own frozen layer.
            x: Its input, a tensor of batch × tokens × inputs.
            arrays: This layer's trained tensors, by the names in `shapes`.
        """
        raise NotImplementedError("The part has no method forward(layer, x, arrays)")
