"""The changes of colour and light that a policy adds to the crop and the colour matrix.

Each has a `draw`, which gives a row of numbers for each image, and an `apply`, which takes those
rows and batch × 3 × size × size pixels in [0, 1]. No shape depends on what was drawn, so a CUDA
graph can replay them.
"""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F


@dataclass(frozen=True)
class Stain:
    """Mixes the channels' optical densities, as another dye, lamp or white balance would."""

    strength: float
    width: ClassVar = 12

    def draw(self, count: int, rng: np.random.Generator) -> np.ndarray:
        spread = self.strength * rng.uniform(-1, 1, (count, 13))
        mix = (np.eye(3).ravel() + 0.25 * spread[:, :9]) * np.exp(0.5 * spread[:, 12:])
        return np.column_stack([mix, 0.2 * spread[:, 9:12]])

    def apply(self, pixels: Tensor, drawn: Tensor) -> Tensor:
        floor = 0.02  # Black would otherwise have an infinite density.
        logs = ((pixels + floor) / (1 + floor)).log().flatten(2)
        logs = torch.baddbmm(drawn[:, 9:, None], drawn[:, :9].reshape(-1, 3, 3), logs)
        return (logs.exp() * (1 + floor) - floor).clamp(0, 1).view_as(pixels)


@dataclass(frozen=True)
class Texture:
    """Blends an image with what a small random network makes of it. Shapes stay, and looks change.

    The idea is that of Xu et al., ICLR 2021, and Ouyang et al., IEEE TMI 2023.
    """

    chance: float
    layers: ClassVar = 3
    width: ClassVar = layers * 84 + 2

    def draw(self, count: int, rng: np.random.Generator) -> np.ndarray:
        kernels = rng.normal(0, 27**-0.5, (count, self.layers, 9, 9))
        # Half of the layers see one pixel only, and so change colours and not edges.
        pointwise = rng.random((count, self.layers, 1, 1)) < 0.5
        kernels = np.where(pointwise, 3 * kernels * (np.arange(9) == 4), kernels)
        biases = rng.normal(0, 0.1, (count, self.layers, 3))
        layers = np.concatenate([kernels.reshape(count, self.layers, 81), biases], axis=2)
        share = rng.uniform(0.3, 1, count) * (rng.random(count) < self.chance)
        return np.column_stack([layers.reshape(count, -1), rng.uniform(0.3, 0.7, count), share])

    def apply(self, pixels: Tensor, drawn: Tensor) -> Tensor:
        maps = (pixels - 0.5).flatten(0, 1)[None]  # Each image is a group of one convolution.
        for number, layer in enumerate(drawn[:, :-2].split(84, dim=1)):
            maps = F.pad(F.leaky_relu(maps) if number else maps, [1] * 4, mode="replicate")
            kernels, biases = layer[:, :81].reshape(-1, 3, 3, 3), layer[:, 81:].flatten()
            maps = F.conv2d(maps, kernels, biases, groups=len(pixels))
        made, axes = maps.reshape(pixels.shape), (1, 2, 3)
        spread, mean = torch.std_mean(made, axes, keepdim=True)
        level, share = drawn[:, -2:, None, None, None].unbind(1)
        made = (made - mean) / (spread + 1e-4) * pixels.std(axes, keepdim=True) + level
        return torch.lerp(pixels, made, share).clamp(0, 1)


@dataclass(frozen=True)
class Shading:
    """Adds a smooth field of light and shade, as uneven lighting or a scanner's coil would."""

    strength: float
    colour: float  # How much of the field differs between the channels.
    cells: ClassVar = 5
    width: ClassVar = 3 * cells**2

    def draw(self, count: int, rng: np.random.Generator) -> np.ndarray:
        grey, tint = (rng.normal(size=(count, channels, self.cells**2)) for channels in (1, 3))
        depth = self.strength * rng.uniform(-1, 1, (count, 1, 1)).clip(0)
        return (depth * (grey + 0.5 * self.colour * tint)).reshape(count, -1)

    def apply(self, pixels: Tensor, drawn: Tensor) -> Tensor:
        coarse = drawn.reshape(-1, 3, self.cells, self.cells)
        field = F.interpolate(coarse, pixels.shape[2:], mode="bilinear", align_corners=True)
        return (pixels + field).clamp(0, 1)


@dataclass(frozen=True)
class Optics:
    """Blurs or sharpens, and changes the gamma."""

    strength: float
    width: ClassVar = 2

    def draw(self, count: int, rng: np.random.Generator) -> np.ndarray:
        blur, log_gamma = self.strength * rng.uniform((-0.7, -0.3), (1, 0.3), (count, 2)).T
        return np.column_stack([blur, np.exp(log_gamma)])

    def apply(self, pixels: Tensor, drawn: Tensor) -> Tensor:
        blur, gamma = drawn[:, :, None, None, None].unbind(1)
        soft = F.pad(pixels, [2] * 4, mode="replicate")
        for axis in (2, 2, 3, 3):  # Two 3 × 3 means. Torch's pooling is slow on a CPU.
            length = soft.shape[axis] - 2
            first, second, third = (soft.narrow(axis, start, length) for start in range(3))
            soft = first + second + third
        soft = soft / 81
        return torch.lerp(pixels, soft, blur).clamp(0, 1) ** gamma


Change = Stain | Texture | Shading | Optics
