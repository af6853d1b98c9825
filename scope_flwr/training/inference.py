"""Classify images as an unseen site does: no private trunk, and test-time adaptation."""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice

import numpy as np
import torch
from scipy.special import softmax
from torch import Tensor

from scope_flwr.algorithms.correction import Correction, fit_correction
from scope_flwr.algorithms.layout import Layout
from scope_flwr.config import Settings
from scope_flwr.models.adapted_vit import AdaptedViT, Adapters
from scope_flwr.models.backbone import Backbone
from scope_flwr.runs.model_file import TrainedModel
from scope_flwr.training.batches import Images, in_order
from scope_flwr.training.blending import Library
from scope_flwr.training.passes import Passes
from scope_flwr.training.runtime import Runtime, explain_out_of_memory

PROBE_IMAGES = 128  # enough for a mean; their lower blocks' tokens are kept meanwhile
CORRECTION_IMAGES = 4096  # the correction compares every pair of them


@dataclass(frozen=True)
class Inference:
    probabilities: np.ndarray  # images × classes
    features: np.ndarray  # images × width: the final class tokens
    weights: Tensor | None  # shared blocks × sources: L-TTA's mean weights
    correction: Correction | None


class UnseenSite:
    def __init__(
        self,
        trained: TrainedModel,
        classes: int,
        settings: Settings,
        backbone: Backbone,
        runtime: Runtime,
    ) -> None:
        self.trained, self.settings, self.runtime = trained, settings, runtime
        self.layout = Layout.of(settings, backbone.width, backbone.depth, classes)
        self.model = AdaptedViT(backbone, self.layout)
        self.model.load(trained.shared)
        # A model that was adapted and frozen may hold blended private adapters too.
        slots = [slot for slot in self.layout.slots if slot.array("a") in trained.shared]
        self._global = self.model.adapters(slots)
        self._adapts = settings.ttablend_target != "none"
        self.library = None
        if trained.library and self._adapts:
            library = Library(trained.library, self.layout, settings, self.model.device)
            self.library = library if library.slots else None

    @torch.no_grad()
    def classify(self, images: Images) -> Inference:
        """Adaptation reads `images` from the start, so their order must not follow the classes."""
        with explain_out_of_memory("test_batch_size"):
            pooled, weights = self._run(images)
        features, logits = pooled.cpu().numpy(), self.model.logits(pooled).cpu().numpy()
        correction = self.trained.correction
        if self._adapts and self.settings.tta_correction:
            correction = fit_correction(features[:CORRECTION_IMAGES], logits[:CORRECTION_IMAGES])
        answers = correction.apply(features, logits) if correction else softmax(logits, axis=1)
        return Inference(answers.astype(np.float32), features, weights, correction)

    def frozen(self, inference: Inference) -> TrainedModel:
        """The model as `inference` adapted it, to be run with ttablend_target=none."""
        shared = dict(self.trained.shared)
        if self.library and inference.weights is not None:
            for slot, own in self.library.blend(inference.weights).items():
                shared |= {slot.array(f): v.cpu().numpy() for f, v in own._asdict().items()}
        return TrainedModel(shared, [], inference.correction)

    def blend_by_block(self, inference: Inference) -> dict[int, dict[str, float]]:
        if not self.library or inference.weights is None:
            return {}
        names, rows = [source.name for source in self.trained.library], inference.weights.tolist()
        return {
            slot.block: dict(zip(names, rows[self.library.row(slot)], strict=True))
            for slot in self.library.slots
        }

    def features(self, images: Images) -> np.ndarray:
        """The global model's final class tokens, with no adaptation."""
        passes = Passes(self.model, self.runtime, self.settings.test_batch_size)
        return passes.features(images, list(self._global))

    def _run(self, images: Images) -> tuple[Tensor, Tensor | None]:
        """Return the final class tokens and the mean blending weights."""
        library, size = self.library, self.settings.test_batch_size
        # Probing and predicting both start from the tokens below the first blended adapter.
        first = library.slots[0].block if library else 1
        batches = self._lower_blocks(images, first)
        if library is None:
            return torch.cat([self._finish(x, self._global, first) for x, _ in batches]), None
        if self.settings.tta_scope == "batch":
            pooled, weights = [], []
            for x, lower in batches:
                own = library.weights(self._probe(library, x, lower, first))
                pooled.append(self._finish(x, library.blend(own), first))
                weights.append(own * len(x) / len(images))
            return torch.cat(pooled), torch.stack(weights).sum(dim=0)
        kept = deque(islice(batches, -(-PROBE_IMAGES // size)))
        probes = [self._probe(library, x, lower, first) for x, lower in kept]
        own = library.weights(torch.cat(probes, dim=1))
        blended = library.blend(own)
        pooled = [self._finish(kept.popleft()[0], blended, first) for _ in range(len(kept))]
        pooled += [self._finish(x, blended, first) for x, _ in batches]
        return torch.cat(pooled), own

    def _lower_blocks(self, images: Images, first: int) -> Iterator[tuple[Tensor, list[Tensor]]]:
        for pixels in in_order(images, self.settings.test_batch_size, self.model.device):
            with self.runtime.autocast():
                out = self.model.run(self.model.embed(pixels), {}, last=first - 1)
            yield out.tokens, out.features

    def _probe(self, library: Library, x: Tensor, lower: list[Tensor], first: int) -> Tensor:
        with self.runtime.autocast():
            out = self.model.run(x, self._global, first=first, last=library.last_block)
        return torch.stack(lower + out.features).float()

    def _finish(self, x: Tensor, adapters: Adapters, first: int) -> Tensor:
        with self.runtime.autocast():
            return self.model.pooled(self.model.run(x, adapters, first=first).tokens)
