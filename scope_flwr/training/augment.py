"""Augment a whole batch on its device: one resampling, a colour matrix, then a policy's changes.

The host draws the numbers for each image, so that every device sees the same augmentations.
"""

from dataclasses import dataclass, field, replace

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from scope_flwr.config.groups import AugmentationSettings
from scope_flwr.config.policies import Policy
from scope_flwr.training.batches import Images, to_pixels
from scope_flwr.training.colour_cue import LUMA, TO_YIQ, colour_cue
from scope_flwr.training.image_changes import Change, Optics, Shading, Stain, Texture
from scope_flwr.training.own_augment import OwnAugmentation

# Between these two values of the colour cue, a site goes from changing hues freely to keeping them.
IDLE_CUE, TELLING_CUE = 0.12, 0.25
LEAST_HUE = 0.03  # The share of the hue's jitter that is left where colour tells.
_CROP_AND_COLOUR = 14  # The numbers that every policy draws for an image.


@dataclass(frozen=True)
class Augmentation:
    """A site's augmentation. `draw` works on the host, and calling it on the device."""

    crop_min_area: float
    flip_prob: float
    color_jitter: float
    greyscale_prob: float
    policy: Policy = field(default_factory=Policy)
    colour_freedom: float = 1  # From 0, which keeps the hues, to 1.
    custom: OwnAugmentation | None = None

    @classmethod
    def of(cls, settings: AugmentationSettings, images: Images | None = None) -> "Augmentation":
        """Build a site's augmentation from the settings and its training images.

        A policy that spares colour keeps all hues unless it is given images with one class each.
        """
        made = cls(
            settings.crop_min_area,
            settings.flip_prob,
            settings.color_jitter,
            settings.greyscale_prob,
            Policy.of(settings),
            custom=OwnAugmentation.of(settings),
        )
        if not made.policy.spares_colour:
            return made
        has_classes = images is not None and images.masks is None and images.labels.ndim == 1
        cue = colour_cue(images) if images is not None and has_classes else 1
        return replace(made, colour_freedom=float(np.interp(cue, (IDLE_CUE, TELLING_CUE), (1, 0))))

    @property
    def changes(self) -> list[Change]:
        """The policy's changes of colour and light that act at this site, in their order."""
        policy, freedom = self.policy, self.colour_freedom
        strengths: list[tuple[Change, float]] = [
            (Stain(policy.stain), policy.stain),
            (
                Shading(policy.shading * (1 + freedom) / 2, freedom * policy.adds_colour),
                policy.shading,
            ),
            (Texture(policy.texture * freedom), policy.texture * freedom),
            (Optics(policy.optics), policy.optics),
        ]
        return [change for change, strength in strengths if strength]

    @property
    def turns(self) -> bool:
        """Whether the crop can turn, or reach past the image's edge."""
        return bool(self.policy.tilt or self.policy.any_turn or self.policy.overhang)

    def draw(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """Return a row for each image.

        It has the crop's size (2) and centre (2), a colour matrix (9) and a lift. If the policy
        has them, an angle and the numbers of each of its `changes` follow.
        """
        area = rng.uniform(self.crop_min_area, 1, count)
        widest = np.minimum(np.log(4 / 3), -np.log(area))  # the crop must fit in the image
        aspect = np.exp(widest * rng.uniform(-1, 1, count))
        size = np.sqrt(np.stack([area * aspect, area / aspect], axis=1))
        centre = (1 - size) * rng.uniform(-1, 1, (count, 2))
        size[rng.random(count) < self.flip_prob, 0] *= -1
        columns = [size, centre, *self._colours(count, rng)]
        if self.turns:
            overhang = self.policy.overhang
            size *= 1 + overhang * rng.random((count, 1))
            centre += overhang / 4 * rng.uniform(-1, 1, (count, 2))
            most = 180 if self.policy.any_turn else self.policy.tilt
            columns.append(np.radians(rng.uniform(-most, most, count)))
        columns += [change.draw(count, rng) for change in self.changes]
        return np.column_stack(columns).astype(np.float32)

    def __call__(self, raw: Tensor, draws: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """Turn batch × size × size × 3 bytes into batch × 3 × size × size pixels in [0, 1].

        Targets that are masks move with their images. A scan's views, on an axis after the batch's,
        all get the same changes. Stored features, as batch × views × width, get none.
        """
        if raw.ndim == 3:
            return raw, targets
        if raw.ndim == 5:
            views = raw.shape[1]
            of_views = (one[:, None].expand(-1, views, *one.shape[1:]) for one in (draws, targets))
            pixels, changed = self(*(one.flatten(0, 1) for one in (raw, *of_views)))
            return pixels.unflatten(0, (-1, views)), changed[::views]
        changes, has_masks = self.changes, targets.ndim == 3
        first, *rest = draws.split([_CROP_AND_COLOUR + self.turns, *(c.width for c in changes)], 1)
        pixels = augment(raw, first)
        for change, drawn in zip(changes, rest, strict=True):
            pixels = change.apply(pixels, drawn)
        targets = moved(targets, first) if has_masks else targets
        return self.custom(pixels, targets) if self.custom else (pixels, targets)

    def _colours(self, count: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        jitter, freedom = self.color_jitter, self.colour_freedom
        factors = rng.uniform(1 - jitter, 1 + jitter, (3, count))
        if freedom < 1:  # Colour is also a matter of how light and how strong it is.
            factors = 1 + (factors - 1) * (1 + freedom) / 2
        brightness, contrast, saturation = factors
        saturation[rng.random(count) < self.greyscale_prob * freedom] = 0
        hue = 2 * np.pi * rng.uniform(-jitter, jitter, count) * max(freedom, LEAST_HUE)
        # In YIQ, hue turns the two colour axes and saturation scales them.
        turn = np.zeros((count, 3, 3))
        turn[:, 0, 0] = 1
        turn[:, 1, 1] = turn[:, 2, 2] = saturation * np.cos(hue)
        turn[:, 2, 1] = saturation * np.sin(hue)
        turn[:, 1, 2] = -turn[:, 2, 1]
        matrix = np.linalg.inv(TO_YIQ) @ turn @ TO_YIQ * (brightness * contrast)[:, None, None]
        return matrix.reshape(count, 9), brightness * (1 - contrast)  # times the image's mean grey


def moved(masks: Tensor, draws: Tensor) -> Tensor:
    """Crop, flip and turn batch × size × size class indices as `augment` does their images."""
    return _resampled(masks[:, None].float(), draws, "nearest")[:, 0].long()


def augment(raw: Tensor, draws: Tensor) -> Tensor:
    """Apply only the resampling and the colour matrix. `draws` end with the lift or an angle."""
    pixels = _resampled(to_pixels(raw), draws, "bilinear")
    red, green, blue = pixels.mean(dim=(2, 3)).unbind(1)
    lift = draws[:, 13] * (LUMA[0] * red + LUMA[1] * green + LUMA[2] * blue)
    matrix = draws[:, 4:13].reshape(-1, 3, 3)
    return torch.baddbmm(lift[:, None, None], matrix, pixels.flatten(2)).clamp(0, 1).view_as(pixels)


def _resampled(maps: Tensor, draws: Tensor, mode: str) -> Tensor:
    side = maps.shape[2]
    steps = (2 * torch.arange(side, device=maps.device) + 1) / side - 1
    x, y = (draws[:, 0:2, None] * steps).unbind(1)
    x, y = torch.broadcast_tensors(x[:, None, :], y[:, :, None])
    if turns := draws.shape[1] > _CROP_AND_COLOUR:
        angle = draws[:, _CROP_AND_COLOUR, None, None]
        x, y = x * angle.cos() - y * angle.sin(), x * angle.sin() + y * angle.cos()
    grid = torch.stack([x, y], dim=3) + draws[:, None, None, 2:4]
    return F.grid_sample(maps, grid, mode, "reflection" if turns else "border", False)
