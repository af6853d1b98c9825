"""Where the model looked: gradient × activation for its answer, as in LayerCAM."""

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from scope_flwr.config.groups.run import CLASSIFICATION
from scope_flwr.inference.model import Model
from scope_flwr.training.batches import Images, to_pixels

LONGEST_SIDE = 512
_SHORTEST = 224  # a smaller image is enlarged


def relevance(model: Model, raw: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """For images × size × size × 3 bytes, a coarse map from 0 to 1 of what spoke for `labels`."""
    with model.running() as learner, torch.enable_grad():
        pixels = to_pixels(torch.from_numpy(raw).to(learner.device)).requires_grad_()

        def margins() -> Tensor:
            logits = learner.network.head(learner.encode(pixels).features)
            if model.settings.task == CLASSIFICATION:  # What speaks for all speaks for none.
                logits = logits - logits.mean(dim=1, keepdim=True)
            return logits[np.arange(len(labels)), labels].sum()

        return learner.network.encoder.relevance(margins).cpu().numpy()


def of_scan(model: Model, raw: np.ndarray, label: int) -> Image.Image:
    """Draw the view that weighed most in the answer for one scan's views × size × size × 3."""
    labels = np.array([label])
    best = model.ranked_views(Images(raw[None], np.zeros(1, int), labels), labels)[0, 0]
    heat = relevance(model, raw[None, best], labels)[0]
    return drawn(shrunk(Image.fromarray(raw[best])), heat)


def shrunk(image: Image.Image) -> Image.Image:
    """The image at the size at which it is drawn."""
    longest = max(image.size)
    scale = float(np.clip(longest, _SHORTEST, LONGEST_SIDE)) / longest
    size = (max(1, round(image.width * scale)), max(1, round(image.height * scale)))
    return image.resize(size, Image.Resampling.BICUBIC)


def drawn(shown: Image.Image, heat: np.ndarray) -> Image.Image:
    """The image, and beside it the same with the map laid over it."""
    from matplotlib import colormaps

    size = shown.size
    smooth = np.asarray(Image.fromarray(heat).resize(size, Image.Resampling.BICUBIC)).clip(0, 1)
    colours = Image.fromarray(colormaps["inferno"](smooth, bytes=True)[..., :3])
    both = Image.new("RGB", (2 * size[0], size[1]))
    both.paste(shown)
    both.paste(Image.blend(shown.convert("L").convert("RGB"), colours, 0.6), (size[0], 0))
    return both
