"""Passes over a client's images that train nothing."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from scope_flwr.algorithms import Arrays, ridge
from scope_flwr.algorithms.layout import Slot
from scope_flwr.algorithms.scores import tally
from scope_flwr.models.adapted_vit import AdaptedViT
from scope_flwr.training.batches import Images, in_order
from scope_flwr.training.moments import Moments
from scope_flwr.training.runtime import Runtime, explain_out_of_memory

_RIDGE_CHUNK = 4096  # images a product: enough to be quick, and memory stays bounded


@dataclass(frozen=True)
class Passes:
    model: AdaptedViT
    runtime: Runtime
    batch_size: int

    def score(self, images: Images, slots: Sequence[Slot]) -> np.ndarray:
        """Per-class counts of right answers, with the adapters of `slots` in use."""
        with torch.no_grad():
            answers = [self.model.logits(z).argmax(1) for z, _ in self._run(images, slots)]
        predicted = torch.cat(answers).cpu().numpy() if answers else images.labels
        return tally(images.labels, predicted, self.model.layout.classes)

    def features(self, images: Images, slots: Sequence[Slot]) -> np.ndarray:
        """The final class tokens."""
        return torch.cat([z for z, _ in self._run(images, slots)]).cpu().numpy()

    def moments(self, images: Images, slots: Sequence[Slot]) -> Arrays:
        moments = Moments()
        for _, features in self._run(images, slots):
            moments.add(features)
        return moments.arrays()

    def head_statistics(self, images: Images, class_weights: np.ndarray) -> Arrays:
        """The bare backbone's sums for the closed-form head."""
        total: Arrays = {}
        for start in range(0, len(images), _RIDGE_CHUNK):
            part = slice(start, start + _RIDGE_CHUNK)
            chunk = Images(images.pixels, images.rows[part], images.labels[part])
            sums = ridge.statistics(self.features(chunk, []), chunk.labels, class_weights)
            total = {name: total.get(name, 0) + value for name, value in sums.items()}
        return total

    def _run(self, images: Images, slots: Sequence[Slot]) -> Iterator[tuple[Tensor, Tensor]]:
        model, adapters = self.model, self.model.adapters(slots)
        for pixels in in_order(images, self.batch_size, model.device):
            with torch.no_grad(), self.runtime.autocast(), explain_out_of_memory("test_batch_size"):
                out = model.run(model.embed(pixels), adapters)
                result = model.pooled(out.tokens), torch.stack(out.features).float()
            yield result
