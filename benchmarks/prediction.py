"""Prediction speed, with each kind of test-time adaptation."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from benchmarks.workload import CLASSES, Workload, images_per_second
from scope_flwr.adaptation.whole_site import adapted
from scope_flwr.inference.answers import SiteImages
from scope_flwr.inference.model import Model
from scope_flwr.store.model_file import Source, TrainedModel
from scope_flwr.training.batches import Images


def measure(given: Mapping[str, Any]) -> dict[str, Any]:
    work = Workload.of(given)
    shared = {name: work.values[name] for name in work.client().network.vit.layout.shared_shapes()}
    trained = TrainedModel(
        shared | work.client().network.constants,
        [Source(name, 1, shared, work.targets) for name in "abc"],
    )
    rows = np.resize(work.images.rows, max(len(work.images), 256))
    images = Images(work.images.pixels, rows, np.zeros_like(rows))

    def task(**changes: Any) -> Callable[[], int]:
        settings = work.settings.replace(**changes)
        model = Model(trained, list(map(str, range(CLASSES))), settings, work.backbone)
        return lambda: len(adapted(model, SiteImages(images)).all().rows)

    tasks = {
        "no_adaptation": task(ttablend_target="none", tta_correction=False),
        "whole_target": task(tta_scope="target", tta_correction=True),
        "batch_by_batch": task(tta_scope="batch", tta_correction=False),
    }
    rates = images_per_second(tasks, repeats=2)
    return work.describe() | {"images": len(images), "images_per_second": rates}
