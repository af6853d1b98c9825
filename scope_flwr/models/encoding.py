"""What all encoders have in common. An encoder turns pixels in [0, 1] into features."""

import functools
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from scope_flwr.algorithms.layout import Layout, Slot
from scope_flwr.errors import ScopeError
from scope_flwr.models.backbones.kinds import Backbone

_SMALLEST_MAP = 4  # A convolution's output is worth drawing if it has this many cells a side.


class Encoding(NamedTuple):
    """What an encoder gives for a batch.

    Attributes:
        features: What the head reads, as batch × width. To segment, it is batch × rows ×
            columns × width.
        blocks: On a ViT, a summary of each shared block, as blocks × batch × width.
        loads: If there are experts, each adapter's load, as adapters × 2 × experts.
        pixels: The images that were encoded, which a decoder reads too.
    """

    features: Tensor
    blocks: Tensor | None = None
    loads: Tensor | None = None
    pixels: Tensor | None = None


class Encoder(nn.Module):
    """Called with batch × 3 × size × size pixels in [0, 1], it returns an `Encoding`.

    Attributes:
        width: The width of its features.
        compiles: Whether it runs through torch.compile just now.
    """

    mean: Tensor
    std: Tensor

    def __init__(self, width: int, source: Any, device: torch.device | None = None) -> None:
        """`source` has the `mean` and `std` that the pixels are normalised with."""
        super().__init__()
        self.width, self.compiles = width, False
        for name in ("mean", "std"):
            moment = torch.tensor(getattr(source, name), device=device).view(3, 1, 1)
            self.register_buffer(name, moment, persistent=False)

    @property
    def work(self) -> int:
        """What one image costs, for `should_compile`. With 0, only compile=always compiles."""
        return 0

    def normalised(self, pixels: Tensor) -> Tensor:
        """Return the pixels as the network was trained to see them."""
        return (pixels - self.mean) / self.std

    def relevance(self, score: Callable[[], Tensor]) -> Tensor:
        """Return where each image speaks for a score: gradient × activation, as in LayerCAM.

        Args:
            score: Runs this encoder on pixels that require a gradient, and returns one number,
                the sum of the images' scores.

        Returns:
            Coarse maps from 0 to 1, as images × rows × columns.
        """
        outputs: list[Tensor] = []
        with ExitStack() as hooks:
            for layer in self._watched_layers():
                hook = layer.register_forward_hook(lambda *call: outputs.append(call[2]))
                hooks.callback(hook.remove)
            total = score()
        outputs = self._worth_drawing(outputs)
        pairs = zip(torch.autograd.grad(total, outputs), outputs, strict=True)
        parts = [self._as_map((gradient * output.detach()).float()) for gradient, output in pairs]
        maps = torch.stack(parts).clamp(min=0).sum(dim=0)
        return maps / maps.amax(dim=(1, 2), keepdim=True).clamp(min=1e-12)

    def _watched_layers(self) -> list[nn.Module]:
        if not (layers := [layer for layer in self.modules() if isinstance(layer, nn.Conv2d)]):
            raise ScopeError("This backbone has no convolution, from which a heatmap is drawn.")
        return list(layers)

    def _worth_drawing(self, outputs: list[Tensor]) -> list[Tensor]:
        return [one for one in outputs if one.shape[-1] >= _SMALLEST_MAP][-1:] or outputs[:1]

    def _as_map(self, product: Tensor) -> Tensor:
        return product.sum(dim=1)


class FrozenEncoder(Encoder):
    """A frozen backbone that is used for its features alone. `AdaptedViT` adds adapters to it."""

    def __init__(self, backbone: Backbone, layout: Layout) -> None:
        super().__init__(layout.head_inputs, backbone, backbone.device)
        self.layout = layout
        self._hold(backbone)

    def _hold(self, backbone: Any) -> None:
        self.body = backbone.module

    @property
    def is_bare(self) -> bool:
        """Whether its features are just now the frozen backbone's own."""
        return True

    def tensors(self) -> dict[str, Tensor]:
        """Return the arrays that it adds to the backbone, by their names in the layout."""
        return {}

    def train(self, mode: bool = True) -> "FrozenEncoder":
        """Leave the backbone in evaluation mode, so that its statistics never change."""
        self.training = mode
        return self

    @contextmanager
    def using(self, slots: Iterable[Slot]) -> Iterator[None]:
        """Skip the adapters of the other slots, so that their layers act as the backbone's own."""
        yield

    @contextmanager
    def thinned(self, share: float) -> Iterator[None]:
        """Have each pass see only a random share of each image's patches, if it can."""
        yield

    def unscaled(self, pixels: Tensor) -> Tensor:
        """Return the pooled features before `with_length`, which is how they are cached."""
        return self.body(self.normalised(pixels)).float()

    def with_length(self, features: Tensor) -> Tensor:
        """Scale each feature vector to the length √width, if the layout asks for that."""
        return F.normalize(features) * self.width**0.5 if self.layout.fixed_length else features

    def forward(self, pixels: Tensor) -> Any:
        return Encoding(self.with_length(self.unscaled(pixels)))


@functools.cache
def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile a function so that it draws torch's own random numbers, and only rounds anew."""
    return torch.compile(function, dynamic=False, options={"fallback_random": True})
