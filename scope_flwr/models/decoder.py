"""A decoder that adds detail finer than a patch to a segmentation's coarse logits."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from scope_flwr.algorithms.layout import SUBCELLS, Shapes

# A thin class starts far below the others in the head's logits, and a short run must lift it.
DEEP_GAIN = 4


class Decoder(nn.ModuleDict):
    """Each token is unfolded into a small grid, and meets the image's own edges at two scales.

    Its last layer starts at zero, so that training starts from the closed-form head.
    """

    def __init__(self, shapes: Shapes) -> None:
        super().__init__()
        for name, shape in shapes.items():
            _, layer, field = name.split(".")
            if field == "weight":
                stride = 2 if layer == "down" else 1
                self[layer] = nn.Conv2d(shape[1], shape[0], shape[2], stride, shape[2] // 2)
        for tensor in self["out"].parameters():
            nn.init.zeros_(tensor)

    def forward(self, features: Tensor, pixels: Tensor) -> Tensor:
        """Return what to add to the logits, as batch × classes × size × size.

        `features` are batch × rows × columns × width, and `pixels` batch × 3 × size × size.
        """
        fine = _activated(self._contrasts(pixels))
        if is_deep := "fine" in self:
            fine = fine + _activated(self["fine"](fine))
        half = _activated(self["down"](fine))
        cells = _activated(F.pixel_shuffle(self["cells"](features.permute(0, 3, 1, 2)), SUBCELLS))
        mixed = _activated(self["mix"](torch.cat([half, resized(cells, half)], dim=1)))
        mixed = resized(_activated(self["narrow"](mixed)), fine)
        detail = self["out"](F.gelu(self["join"](torch.cat([fine, mixed], dim=1))))
        return DEEP_GAIN * detail if is_deep else detail

    def _contrasts(self, pixels: Tensor) -> Tensor:
        """Without their sign, or it learns "bright is foreground" and fails where it is dark."""
        pixels = pixels - pixels.mean(dim=(2, 3), keepdim=True)
        pixels = pixels.contiguous(memory_format=torch.channels_last)
        weight, bias = self["stem"].parameters()
        return F.conv2d(pixels, weight, padding=weight.shape[2] // 2).abs() + bias[:, None, None]


def resized(maps: Tensor, like: Tensor) -> Tensor:
    """Resize batch × channels × rows × columns to the rows and columns of `like`."""
    return F.interpolate(maps, like.shape[2:], mode="bilinear", align_corners=False)


def _activated(maps: Tensor) -> Tensor:
    """Normalised within each image, so that there are no statistics for the sites to differ in."""
    return F.gelu(F.group_norm(maps, 1))
