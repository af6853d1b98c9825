"""The model and images that the single-process benchmarks share, and their timer."""

import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from sklearn.datasets import load_sample_images
from torch import Tensor

from scope_flwr.algorithms import Arrays
from scope_flwr.algorithms.layout import Layout
from scope_flwr.algorithms.start import starting_values
from scope_flwr.clients.scope import ScopeClient
from scope_flwr.clients.site import Site
from scope_flwr.config import Settings, resolve
from scope_flwr.errors import ScopeError
from scope_flwr.models.backbone import load_backbone, random_backbone
from scope_flwr.models.backbones.kinds import ViTBackbone
from scope_flwr.models.network import seeded
from scope_flwr.store.site_state import SiteState
from scope_flwr.training.batches import Images
from scope_flwr.training.learner import Learner
from scope_flwr.training.runtime import Runtime, choose_runtime, place

CLASSES = 7


_ON_GPU = {"model": "google/vit-base-patch16-224", "image_size": 224}
_ON_CPU = {"image_size": 112}


@dataclass(frozen=True)
class Workload:
    settings: Settings
    runtime: Runtime
    backbone: ViTBackbone
    values: Arrays
    images: Images
    targets: Arrays
    is_random: bool

    @classmethod
    def of(cls, given: Mapping[str, Any]) -> "Workload":
        settings, is_random = settings_for(given), given.get("weights") == "random"
        runtime = choose_runtime(settings.device, settings.precision)
        backbone = place(_backbone(settings, is_random), runtime)
        layout = Layout.of(
            settings, backbone.width, backbone.depth, CLASSES, backbone.feature_width
        )
        rng = np.random.default_rng(0)
        values = starting_values(layout, 0)
        for slot in layout.slots:  # as after some training: at zero, B would hide most gradients
            name = slot.array("b")
            values[name] = rng.normal(0, 0.01, values[name].shape).astype(np.float32)
        learner = Learner(settings.replace(test_batch_size=8), CLASSES, backbone)
        learner.network.load(values)
        count = settings.batch_size * (100 if runtime.device.type == "cuda" else 3)
        pixels = _photo_crops(settings.batch_size, settings.image_size, rng)
        images = Images(pixels, np.arange(count) % len(pixels), rng.integers(0, CLASSES, count))
        sample = Images(pixels, images.rows[:8], images.labels[:8])
        targets = learner.moments(sample)
        return cls(settings, runtime, backbone, values, images, targets, is_random)

    def client(self) -> ScopeClient:
        """SCOPE's client, as in the middle of a round. It never writes its state."""
        state, classes = SiteState(Path(), "", "site"), list(map(str, range(CLASSES)))
        site = Site("site", classes, self.images, self.images, state, len(self.images))
        client = ScopeClient(self.settings, site, self.backbone)
        client.network.load(self.values)
        client.targets = self.on_device(self.targets)
        return client

    def on_device(self, arrays: Arrays) -> dict[str, Tensor]:
        return {k: torch.tensor(v, device=self.runtime.device) for k, v in arrays.items()}

    def dense_inputs(self) -> tuple[ViTBackbone, dict[str, Tensor], list[Tensor]]:
        """For the dense oracle: a float32 backbone, every tensor by name, and those that train."""
        exact = _backbone(self.settings, self.is_random)
        exact.vit.to(self.runtime.device)
        values = self.on_device(self.values)
        trained = [values[k].requires_grad_() for k, _ in self.client().network.named_parameters()]
        return exact, values, trained

    def describe(self) -> dict[str, Any]:
        keys = ("model", "image_size", "batch_size", "compile")
        return {key: getattr(self.settings, key) for key in keys} | {
            "device": self.runtime.device.type,
            "precision": str(self.runtime.dtype).removeprefix("torch."),
            "trains_in_bfloat16_on_a_cpu": self.runtime.halving != "never",
        }


def settings_for(given: Mapping[str, Any]) -> Settings:
    own = {key: value for key, value in given.items() if key != "weights"}
    on_gpu = choose_runtime(own.get("device", "auto")).device.type == "cuda"
    # With the private adapters and all patches, every step is the dearest kind.
    dearest = {"private_dropout": 0, "token_keep": 1, "local_epochs": 1, "batch_size": 32}
    return resolve({**dearest, **(_ON_GPU if on_gpu else _ON_CPU), **own})


def images_per_second(tasks: Mapping[str, Callable[[], int]], repeats: int = 5) -> dict[str, float]:
    """Each task returns its number of images. They take turns, so a busy spell hits them all."""
    rates: dict[str, list[float]] = {name: [] for name in tasks}
    for _ in range(1 + repeats):
        for name, task in tasks.items():
            started = time.perf_counter()
            count = task()
            if torch.cuda.is_available():
                torch.cuda.synchronize()
            rates[name].append(count / (time.perf_counter() - started))
    return {name: round(statistics.median(own[1:]), 2) for name, own in rates.items()}


def _backbone(settings: Settings, is_random: bool) -> ViTBackbone:
    with seeded(0):
        backbone = (random_backbone if is_random else load_backbone)(
            settings.model, settings.image_size
        )
    if not isinstance(backbone, ViTBackbone):
        raise ScopeError(f"The benchmarks time adapters, and model={settings.model} is no ViT.")
    for module in backbone.vit.modules():
        if is_random and isinstance(module, torch.nn.LayerNorm):  # Or all images look the same.
            torch.nn.init.ones_(module.weight)
    return backbone


def _photo_crops(count: int, size: int, rng: np.random.Generator) -> np.ndarray:
    photos = load_sample_images().images
    crops = []
    for number in range(count):
        top, left = rng.integers(0, (200, 400))
        crop = photos[number % 2][top : top + 224, left : left + 224]
        crops.append(np.asarray(Image.fromarray(crop).resize((size, size))))
    return np.stack(crops)
