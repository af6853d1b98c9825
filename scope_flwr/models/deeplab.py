"""DeepLabv3 on MobileNetV2, as DualAdapt's paper has it: the atrous pyramid is its head."""

from typing import Any

import timm
from torch import Tensor, nn

RATES = (6, 12, 18)
HEAD_WIDTH = 256


class MobileFeatures(nn.Module):
    """The last block's map at a sixteenth of the image's size, as rows × columns × width."""

    def __init__(self, architecture: str, weights: dict[str, Tensor] | None) -> None:
        super().__init__()
        whole: Any = timm.create_model(architecture, num_classes=0, output_stride=16)
        if weights:
            whole.load_state_dict(weights)
        self.layers = nn.Sequential(whole.conv_stem, whole.bn1, whole.blocks)
        self.width = int(whole.conv_head.in_channels)

    def forward(self, pixels: Tensor) -> Tensor:
        return self.layers(pixels).permute(0, 2, 3, 1)


class PyramidHead(nn.Module):
    """DeepLab's atrous pyramid and its last layer, on maps that have their channels last."""

    def __init__(self, width: int, classes: int) -> None:
        from torchvision.models.segmentation.deeplabv3 import ASPP

        super().__init__()
        self.pyramid = ASPP(width, RATES, HEAD_WIDTH)
        self.pyramid.project[-1] = nn.Identity()  # with dropout, two equal heads would disagree
        self.out = nn.Linear(HEAD_WIDTH, classes)

    def forward(self, features: Tensor) -> Tensor:
        return self.out(self.pyramid(features.permute(0, 3, 1, 2)).permute(0, 2, 3, 1))
