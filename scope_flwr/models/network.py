"""An encoder and a head, with named arrays: the model of every method."""

import copy
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from scope_flwr.algorithms import Arrays
from scope_flwr.algorithms.layout import RULE_U, RULE_V, Layout, Shapes, Slot
from scope_flwr.algorithms.start import starting_values
from scope_flwr.config import VIT, Settings
from scope_flwr.config.groups.run import MULTILABEL, SEGMENTATION
from scope_flwr.models.adapted_vit import AdaptedViT
from scope_flwr.models.decoder import Decoder, resized
from scope_flwr.models.deeplab import PyramidHead
from scope_flwr.models.encoders import WholeEncoder, whole_encoder
from scope_flwr.models.focalnet import PROJECTIONS
from scope_flwr.seeding import derive_seed

CNN_HEAD_WIDTH = 64


class Named(nn.Module):
    """Its arrays are its parameters and floating-point buffers. Step counters do not travel."""

    def tensors(self) -> dict[str, Tensor]:
        return {name: one for name, one in self.state_dict().items() if one.is_floating_point()}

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
    """It starts from the seed, and so from the same values everywhere.

    On the ViT its arrays and parameters are the adapters and the head, never the frozen weights.
    """

    def __init__(self, settings: Settings, classes: int, backbone: Any) -> None:
        super().__init__()
        self._seed, kind = settings.seed, settings.traits.head
        # SCOPE's model has the layout's names and start, and stores a rule that is not trained.
        self._is_scopes = settings.traits.model == "adapters"
        self.starts_apart = self._is_scopes and not settings.common_start
        self.trunk: list[Slot] = []
        self.shared_slots: list[Slot] = []
        self.encoder: AdaptedViT | WholeEncoder
        self.head: nn.Module
        values: Arrays = {}
        with seeded(settings.seed, "network"):
            if settings.network == VIT:
                layout = Layout.of(
                    settings, backbone.width, backbone.depth, classes, backbone.feature_width
                )
                self.trunk, self.shared_slots = layout.private_slots, layout.shared_slots
                values = starting_values(layout, settings.seed)
                self.encoder = AdaptedViT.beside(backbone, layout, values)
            else:
                self.encoder = whole_encoder(settings, backbone)
            width = self.width = self.encoder.width
            if kind == "mlp":
                self.head = Mlp(width, settings.head_width, classes)
            elif settings.network == "deeplab":
                self.head = PyramidHead(width, classes)
            elif settings.network == "cnn":
                hidden = nn.Linear(width, CNN_HEAD_WIDTH)
                self.head = nn.Sequential(hidden, nn.ReLU(), nn.Linear(CNN_HEAD_WIDTH, classes))
            else:
                self.head = nn.Linear(width, classes)
            has_decoder = settings.network == VIT and layout.decoder_width
            self.decoder = Decoder(layout.decoder_shapes) if has_decoder else None
        self.local_head, self._task = None, settings.task
        if self._is_scopes:
            self.load(values)
        if kind == "paired":
            self.local_head = copy.deepcopy(self.head)
        self.start = self.arrays()
        fixed_rule = self._is_scopes and not self.vit.layout.train_rule
        self.constants = self.arrays((RULE_U, RULE_V) if fixed_rule else ())  # never sent

    @property
    def vit(self) -> AdaptedViT:
        assert isinstance(self.encoder, AdaptedViT), "this network is not the ViT"
        return self.encoder

    def tensors(self) -> dict[str, Tensor]:
        if isinstance(self.encoder, WholeEncoder):
            return super().tensors()
        found = {name: tensor.detach() for name, tensor in self._adapters().items()}
        for name, head in self._heads().items():
            state = head.state_dict(prefix=f"{name}.")
            found |= {key: tensor for key, tensor in state.items() if tensor.is_floating_point()}
        return found

    def named_parameters(self, *args: Any, **options: Any) -> Iterator[tuple[str, nn.Parameter]]:
        if isinstance(self.encoder, WholeEncoder):
            yield from super().named_parameters(*args, **options)
            return
        yield from ((k, v) for k, v in self._adapters().items() if isinstance(v, nn.Parameter))
        for name, head in self._heads().items():
            yield from head.named_parameters(name)

    def stored_name(self, name: str) -> str:
        """The name among its arrays of one of the layout's."""
        return name if self._is_scopes else f"encoder.adapters.{name.replace('.', ':')}"

    def start_at(self, site: str) -> Arrays:
        if self.starts_apart:
            return self.start | starting_values(self.vit.layout, self._seed, site)
        return self.start

    def with_trunk(self, wanted: bool) -> AbstractContextManager[None]:
        """Without its private adapters, it is the model that a site that took no part gets."""
        return nullcontext() if wanted or not self.trunk else self.vit.using(self.shared_slots)

    def logits(
        self, features: Tensor, pixels: Tensor | None, heads: Sequence[nn.Module]
    ) -> list[Tensor]:
        """Of each of `heads`. A mask's need the `pixels`."""
        found = [head(features) for head in heads]
        if self._task != SEGMENTATION:
            return found
        assert pixels is not None
        detail = self.decoder(features, pixels) if self.decoder else 0
        return [resized(own.permute(0, 3, 1, 2), pixels) + detail for own in found]

    def probabilities(self, features: Tensor, pixels: Tensor | None = None) -> Tensor:
        """With a site's own head beside the global one, the mean of the two."""
        heads = [self.head] if self.local_head is None else [self.head, self.local_head]
        logits = self.logits(features, pixels, heads)
        each = [own.sigmoid() if self._task == MULTILABEL else own.softmax(dim=1) for own in logits]
        return torch.stack(each).mean(dim=0)

    def part(self, which: str | None) -> list[str]:
        """The arrays that a method's `private:` names."""
        if which == "normalisation":
            return self.of_layers(_BatchNorm)
        if which == "trunk":
            shapes = self.vit.layout.adapter_shapes(self.trunk) if self.trunk else {}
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
        """The arrays that are shared if that part is private."""
        left_out = {*self.part(which), *self.constants}
        return [name for name in self.start if name not in left_out]

    def _adapters(self) -> dict[str, Tensor]:
        tensors = self.vit.tensors()
        kept = (name for name, one in tensors.items() if self._is_scopes or one.requires_grad)
        return {self.stored_name(name): tensors[name] for name in kept}

    def _heads(self) -> dict[str, nn.Module]:
        heads = {"head": self.head, "local_head": self.local_head, "decoder": self.decoder}
        return {name: head for name, head in heads.items() if head is not None}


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
