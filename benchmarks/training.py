"""Three training steps: the product's, a plain baseline, and the bare backbone."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from PIL import Image
from torchvision import transforms

from benchmarks.workload import CLASSES, Workload, images_per_second
from scope_flwr.models.encoding import compiled
from scope_flwr.protocol.common import TrainRequest, Update
from scope_flwr.wire import TRAIN, Step
from tests.oracle import dense_loss


def measure(given: Mapping[str, Any]) -> dict[str, Any]:
    work = Workload.of(given)
    rates = images_per_second(
        {"product": _product(work), "backbone": _backbone(work), "baseline": _baseline(work)}
    )
    return {
        "speedup_over_baseline": round(rates["product"] / rates["baseline"], 3),
        "cost_over_backbone": round(rates["backbone"] / rates["product"], 3),
        "training": work.describe() | {"images_per_second": rates},
    }


def _product(work: Workload) -> Callable[[], int]:
    """A client's own loop: reading, augmenting, all the losses, the optimiser and the moments."""
    client = work.client()

    def task() -> int:
        client.network.load(work.values)
        client.train(Step(TRAIN, 1), TrainRequest(), Update())
        return len(work.images) * (work.settings.local_epochs or 1)

    return task


def _backbone(work: Workload) -> Callable[[], int]:
    """timm's frozen model, forward and then backward to its tokens, as the product runs it."""
    vit, size, side = work.backbone.vit, work.settings.batch_size, work.settings.image_size
    call = compiled(_call) if work.settings.compile == "always" else _call
    pixels = torch.randn(size, 3, side, side, device=work.runtime.device)

    def task() -> int:
        for _ in range(len(work.images) // size):
            with work.runtime.autocast():
                tokens = vit.norm_pre(vit._pos_embed(vit.patch_embed(pixels))).requires_grad_()
                for block in vit.blocks:
                    tokens = call(block, tokens)
                features = vit.norm(tokens)[:, 0]
            features.float().square().mean().backward()
        return len(work.images)

    return task


def _call(block: Any, tokens: torch.Tensor) -> torch.Tensor:
    return block(tokens)


def _baseline(work: Workload) -> Callable[[], int]:
    """The tests' dense oracle: float32, eager, and each image augmented in Pillow."""
    settings, device = work.settings, work.runtime.device
    backbone, values, trained = work.dense_inputs()
    augment = transforms.Compose(
        [
            transforms.RandomResizedCrop(settings.image_size, (settings.crop_min_area, 1)),
            transforms.RandomHorizontalFlip(settings.flip_prob),
            transforms.ColorJitter(*[settings.color_jitter] * 4),
            transforms.RandomGrayscale(settings.greyscale_prob),
            transforms.ToTensor(),
        ]
    )
    optimizer = torch.optim.AdamW(trained, lr=1e-4)
    targets = work.on_device(work.targets)
    counts = torch.tensor(np.bincount(work.images.labels, minlength=CLASSES), device=device)
    batch = np.arange(settings.batch_size)

    def task() -> int:
        steps = max(len(work.images) // len(batch) // 10, 1)
        for _ in range(steps):
            images = [augment(Image.fromarray(image)) for image in work.images.read(batch)]
            pixels = torch.stack(images).to(device)
            labels = torch.tensor(work.images.labels[batch], device=device)
            optimizer.zero_grad()
            dense_loss(backbone, values, pixels, labels, settings, counts, targets).backward()
            optimizer.step()
        return steps * len(batch)

    return task
