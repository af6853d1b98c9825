"""The networks that are trained whole, as `network=` names them."""

from dataclasses import dataclass
from typing import Any

import timm
import torch
from timm import data as timm_data
from timm.models.resnet import ResNet
from torch import Tensor, nn

from scope_flwr.config import Settings
from scope_flwr.errors import ScopeError
from scope_flwr.models.backbones import State, fingerprint_of
from scope_flwr.models.backbones.checkpoints import read_weights
from scope_flwr.models.deeplab import MobileFeatures
from scope_flwr.models.encoding import Encoder, Encoding, compiled
from scope_flwr.models.focalnet import FocalNet
from scope_flwr.models.weight_files import find_weights


@dataclass(frozen=True, eq=False)
class InitialWeights:
    """What a network that is trained whole starts from. It stands in for a frozen `Backbone`."""

    fingerprint: str = "random"
    mean: tuple[float, ...] = (0.5, 0.5, 0.5)
    std: tuple[float, ...] = (0.5, 0.5, 0.5)
    architecture: str = ""  # timm's name
    weights: State | None = None


def timm_start(network: str, model: str, pretrained: bool) -> InitialWeights:
    """Read the ResNet or MobileNet that `model` names, with its weights if `pretrained`."""
    checkpoint = find_weights(model, weights=pretrained)
    name = checkpoint.config.get("architecture", "")
    with torch.device("meta"):
        resnet = timm.create_model(name, num_classes=0) if timm.is_model(name) else None
    if not (isinstance(resnet, ResNet) if network == "resnet" else name.startswith("mobilenetv2_")):
        kind = "ResNets" if network == "resnet" else "MobileNetV2s"
        raise ScopeError(
            f"network={network} needs one of timm's {kind}, and model={model} is none."
        )
    assert resnet is not None
    stated = checkpoint.config.get("pretrained_cfg", {})
    mean = tuple(stated.get("mean", timm_data.IMAGENET_DEFAULT_MEAN))
    std = tuple(stated.get("std", timm_data.IMAGENET_DEFAULT_STD))
    if not pretrained:
        return InitialWeights(f"random {name}", mean, std, name)
    weights = {
        k: v
        for k, v in read_weights(checkpoint.weights).items()
        if not k.startswith(("fc.", "classifier."))
    }
    try:
        resnet.load_state_dict(weights, assign=True)
    except RuntimeError as error:
        cause = " ".join(str(error).split())[:400]
        raise ScopeError(f"The weights of model={model} do not fit {name}: {cause}") from None
    return InitialWeights(fingerprint_of(weights), mean, std, name, weights)


class WholeEncoder(Encoder):
    """A network whose every weight is trained."""

    def __init__(self, body: nn.Module, width: int, start: InitialWeights) -> None:
        super().__init__(width, start)
        self.body = body

    def forward(self, pixels: Tensor) -> Encoding:
        call = compiled(_call) if self.compiles else _call
        return Encoding(call(self.body, self.normalised(pixels)).float())


def _call(body: nn.Module, pixels: Tensor) -> Tensor:
    return body(pixels)


def whole_encoder(settings: Settings, backbone: InitialWeights) -> WholeEncoder:
    """Build the network that the settings name, from torch's seeded generator."""
    width, depth = settings.network_width, settings.network_depth
    if settings.network == "focalnet":
        return WholeEncoder(FocalNet(width, depth), width, backbone)
    if settings.network == "cnn":
        return WholeEncoder(_DigitNetwork(width, depth), 4 * width, backbone)
    if settings.network == "deeplab":
        body = MobileFeatures(backbone.architecture, backbone.weights)
        return WholeEncoder(body, body.width, backbone)
    resnet: Any = timm.create_model(backbone.architecture, num_classes=0, zero_init_last=False)
    if backbone.weights:
        resnet.load_state_dict(backbone.weights)
    return WholeEncoder(resnet, resnet.num_features, backbone)


class _DigitNetwork(nn.Sequential):
    """DualAdapt's network for digits. At 32 px its four blocks end in a 2 × 2 map."""

    def __init__(self, width: int, depth: int) -> None:
        layers: list[nn.Module] = []
        for number in range(depth):
            layers += [nn.Conv2d(width if number else 3, width, 5, padding=2)]
            # Pooling and ReLU commute, and this order leaves ReLU a quarter of the work.
            layers += [nn.BatchNorm2d(width), nn.MaxPool2d(2, ceil_mode=True), nn.ReLU()]
        super().__init__(*layers, nn.AdaptiveAvgPool2d(2), nn.Flatten())

    def forward(self, pixels: Tensor) -> Tensor:
        # A CPU pools and normalises much faster with the channels last.
        return super().forward(pixels.contiguous(memory_format=torch.channels_last))
