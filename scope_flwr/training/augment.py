"""Augment a whole batch on its device: one resampling, then one colour matrix an image.

The host draws a few numbers an image, so that every device sees the same augmentations.
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from scope_flwr.config.groups import AugmentationSettings
from scope_flwr.training.batches import to_pixels

LUMA = (0.299, 0.587, 0.114)
_TO_YIQ = np.array([LUMA, (0.596, -0.274, -0.322), (0.211, -0.523, 0.312)])


@dataclass(frozen=True)
class Augmentation:
    crop_min_area: float
    flip_prob: float
    color_jitter: float
    greyscale_prob: float

    @classmethod
    def of(cls, settings: AugmentationSettings) -> "Augmentation":
        return cls(
            settings.crop_min_area,
            settings.flip_prob,
            settings.color_jitter,
            settings.greyscale_prob,
        )

    def draw(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """Return count × 14: the crop's size (2) and centre (2), a colour matrix (9), a lift."""
        area = rng.uniform(self.crop_min_area, 1, count)
        widest = np.minimum(np.log(4 / 3), -np.log(area))  # the crop must fit in the image
        aspect = np.exp(widest * rng.uniform(-1, 1, count))
        size = np.sqrt(np.stack([area * aspect, area / aspect], axis=1))
        centre = (1 - size) * rng.uniform(-1, 1, (count, 2))
        size[rng.random(count) < self.flip_prob, 0] *= -1

        jitter = self.color_jitter
        brightness, contrast, saturation = rng.uniform(1 - jitter, 1 + jitter, (3, count))
        saturation[rng.random(count) < self.greyscale_prob] = 0
        hue = 2 * np.pi * rng.uniform(-jitter, jitter, count)
        # In YIQ, hue turns the two colour axes and saturation scales them.
        turn = np.zeros((count, 3, 3))
        turn[:, 0, 0] = 1
        turn[:, 1, 1] = turn[:, 2, 2] = saturation * np.cos(hue)
        turn[:, 2, 1] = saturation * np.sin(hue)
        turn[:, 1, 2] = -turn[:, 2, 1]
        matrix = np.linalg.inv(_TO_YIQ) @ turn @ _TO_YIQ * (brightness * contrast)[:, None, None]
        lift = brightness * (1 - contrast)  # times the image's mean grey
        return np.column_stack([size, centre, matrix.reshape(count, 9), lift]).astype(np.float32)


def moved(masks: Tensor, draws: Tensor) -> Tensor:
    """Crop and flip batch × size × size class indices as `augment` does their images."""
    grid = _grid(masks, draws)
    return F.grid_sample(masks[:, None].float(), grid, "nearest", "border", False)[:, 0].long()


def augment(raw: Tensor, draws: Tensor) -> Tensor:
    """Turn batch × size × size × 3 bytes into batch × 3 × size × size pixels in [0, 1]."""
    grid = _grid(raw, draws)
    pixels = F.grid_sample(to_pixels(raw), grid, padding_mode="border", align_corners=False)
    red, green, blue = pixels.mean(dim=(2, 3)).unbind(1)
    lift = draws[:, 13] * (LUMA[0] * red + LUMA[1] * green + LUMA[2] * blue)
    matrix = draws[:, 4:13].reshape(-1, 3, 3)
    return torch.baddbmm(lift[:, None, None], matrix, pixels.flatten(2)).clamp(0, 1).view_as(pixels)


def _grid(batch: Tensor, draws: Tensor) -> Tensor:
    side = batch.shape[1]
    steps = (2 * torch.arange(side, device=batch.device) + 1) / side - 1
    x, y = (draws[:, 0:2, None] * steps + draws[:, 2:4, None]).unbind(1)
    return torch.stack(torch.broadcast_tensors(x[:, None, :], y[:, :, None]), dim=3)
