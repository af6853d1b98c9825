"""Classify images with any method's stored arrays, adapting to them where the model does."""

import threading
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor

from scope_flwr.algorithms.correction import Correction, fit_correction
from scope_flwr.algorithms.layout import HEAD_WEIGHT
from scope_flwr.config import Settings
from scope_flwr.errors import ScopeError
from scope_flwr.inference.blending import Library
from scope_flwr.protocol.checks import Refused, check_arrays
from scope_flwr.runs.model_file import TrainedModel
from scope_flwr.training.batches import Images, in_order
from scope_flwr.training.learner import Learner
from scope_flwr.training.runtime import explain_out_of_memory

PROBE_IMAGES = 128  # enough for a mean; their lower blocks' tokens are kept meanwhile
CORRECTION_IMAGES = 4096  # the correction compares every pair of them


@dataclass(frozen=True)
class Inference:
    probabilities: np.ndarray  # images × classes
    features: np.ndarray  # images × width: before any shift
    weights: Tensor | None  # shared blocks × sources: L-TTA's mean weights
    correction: Correction | None
    shift: np.ndarray | None = None  # what site centring took from the features


class Classifier:
    def __init__(
        self, trained: TrainedModel, classes: int, settings: Settings, backbone: Any
    ) -> None:
        self.trained, self.settings = trained, settings
        self.learner = Learner(settings, classes, backbone)
        self.network = network = self.learner.network
        # A site's own model has a private trunk, and so may one that was adapted and frozen.
        self._has_trunk = any(name in trained.shared for name in network.part("trunk"))
        needed = [*network.constants, *network.besides(None if self._has_trunk else "trunk")]
        expected = network.shapes(needed)
        try:
            check_arrays("array", trained.shared, expected)
        except Refused as reason:
            if settings.protocol == "per_site" and trained.shared.keys() < expected.keys():
                raise ScopeError(
                    f"method={settings.traits.name} gives each site its own model, and has none "
                    "for all. Name a site with --site, or site= in Python."
                ) from None
            raise ScopeError(f"The model is damaged: {reason}.") from None
        network.load(trained.shared)
        self.library = None
        if trained.library and settings.blends:
            library = Library(trained.library, network.vit.layout, settings, self.learner.device)
            self.library = library if library.slots else None
        self._turn = threading.Lock()  # a blend changes the network while it lasts

    @torch.no_grad()
    def classify(self, images: Images) -> Inference:
        """Adaptation reads `images` from the start, so their order must not follow the classes."""
        with self._turn, explain_out_of_memory("test_batch_size"):
            library = self.library
            pooled, weights = (
                self._blended(library, images) if library else (self._plain(images), None)
            )
        features, correction = pooled.cpu().numpy(), self.trained.correction
        shift, centre = None, self.trained.centre
        if centre and self.settings.centres and np.isfinite(features).all():
            shift = centre.shift(features, self.trained.shared[HEAD_WEIGHT])
            pooled = pooled - pooled.new_tensor(shift)
        logits = self.network.head(pooled).cpu().numpy()
        if not np.isfinite(logits).all():
            raise ScopeError("The model's output holds NaN or infinity, so it cannot be used.")
        if self.settings.corrects:
            correction = fit_correction(features[:CORRECTION_IMAGES], logits[:CORRECTION_IMAGES])
        if correction:
            answers = correction.apply(features, logits).astype(np.float32)
        else:
            answers = self.learner.probabilities(pooled)
        return Inference(answers, features, weights, correction, shift)

    def features(self, images: Images) -> np.ndarray:
        """With no adaptation."""
        with self._turn:
            return self._plain(images).cpu().numpy()

    def frozen(self, inference: Inference) -> TrainedModel:
        """The model as `inference` adapted it, to be run without any adaptation."""
        shared = dict(self.trained.shared)
        if self.library and inference.weights is not None:
            shared |= {k: v.cpu().numpy() for k, v in self.library.blend(inference.weights).items()}
        model = TrainedModel(shared, [], inference.correction)
        return model if inference.shift is None else model.shifted(inference.shift)

    def blend_by_block(self, inference: Inference) -> dict[int, dict[str, float]]:
        if not self.library or inference.weights is None:
            return {}
        names, rows = [source.name for source in self.trained.library], inference.weights.tolist()
        return {
            slot.block: dict(zip(names, rows[self.library.row(slot)], strict=True))
            for slot in self.library.slots
        }

    def _plain(self, images: Images) -> Tensor:
        with self.network.with_trunk(self._has_trunk):
            return self.learner.features(images)

    def _blended(self, library: Library, images: Images) -> tuple[Tensor, Tensor]:
        """L-TTA. Return the features and the mean blending weights."""
        # Probing and predicting both start from the tokens below the first blended adapter.
        batches = self._lower_blocks(images, library.slots[0].block)
        if self.settings.tta_scope == "batch":
            pooled, shares = [], []
            for tokens, lower in batches:
                weights = library.weights(self._probe(library, tokens, lower))
                pooled.append(self._finish(library, tokens, library.blend(weights)))
                shares.append(weights * len(tokens) / len(images))
            return torch.cat(pooled), torch.stack(shares).sum(dim=0)
        kept = deque(islice(batches, -(-PROBE_IMAGES // self.settings.test_batch_size)))
        weights = library.weights(torch.cat([self._probe(library, *one) for one in kept], dim=1))
        blend = library.blend(weights)
        pooled = [self._finish(library, kept.popleft()[0], blend) for _ in range(len(kept))]
        pooled += [self._finish(library, tokens, blend) for tokens, _ in batches]
        return torch.cat(pooled), weights

    def _lower_blocks(self, images: Images, first: int) -> Iterator[tuple[Tensor, list[Tensor]]]:
        vit = self.network.vit
        for pixels in in_order(images, self.settings.test_batch_size, self.learner.device):
            with self.learner.runtime.autocast(), vit.using([]):
                below = vit.through(vit.embed(pixels), last=first - 1)
            yield below.tokens, below.summaries

    def _probe(self, library: Library, tokens: Tensor, lower: list[Tensor]) -> Tensor:
        with self.learner.runtime.autocast(), self.network.with_trunk(self._has_trunk):
            above = self.network.vit.through(tokens, library.slots[0].block, library.last_block)
        return torch.stack(lower + above.summaries).float()

    def _finish(self, library: Library, tokens: Tensor, blend: dict[str, Tensor]) -> Tensor:
        vit = self.network.vit
        with self.learner.runtime.autocast(), vit.using(library.slots), self.network.holding(blend):
            return vit.pool(vit.through(tokens, library.slots[0].block).tokens)
