"""An augmentation: blank out a random square of each image (Cutout, DeVries and Taylor, 2017).

scope-flwr run augment=examples/extensions/augmentation.py:Cutout cutout_side=0.5
"""

from dataclasses import dataclass, field

import torch


@dataclass
class Cutout:
    """Each field is a setting of the run. This one is a share of the image's side."""

    cutout_side: float = field(default=0.3, metadata={"above": 0, "at_most": 1})

    def __call__(self, images, masks=None):
        """`images` are batch × 3 × size × size in [0, 1]. Masks come only with segmentation."""
        count, _, size, _ = images.shape
        side = round(self.cutout_side * size)
        corners = torch.randint(size - side + 1, (2, count, 1), device=images.device)
        offsets = torch.arange(size, device=images.device) - corners
        rows, columns = (offsets >= 0) & (offsets < side)
        hidden = rows[:, :, None] & columns[:, None, :]
        images = images.masked_fill(hidden[:, None], 0.5)
        # The loss ignores the pixels of a mask that hold 255.
        return images if masks is None else (images, masks.masked_fill(hidden, 255))
