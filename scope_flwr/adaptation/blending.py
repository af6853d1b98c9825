"""L-TTA, from SCOPE: blend the sources' adapters by how much a batch resembles each source."""

from collections import deque
from collections.abc import Iterator, Sequence
from itertools import islice

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from scope_flwr.algorithms.layout import Layout, Slot
from scope_flwr.config.groups import AdaptationSettings
from scope_flwr.data.row_file import RowFile
from scope_flwr.inference.answers import SiteImages
from scope_flwr.inference.model import Model
from scope_flwr.models.adapted_vit import BlockOutputs
from scope_flwr.models.products import in_training_precision
from scope_flwr.store.model_file import Source
from scope_flwr.training.batches import Images, in_order
from scope_flwr.training.learner import Learner
from scope_flwr.training.runtime import explain_out_of_memory

PROBE_IMAGES = 128  # These are enough for a mean. Their lower blocks' tokens are kept meanwhile.
GLANCED_IMAGES = 32  # These are enough to see that the sources' shares would be even.


class Library:
    """The sources' adapters and moments, stacked on the device with the source first."""

    def __init__(
        self,
        sources: Sequence[Source],
        layout: Layout,
        settings: AdaptationSettings,
        device: torch.device,
    ) -> None:
        def stack(arrays: list[np.ndarray]) -> Tensor:
            return torch.tensor(np.stack(arrays), device=device)

        self._layout, self._settings = layout, settings
        self.slots = layout.slots if settings.ttablend_target == "both" else layout.shared_slots
        self._mean = stack([source.moments["mean"] for source in sources])
        self._std = (stack([source.moments["var"] for source in sources]) + 1e-8).sqrt()
        self._adapters = {
            (slot, name): stack([source.adapters[name] for source in sources])
            for slot in self.slots
            for name in layout.adapter_shapes([slot])
        }

    @property
    def last_block(self) -> int:
        """The last block whose features are needed."""
        return max((self.judging_block(slot) for slot in self.slots), default=0)

    def judging_block(self, slot: Slot) -> int:
        """The block whose features decide an adapter's blend."""
        if self._settings.ttablend_target == "shared":
            return self._layout.depth
        # A private block has no moments, so it follows the first shared block.
        return max(slot.block, self._layout.private_blocks + 1)

    def row(self, slot: Slot) -> int:
        """An adapter's row of the weights."""
        return self.judging_block(slot) - self._layout.private_blocks - 1

    def weights(self, features: Tensor) -> Tensor:
        """Turn the first shared blocks' features, blocks × batch × width, into blocks × sources.

        w_k = softmax_k(inv_temp · cos(f / σ_k, μ_k / σ_k)), or without the divisions.
        """
        settings = self._settings
        if settings.batch_agg_type == "pre_similarity":
            features = features.mean(dim=1, keepdim=True)
        mean, std = (moment[:, : len(features), None] for moment in (self._mean, self._std))
        if settings.normalize_features and settings.domain_tracker == "offline_cosine_muvar":
            features, mean = features / std, mean / std
        cosines = F.cosine_similarity(features, mean, dim=-1).mean(dim=-1)
        return (settings.inv_temp * cosines).softmax(dim=0).t()

    def blend(self, weights: Tensor) -> dict[str, Tensor]:
        """Each adapter's arrays as Σ_k w_k · the array of source k, by their names."""
        return {
            name: torch.tensordot(weights[self.row(slot)], stack, dims=1)
            for (slot, name), stack in self._adapters.items()
        }


class Blending:
    """The adaptation. After `fit`, `weights` has each block's share of each source site."""

    name = "the blend of adapters"

    def __init__(self) -> None:
        self.weights: dict[int, dict[str, float]] = {}

    @torch.no_grad()
    def fit(self, model: Model, images: SiteImages) -> Model:
        """Return the model with its library's adapters blended for these images.

        It is returned as it is if the images resemble all sources alike, within `blend_margin`.
        The pass that probes the images also gives their features, which `images` then keeps. With
        `tta_scope=batch` each batch has those of its own blend, and the model the mean blend.
        """
        sources = model.trained.library
        if not sources:
            return model
        # The passes swap blends in and out, so they get a network that nobody else holds.
        learner, features = model.loaded(), RowFile()
        library = Library(sources, learner.network.vit.layout, model.settings, learner.device)
        if not library.slots:
            return model
        passes, settings = _Passes(learner, library, images.images), model.settings
        with explain_out_of_memory("test_batch_size"):
            if settings.may_skip_blend and settings.blend_margin:
                # An even blend is one more average of the sites, and costs a pass over the images.
                self._keep(passes.glance(), library, sources)
                largest = max(max(shares.values()) for shares in self.weights.values())
                if largest * len(sources) < 1 + settings.blend_margin:
                    return model
            self._keep(weights := passes.encode(features), library, sources)
        blend = {name: array.cpu().numpy() for name, array in library.blend(weights).items()}
        images.keep(blended := model.with_arrays(blend), features)
        return blended

    def _keep(self, weights: Tensor, library: Library, sources: Sequence[Source]) -> None:
        names, rows = [source.name for source in sources], weights.tolist()
        self.weights = {
            slot.block: dict(zip(names, rows[library.row(slot)], strict=True))
            for slot in library.slots
        }


class _Passes:
    """Probing and answering both start from the tokens below the first blended adapter."""

    def __init__(self, learner: Learner, library: Library, images: Images) -> None:
        self._learner, self._library, self._vit = learner, library, learner.network.vit
        self._first = library.slots[0].block
        self._images = images
        self._views = images.views  # of each scan. They pass the blocks as images do.

    def glance(self) -> Tensor:
        """Return rough blending weights, from the first few images."""
        few = self._images.some(slice(GLANCED_IMAGES))
        with in_training_precision():
            probed = [self._probe(below) for below in self._lower_blocks(few)]
        return self._library.weights(torch.cat(probed, dim=1))

    def encode(self, features: RowFile) -> Tensor:
        """Add each image's features to `features`, and return the mean blending weights."""
        library, settings, images = self._library, self._learner.settings, self._images
        batches = self._lower_blocks(images)
        if settings.tta_scope == "batch":
            shares = []
            for below in batches:
                weights = library.weights(self._probe(below))
                features.extend(self._finish(below, library.blend(weights)))
                shares.append(weights * len(below.tokens) / len(images) / (self._views or 1))
            return torch.stack(shares).sum(dim=0)
        probed = deque(islice(batches, -(-PROBE_IMAGES // settings.test_batch_size)))
        weights = library.weights(torch.cat([self._probe(below) for below in probed], dim=1))
        blend = library.blend(weights)
        while probed:
            features.extend(self._finish(probed.popleft(), blend))
        for below in batches:
            features.extend(self._finish(below, blend))
        return weights

    def _lower_blocks(self, images: Images) -> Iterator[BlockOutputs]:
        learner, vit = self._learner, self._vit
        for pixels in in_order(images, learner.settings.test_batch_size, learner.device):
            with learner.runtime.autocast(), vit.using([]):
                below = vit.through(vit.embed(pixels.flatten(0, -4)), last=self._first - 1)
            yield below

    def _probe(self, below: BlockOutputs) -> Tensor:
        with self._learner.runtime.autocast(), self._vit.using(self._vit.layout.shared_slots):
            above = self._vit.through(below.tokens, self._first, self._library.last_block)
        summaries = torch.stack(below.summaries + above.summaries).float()
        return summaries.unflatten(1, (-1, self._views)).mean(dim=2) if self._views else summaries

    def _finish(self, below: BlockOutputs, blend: dict[str, Tensor]) -> np.ndarray:
        learner, vit = self._learner, self._vit
        with (
            learner.runtime.autocast(),
            vit.using(self._library.slots),
            learner.network.holding(blend),
        ):
            above = vit.through(below.tokens, self._first)
            features = vit.pool(above.tokens, below.taps + above.taps)
        if self._views:
            features = learner.network.pooled(features.unflatten(0, (-1, self._views)))
        return features.cpu().numpy()
