"""Classify images with any method's stored arrays, adapting only to a whole site's."""

import copy
import threading
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor

from scope_flwr.algorithms.correction import Correction, fit_correction
from scope_flwr.algorithms.layout import HEAD_WEIGHT
from scope_flwr.config import Settings
from scope_flwr.config.groups.run import CLASSIFICATION
from scope_flwr.errors import ScopeError
from scope_flwr.inference.blending import Library
from scope_flwr.models.adapted_vit import Pass
from scope_flwr.protocol.checks import Refused, check_arrays
from scope_flwr.store.model_file import TrainedModel
from scope_flwr.training.batches import Images, in_order
from scope_flwr.training.learner import Learner, pooled
from scope_flwr.training.runtime import explain_out_of_memory

PROBE_IMAGES = 128  # enough for a mean; their lower blocks' tokens are kept meanwhile
FITTED_IMAGES = 4096  # the rest adapt as these did. The correction compares every pair of them


@dataclass(frozen=True)
class Adaptation:
    """What a model has learnt from a site's unlabelled images."""

    weights: Tensor | None  # shared blocks × sources: L-TTA's mean weights
    shift: np.ndarray | None  # what site centring takes from the features
    correction: Correction | None


@dataclass(frozen=True)
class Inference(Adaptation):
    probabilities: np.ndarray  # images × classes
    features: np.ndarray  # images × width: before any shift
    unfamiliar: np.ndarray | None  # if the model can tell


class Classifier:
    """A model that answers each image alone, unless the images are a `whole_site`'s.

    Unlabelled images cannot show whether they are a site's usual mix or one class in a new style,
    and adapting to the second spoils it. So only the caller can say that they are a whole site's.
    """

    def __init__(
        self,
        trained: TrainedModel,
        classes: int,
        settings: Settings,
        backbone: Any,
        *,
        whole_site: bool = False,
    ) -> None:
        self.trained, self.settings, self.whole_site = trained, settings, whole_site
        self.learner = Learner(settings, classes, backbone)
        self.network = network = self.learner.network
        # A site's own model has a private trunk, and so may one that was adapted and frozen.
        self.has_trunk = any(name in trained.shared for name in network.part("trunk"))
        needed = [*network.constants, *network.besides(None if self.has_trunk else "trunk")]
        expected = network.shapes(needed)
        try:
            check_arrays("array", trained.shared, expected)
        except Refused as reason:
            if not settings.has_one_model and trained.shared.keys() < expected.keys():
                raise ScopeError(
                    f"method={settings.traits.name} gives each site its own model, and has none "
                    "for all. Name a site with --site, or site= in Python."
                ) from None
            raise ScopeError(f"The model is damaged: {reason}.") from None
        network.load(trained.shared)
        self.library = self._library()
        self._turn = threading.Lock()  # a blend changes the network while it lasts

    def given(self, *, whole_site: bool) -> "Classifier":
        """The same network, for images that are a whole site's or for any images."""
        other = copy.copy(self)
        other.whole_site = whole_site
        other.library = other._library()
        return other

    @property
    def adapts(self) -> bool:
        """Whether an answer can depend on the other images of its call."""
        return self.whole_site and self.settings.adapts

    def _library(self) -> Library | None:
        sources, settings = self.trained.library, self.settings
        if not (self.whole_site and sources and settings.blends):
            return None
        library = Library(sources, self.network.vit.layout, settings, self.learner.device)
        return library if library.slots else None

    def classify(self, images: Images) -> Inference:
        """Adaptation reads `images` from the start, so their order must not follow the classes."""
        parts: list[np.ndarray] = []
        weights = self.encode(images, parts.append)
        features = np.concatenate(parts)
        adaptation = self.adapt(features[:FITTED_IMAGES], weights)
        raw = images.read() if self.settings.is_dense else None
        probabilities, unfamiliar = self.answer(features, adaptation, raw), self.flag(features)
        return Inference(
            **vars(adaptation),
            probabilities=probabilities,
            features=features,
            unfamiliar=unfamiliar,
        )

    def without_adapting(self, images: Images, inference: Inference) -> np.ndarray:
        """The probabilities that the images of `inference` get one at a time."""
        alone = self.given(whole_site=False)
        features = self.features(images) if self.library else inference.features
        raw = images.read() if self.settings.is_dense else None
        return alone.answer(features, alone.adapt(features, None), raw)

    @torch.no_grad()
    def encode(self, images: Images, keep: Callable[[np.ndarray], object]) -> Tensor | None:
        """Hand `keep` the features, part by part. Return L-TTA's weights, if it blends."""
        with self._turn, explain_out_of_memory("test_batch_size"):
            if self.library:
                return self._blended(self.library, images, lambda part: keep(part.cpu().numpy()))
            for chunk in images.chunks(self.learner.task.chunk):
                keep(self._plain(chunk).cpu().numpy())
        return None

    def adapt(self, features: np.ndarray, weights: Tensor | None) -> Adaptation:
        """Learn from the features that `encode` gave, if they are a whole site's."""
        trained, shift = self.trained, None
        if not self.adapts:
            return Adaptation(None, None, trained.correction)
        if trained.centre and self.settings.centres and np.isfinite(features).all():
            shift = trained.centre.shift(features, trained.shared[HEAD_WEIGHT])
        correction = trained.correction
        if self.settings.corrects:
            logits = self._logits(self._shifted(features, shift))
            uncentre = 0 if shift is None else trained.shared[HEAD_WEIGHT] @ shift
            correction = fit_correction(features, logits, trained.calibration is not None, uncentre)
        return Adaptation(weights, shift, correction)

    def answer(
        self, features: np.ndarray, adaptation: Adaptation, raw: np.ndarray | None = None
    ) -> np.ndarray:
        """Each image's probabilities. They depend on no other of these images."""
        logits = self._logits(shifted := self._shifted(features, adaptation.shift))
        if adaptation.correction:
            answers = adaptation.correction.apply(features, logits).astype(np.float32)
        else:
            answers = self.learner.probabilities(shifted, raw)
        calibration = self.trained.calibration if self.settings.task == CLASSIFICATION else None
        return calibration.apply(answers) if calibration else answers

    def flag(self, features: np.ndarray) -> np.ndarray | None:
        """Before any shift, or a batch of guitars would be centred into place."""
        return (
            self.trained.familiarity.flags(pooled(features)) if self.trained.familiarity else None
        )

    def features(self, images: Images) -> np.ndarray:
        """With no adaptation."""
        with self._turn:
            return self._plain(images).cpu().numpy()

    def frozen(self, adaptation: Adaptation) -> TrainedModel:
        """The model as it has adapted, to be run without any adaptation."""
        shared = dict(self.trained.shared)
        if self.library and adaptation.weights is not None:
            shared |= {
                k: v.cpu().numpy() for k, v in self.library.blend(adaptation.weights).items()
            }
        changes: dict[str, Any] = {
            "library": [],
            "centre": None,
            "correction": adaptation.correction,
        }
        model = replace(self.trained, shared=shared, **changes)
        return model if adaptation.shift is None else model.shifted(adaptation.shift)

    def blend_by_block(self, inference: Inference) -> dict[int, dict[str, float]]:
        if not self.library or inference.weights is None:
            return {}
        names, rows = [source.name for source in self.trained.library], inference.weights.tolist()
        return {
            slot.block: dict(zip(names, rows[self.library.row(slot)], strict=True))
            for slot in self.library.slots
        }

    def _shifted(self, features: np.ndarray, shift: np.ndarray | None) -> Tensor:
        shifted = features if shift is None else features - shift
        return torch.tensor(shifted, device=self.learner.device)

    @torch.no_grad()
    def _logits(self, features: Tensor) -> np.ndarray:
        logits = self.network.head(features).cpu().numpy()
        if not np.isfinite(logits).all():
            raise ScopeError("The model's output holds NaN or infinity, so it cannot be used.")
        return logits

    def _plain(self, images: Images) -> Tensor:
        with self.network.with_trunk(self.has_trunk):
            return self.learner.features(images)

    def _blended(
        self, library: Library, images: Images, keep: Callable[[Tensor], object]
    ) -> Tensor:
        """L-TTA. Return the mean blending weights."""
        # Probing and predicting both start from the tokens below the first blended adapter.
        batches = self._lower_blocks(images, library.slots[0].block)
        if self.settings.tta_scope == "batch":
            shares = []
            for below in batches:
                weights = library.weights(self._probe(library, below))
                keep(self._finish(library, below, library.blend(weights)))
                shares.append(weights * len(below.tokens) / len(images))
            return torch.stack(shares).sum(dim=0)
        kept = deque(islice(batches, -(-PROBE_IMAGES // self.settings.test_batch_size)))
        weights = library.weights(torch.cat([self._probe(library, one) for one in kept], dim=1))
        blend = library.blend(weights)
        while kept:
            keep(self._finish(library, kept.popleft(), blend))
        for below in batches:
            keep(self._finish(library, below, blend))
        return weights

    def _lower_blocks(self, images: Images, first: int) -> Iterator[Pass]:
        vit = self.network.vit
        for pixels in in_order(images, self.settings.test_batch_size, self.learner.device):
            with self.learner.runtime.autocast(), vit.using([]):
                below = vit.through(vit.embed(pixels), last=first - 1)
            yield below

    def _probe(self, library: Library, below: Pass) -> Tensor:
        with self.learner.runtime.autocast(), self.network.with_trunk(self.has_trunk):
            above = self.network.vit.through(
                below.tokens, library.slots[0].block, library.last_block
            )
        return torch.stack(below.summaries + above.summaries).float()

    def _finish(self, library: Library, below: Pass, blend: dict[str, Tensor]) -> Tensor:
        vit = self.network.vit
        with self.learner.runtime.autocast(), vit.using(library.slots), self.network.holding(blend):
            above = vit.through(below.tokens, library.slots[0].block)
            return vit.pool(above.tokens, below.taps + above.taps)
