"""Where the model looked: gradient × activation for its answer, as in LayerCAM."""

from collections.abc import Iterator
from contextlib import ExitStack

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from scope_flwr.config import VIT
from scope_flwr.config.groups.run import CLASSIFICATION
from scope_flwr.inference.model import Model
from scope_flwr.training.batches import to_pixels
from scope_flwr.training.learner import Learner

LONGEST_SIDE = 512
_SHORTEST = 224  # a smaller image is enlarged
_SMALLEST_MAP = 4  # cells a side, of a convolution that is worth drawing


def relevance(model: Model, raw: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """For images × size × size × 3 bytes, a coarse map from 0 to 1 of what spoke for `labels`."""
    with model.running() as learner:
        return _relevance(learner, raw, labels)


def _relevance(learner: Learner, raw: np.ndarray, labels: np.ndarray) -> np.ndarray:
    network, seen = learner.network, list[Tensor]()
    pixels = to_pixels(torch.from_numpy(raw).to(learner.device)).requires_grad_()
    with ExitStack() as hooks, torch.enable_grad():
        for layer in _layers(learner):
            hooks.callback(layer.register_forward_hook(lambda *call: seen.append(call[2])).remove)
        logits = network.head(learner.encode(pixels).features)
        if learner.settings.network != VIT:
            seen = [one for one in seen if one.shape[-1] >= _SMALLEST_MAP][-1:] or seen[:1]
        # What speaks for all classes alike speaks for none.
        shared = logits.mean(dim=1, keepdim=True) * (learner.settings.task == CLASSIFICATION)
        margins = (logits - shared)[np.arange(len(labels)), labels]
        gradients = torch.autograd.grad(margins.sum(), seen)
    products = [(g * one.detach()).float() for g, one in zip(gradients, seen, strict=True)]
    if learner.settings.network == VIT:
        vit = network.vit.vit
        parts = [own[:, vit.num_prefix_tokens :].sum(dim=2).clamp(min=0) for own in products]
        maps = torch.stack(parts).sum(dim=0).unflatten(1, vit.patch_embed.grid_size)
    else:
        maps = products[0].sum(dim=1).clamp(min=0)
    return (maps / maps.amax(dim=(1, 2), keepdim=True).clamp(min=1e-12)).cpu().numpy()


def shrunk(image: Image.Image) -> Image.Image:
    """At the size at which it is drawn."""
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


def _layers(learner: Learner) -> Iterator[nn.Module]:
    encoder = learner.network.encoder
    if learner.settings.network != VIT:
        return (layer for layer in encoder.modules() if isinstance(layer, nn.Conv2d))
    blocks = learner.network.vit.vit.blocks
    return (block.norm1 for block in blocks[-max(1, len(blocks) // 3) :])
