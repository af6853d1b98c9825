"""An encoder and a head, with named arrays: the model of every method."""

import copy
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from scope_flwr.algorithms import Arrays
from scope_flwr.algorithms.elma import ExpertAxes
from scope_flwr.algorithms.layout import RULE_U, RULE_V, Layout, Shapes, Slot
from scope_flwr.algorithms.start import starting_values
from scope_flwr.config import VIT, Settings
from scope_flwr.config.extensions import PARTS
from scope_flwr.config.groups.run import MULTILABEL, SEGMENTATION
from scope_flwr.models.adapted_vit import AdaptedViT, frozen_encoder
from scope_flwr.models.decoder import Decoder, resized
from scope_flwr.models.deeplab import PyramidHead
from scope_flwr.models.encoders import whole_encoder
from scope_flwr.models.encoding import Encoder, Encoding, FrozenEncoder
from scope_flwr.models.focalnet import PROJECTIONS
from scope_flwr.models.pooling import ViewPooling
from scope_flwr.seeding import derive_seed

CNN_HEAD_WIDTH = 64


class Named(nn.Module):
    """A module whose values are read and written as NumPy arrays, by their names."""

    def tensors(self) -> dict[str, Tensor]:
        """Return its parameters and floating-point buffers. Step counters are left out."""
        return {name: one for name, one in self.state_dict().items() if one.is_floating_point()}

    def arrays(self, names: Iterable[str] | None = None) -> Arrays:
        """Return copies of the named arrays, or of all."""
        tensors = self.tensors()
        return {n: tensors[n].cpu().numpy().copy() for n in (tensors if names is None else names)}

    def shapes(self, names: Iterable[str] | None = None) -> Shapes:
        """Return the shapes of the named arrays, or of all."""
        tensors = self.tensors()
        return {n: tuple(tensors[n].shape) for n in (tensors if names is None else names)}

    def load(self, arrays: Arrays) -> None:
        """Overwrite the arrays that are given, and leave the others."""
        tensors = self.tensors()
        for name, array in arrays.items():
            tensors[name].copy_(torch.tensor(array))

    def of_layers(self, kind: type[nn.Module]) -> list[str]:
        """Return the names of the arrays of every layer of one type."""
        layers = {name for name, module in self.named_modules() if isinstance(module, kind)}
        return [name for name in self.tensors() if name.rpartition(".")[0] in layers]

    def train_on(self, batch_size: int) -> None:
        """Enter training mode. A batch of one image is normalised with the stored statistics."""
        self.train()
        for module in self.modules():
            if isinstance(module, _BatchNorm) and batch_size < 2:
                module.eval()

    @contextmanager
    def keeping_statistics(self) -> Iterator[None]:
        """Have batch normalisation use each batch's statistics without storing them."""
        layers = [module for module in self.modules() if isinstance(module, _BatchNorm)]
        try:
            for layer in layers:
                layer.track_running_stats = False
            yield
        finally:
            for layer in layers:
                layer.track_running_stats = True

    @contextmanager
    def restoring_statistics(self) -> Iterator[None]:
        """Undo what the passes inside store in batch normalisation."""
        layers = [module for module in self.modules() if isinstance(module, _BatchNorm)]
        with _restoring([buffer for layer in layers for buffer in layer.buffers()]):
            yield

    @contextmanager
    def holding(self, values: Mapping[str, Tensor]) -> Iterator[None]:
        """Put `values` in the place of some of its arrays for a while."""
        tensors = self.tensors()
        with _restoring([tensors[name] for name in values]):
            for name, value in values.items():
                tensors[name].copy_(value)
            yield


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
    """An encoder, a head and, to segment, a decoder. It starts from the seed, alike everywhere.

    On a frozen backbone its arrays and parameters are the adapters and the head, and never the
    frozen weights.

    Attributes:
        start: Every array's starting values.
        constants: The arrays that are stored with the model, but are neither trained nor sent.
        starts_apart: Whether each site has starting values of its own.
        trunk: The places of the adapters that stay at their site.
        shared_slots: The places of the other adapters.
        local_head: A site's own head beside the global one, for the methods that have one.
    """

    def __init__(self, settings: Settings, classes: int, backbone: Any) -> None:
        super().__init__()
        self._seed, self._task = settings.seed, settings.task
        # SCOPE's server knows the model only by its layout. So with `model: adapters` the arrays
        # have the layout's names and starting values, and a rule that is not trained is stored.
        self._follows_layout = settings.traits.model == "adapters"
        self.starts_apart = self._follows_layout and not settings.common_start
        self.trunk: list[Slot] = []
        self.shared_slots: list[Slot] = []
        self.encoder: Encoder
        values: Arrays = {}
        decoder_shapes: Shapes = {}
        with seeded(settings.seed, "network"):
            if settings.network == VIT:
                sizes = (backbone.width, backbone.depth, classes, backbone.feature_width)
                layout = Layout.of(settings, *sizes)
                self.trunk, self.shared_slots = layout.private_slots, layout.shared_slots
                values = starting_values(layout, settings.seed)
                decoder_shapes = layout.decoder_shapes
                self.encoder = frozen_encoder(backbone, layout, values)
                if layout.slots and PARTS.is_outside(settings.adapter):
                    self.vit.check_part(settings.adapter)
            else:
                self.encoder = whole_encoder(settings, backbone)
            self.width = self.encoder.width
            self.head = _head(settings, self.width, classes)
            self.decoder = Decoder(decoder_shapes) if decoder_shapes else None
        self.pooling = ViewPooling(self.width, settings.has_attention)
        self.local_head = None
        if self._follows_layout:
            self.load(values)
        if settings.traits.head == "paired":
            self.local_head = copy.deepcopy(self.head)
        self.start = self.arrays()
        has_fixed_rule = RULE_U in self.start and not self.frozen.layout.train_rule
        self.constants = self.arrays((RULE_U, RULE_V) if has_fixed_rule else ())

    @property
    def frozen(self) -> FrozenEncoder:
        """The encoder, for code that runs only on a frozen backbone."""
        assert isinstance(self.encoder, FrozenEncoder), "this network is trained whole"
        return self.encoder

    @property
    def vit(self) -> AdaptedViT:
        """The encoder, for code that runs only on a frozen ViT."""
        assert isinstance(self.encoder, AdaptedViT), "this network is not the ViT"
        return self.encoder

    @property
    def expert_layers(self) -> list[ExpertAxes]:
        """What ELMA matches among the shared adapters, which is nothing without experts."""
        return self.frozen.layout.expert_layers(self.shared_slots) if self.shared_slots else []

    def tensors(self) -> dict[str, Tensor]:
        if not isinstance(self.encoder, FrozenEncoder):
            return super().tensors()
        tensors = {name: tensor.detach() for name, tensor in self._adapters().items()}
        for name, head in self._heads().items():
            state = head.state_dict(prefix=f"{name}.")
            tensors |= {key: tensor for key, tensor in state.items() if tensor.is_floating_point()}
        return tensors

    def named_parameters(self, *args: Any, **options: Any) -> Iterator[tuple[str, nn.Parameter]]:
        if not isinstance(self.encoder, FrozenEncoder):
            yield from super().named_parameters(*args, **options)
            return
        yield from ((k, v) for k, v in self._adapters().items() if isinstance(v, nn.Parameter))
        for name, head in self._heads().items():
            yield from head.named_parameters(name)

    def stored_name(self, name: str) -> str:
        """Return the name that an array of the layout has among this network's arrays."""
        return name if self._follows_layout else f"encoder.adapters.{name.replace('.', ':')}"

    def start_at(self, site: str) -> Arrays:
        """Return the starting values of one site."""
        if self.starts_apart:
            return self.start | starting_values(self.frozen.layout, self._seed, site)
        return self.start

    def with_trunk(self, wanted: bool) -> AbstractContextManager[None]:
        """Unless `wanted`, skip the private adapters, as a site that took no part does."""
        return nullcontext() if wanted or not self.trunk else self.frozen.using(self.shared_slots)

    def encode(self, inputs: Tensor) -> Encoding:
        """Give each sample one row of features, and of each block's summary.

        Args:
            inputs: Batch × 3 × size × size pixels of single images, batch × views × 3 × size ×
                size pixels of scans, or batch × views × width features of their views.
        """
        if inputs.ndim == 4:
            return self.encoder(inputs)
        if inputs.ndim == 3:
            return Encoding(self.pooled(inputs))
        views, shape = self.encoder(inputs.flatten(0, 1)), (-1, inputs.shape[1])
        blocks = None if views.blocks is None else views.blocks.unflatten(1, shape).mean(dim=2)
        return Encoding(self.pooled(views.features.unflatten(0, shape)), blocks, views.loads)

    def pooled(self, features: Tensor) -> Tensor:
        """Turn batch × views × width into batch × width, of the length that the head expects."""
        joined = self.pooling(features)
        is_frozen = isinstance(self.encoder, FrozenEncoder)
        return self.frozen.with_length(joined) if is_frozen else joined

    def logits(
        self, features: Tensor, pixels: Tensor | None, heads: Sequence[nn.Module]
    ) -> list[Tensor]:
        """Return each head's logits. To segment, `pixels` must be the images of the features."""
        coarse = [head(features) for head in heads]
        if self._task != SEGMENTATION:
            return coarse
        assert pixels is not None
        detail = self.decoder(features, pixels) if self.decoder else 0
        return [resized(one.permute(0, 3, 1, 2), pixels) + detail for one in coarse]

    def probabilities(self, features: Tensor, pixels: Tensor | None = None) -> Tensor:
        """Return the answers. With a site's own head too, they are the mean of both heads'."""
        heads = [self.head] if self.local_head is None else [self.head, self.local_head]
        logits = self.logits(features, pixels, heads)
        each = [one.sigmoid() if self._task == MULTILABEL else one.softmax(dim=1) for one in logits]
        return torch.stack(each).mean(dim=0)

    def part(self, which: str | None) -> list[str]:
        """Return the names of the arrays that `private: which` in a method's file stands for."""
        if which == "normalisation":
            return self.of_layers(_BatchNorm)
        if which == "trunk":
            shapes = self.frozen.layout.adapter_shapes(self.trunk) if self.trunk else {}
            return list(map(self.stored_name, shapes))
        names = [name for name in self.start if name not in self.constants]
        last_layer = [name for name in names if name.startswith("head.")][-2:]
        return {
            None: [],
            "all": names,
            "last_layer": last_layer,
            "extractor": [name for name in names if name.startswith("encoder.")],
            "projections": [name for name in names if name.endswith(PROJECTIONS)],
            "local_head": [name for name in names if name.startswith("local_head.")],
        }[which]

    def besides(self, which: str | None) -> list[str]:
        """Return the names of the arrays that are shared if `part(which)` is private."""
        left_out = {*self.part(which), *self.constants}
        return [name for name in self.start if name not in left_out]

    def _adapters(self) -> dict[str, Tensor]:
        tensors = self.frozen.tensors()
        kept = (name for name, one in tensors.items() if self._follows_layout or one.requires_grad)
        return {self.stored_name(name): tensors[name] for name in kept}

    def _heads(self) -> dict[str, nn.Module]:
        heads = {"head": self.head, "local_head": self.local_head, "decoder": self.decoder}
        heads["pooling"] = self.pooling
        return {name: head for name, head in heads.items() if head is not None}


def _head(settings: Settings, width: int, classes: int) -> nn.Module:
    if settings.traits.head == "mlp":
        return Mlp(width, settings.head_width, classes)
    if settings.network == "deeplab":
        return PyramidHead(width, classes)
    if settings.network == "cnn":
        hidden = nn.Linear(width, CNN_HEAD_WIDTH)
        return nn.Sequential(hidden, nn.ReLU(), nn.Linear(CNN_HEAD_WIDTH, classes))
    return nn.Linear(width, classes)


@contextmanager
def _restoring(tensors: list[Tensor]) -> Iterator[None]:
    before = [tensor.clone() for tensor in tensors]
    try:
        yield
    finally:
        for tensor, value in zip(tensors, before, strict=True):
            tensor.copy_(value)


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
