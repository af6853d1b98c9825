"""The model and images that the single-process benchmarks share, and their timer."""

import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from PIL import Image
from sklearn.datasets import load_sample_images

from scope_flwr.algorithms import Arrays
from scope_flwr.algorithms.layout import Layout
from scope_flwr.algorithms.start import starting_values
from scope_flwr.config import Settings, resolve
from scope_flwr.models.adapted_vit import AdaptedViT
from scope_flwr.models.backbone import load_backbone
from scope_flwr.training.batches import Images
from scope_flwr.training.passes import Passes
from scope_flwr.training.runtime import Runtime, choose_runtime, place, should_compile
from scope_flwr.training.step import StepOptions, TrainStep

CLASSES = 7


_ON_GPU = {"model": "google/vit-base-patch16-224", "image_size": 224, "compile": "always"}
_ON_CPU = {"image_size": 112}


@dataclass(frozen=True)
class Workload:
    settings: Settings
    runtime: Runtime
    model: AdaptedViT
    values: Arrays
    images: Images
    targets: Arrays

    @classmethod
    def of(cls, given: Mapping[str, Any]) -> "Workload":
        on_gpu = choose_runtime(given.get("device", "auto")).device.type == "cuda"
        # Without private dropout every step is the dearest kind.
        settings = resolve({"private_dropout": 0, **(_ON_GPU if on_gpu else _ON_CPU), **given})
        runtime = choose_runtime(settings.device, settings.precision)
        backbone = place(load_backbone(settings.model, settings.image_size), runtime)
        layout = Layout.of(settings, backbone.width, backbone.depth, CLASSES)
        model = AdaptedViT(backbone, layout)
        rng = np.random.default_rng(0)
        values = starting_values(layout, 0)
        for slot in layout.slots:  # as after some training: at zero, B would hide most gradients
            name = slot.array("b")
            values[name] = rng.normal(0, 0.01, values[name].shape).astype(np.float32)
        model.load(values)
        count = settings.batch_size * (100 if on_gpu else 3)
        pixels = _photo_crops(settings.batch_size, settings.image_size, rng)
        images = Images(pixels, np.arange(count) % len(pixels), rng.integers(0, CLASSES, count))
        sample = Images(pixels, images.rows[:8], images.labels[:8])
        targets = Passes(model, runtime, 8).moments(sample, layout.slots)
        return cls(settings, runtime, model, values, images, targets)

    def step(self) -> TrainStep:
        compiled = should_compile(self.settings.compile, self.runtime, self.model.backbone, 0)
        return TrainStep(self.model, self.runtime, StepOptions.of(self.settings, compiled))

    def float32_model(self) -> AdaptedViT:
        backbone = load_backbone(self.settings.model, self.settings.image_size)
        exact = place(backbone, Runtime(self.runtime.device, torch.float32))
        model = AdaptedViT(exact, self.model.layout)
        model.load(self.values)
        return model

    def describe(self) -> dict[str, Any]:
        keys = ("model", "image_size", "batch_size", "compile")
        return {key: getattr(self.settings, key) for key in keys} | {
            "device": self.runtime.device.type,
            "precision": str(self.runtime.dtype).removeprefix("torch."),
        }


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


def _photo_crops(count: int, size: int, rng: np.random.Generator) -> np.ndarray:
    photos = load_sample_images().images
    crops = []
    for number in range(count):
        top, left = rng.integers(0, (200, 400))
        crop = photos[number % 2][top : top + 224, left : left + 224]
        crops.append(np.asarray(Image.fromarray(crop).resize((size, size))))
    return np.stack(crops)
