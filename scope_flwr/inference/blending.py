"""L-TTA, from SCOPE: blend the sources' adapters by how much a batch resembles each source."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from scope_flwr.algorithms.layout import Layout, Slot
from scope_flwr.config.groups import AdaptationSettings
from scope_flwr.models.adapter import AdapterWeights
from scope_flwr.store.model_file import Source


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
            slot: [
                stack([source.adapters[slot.array(field)] for source in sources])
                for field in AdapterWeights._fields
            ]
            for slot in self.slots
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
            slot.array(field): torch.tensordot(weights[self.row(slot)], stack, dims=1)
            for slot, stacks in self._adapters.items()
            for field, stack in zip(AdapterWeights._fields, stacks, strict=True)
        }
