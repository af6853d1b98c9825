"""A trained model: pixels in, features and probabilities out."""

import functools
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch

from scope_flwr.algorithms import Arrays
from scope_flwr.algorithms.layout import HEAD_BIAS, HEAD_WEIGHT
from scope_flwr.config import Settings
from scope_flwr.config.groups.run import CLASSIFICATION
from scope_flwr.errors import ScopeError
from scope_flwr.protocol.checks import Refused, check_arrays
from scope_flwr.store.model_file import TrainedModel
from scope_flwr.training.batches import Images
from scope_flwr.training.learner import Learner, pooled
from scope_flwr.training.runtime import explain_out_of_memory

_AFTER_THE_FEATURES = ("head.", "local_head.", "decoder.")


@dataclass(frozen=True, eq=False)
class Model:
    """Any method's trained model. It answers each image alone, and never changes.

    An adaptation makes another model from it, with `with_head` or `with_arrays`. Threads can
    share one.

    Attributes:
        trained: Its arrays, and what was fitted beside them, such as its calibration.
        classes: The names of its outputs.
        settings: Those of the run that trained it, with this machine's device.
        backbone: The frozen weights, on that device.
    """

    trained: TrainedModel
    classes: list[str]
    settings: Settings
    backbone: Any
    _turn: threading.RLock = field(default_factory=threading.RLock, init=False, repr=False)

    @property
    def head(self) -> tuple[np.ndarray, np.ndarray]:
        """The linear head's weight, classes × width, and its bias."""
        if not self.has_linear_head:
            raise ScopeError("This model's head is not one linear layer.")
        return self.trained.shared[HEAD_WEIGHT], self.trained.shared[HEAD_BIAS]

    @property
    def has_linear_head(self) -> bool:
        """Whether one linear layer makes the answers from the features."""
        return HEAD_WEIGHT in self.trained.shared and not self.settings.traits.head

    def with_head(
        self, weight: np.ndarray, bias: np.ndarray, classes: list[str] | None = None
    ) -> "Model":
        """The same model with another linear head, which may have other `classes`."""
        changed = self.with_arrays({HEAD_WEIGHT: weight, HEAD_BIAS: bias})
        return replace(changed, classes=classes or self.classes)

    def with_arrays(self, arrays: Arrays) -> "Model":
        """The same model with these arrays in place of those of the same names."""
        as_stored = {name: np.ascontiguousarray(one, np.float32) for name, one in arrays.items()}
        return self.with_parts(shared=self.trained.shared | as_stored)

    def with_parts(self, **parts: Any) -> "Model":
        """The same model with other values for some fields of `trained`."""
        return replace(self, trained=replace(self.trained, **parts))

    def has_features_of(self, other: "Model") -> bool:
        """Whether the two give every image the same features, and so differ only after them."""
        mine, theirs = self.trained.shared, other.trained.shared
        names = (name for name in {*mine, *theirs} if not name.startswith(_AFTER_THE_FEATURES))
        return all(mine.get(name) is theirs.get(name) for name in names)

    def features(self, images: Images) -> np.ndarray:
        """Return images × width, or for masks images × rows × columns × width."""
        with self.running() as learner, torch.no_grad(), explain_out_of_memory("test_batch_size"):
            return learner.features(images).cpu().numpy()

    def ranked_views(self, scans: Images, labels: np.ndarray) -> np.ndarray:
        """Return each scan's views by their weight in its answer, as scans × views places.

        A view's weight is its share in the pooling, times how strongly it alone speaks for the
        scan's entry in `labels`. With a linear head, the weights add up to the scan's own logit.
        """
        with self.running() as learner, torch.no_grad():
            features, network = learner.view_features(scans), learner.network
            logits = network.head(features.flatten(0, 1)).unflatten(0, features.shape[:2])
            if self.settings.task == CLASSIFICATION:  # What speaks for all speaks for none.
                logits = logits - logits.mean(dim=2, keepdim=True)
            for_label = logits[torch.arange(len(scans)), :, torch.as_tensor(labels)]
            weights = network.pooling.shares(features) * for_label
        return np.argsort(-weights.cpu().numpy(), axis=1, kind="stable")

    def logits(self, features: np.ndarray) -> np.ndarray:
        """Return the head's outputs, images × classes, before any correction or calibration."""
        with self.running() as learner, torch.no_grad():
            logits = learner.network.head(torch.tensor(features, device=learner.device))
        if not logits.isfinite().all():
            raise ScopeError("The model's output holds NaN or infinity, so it cannot be used.")
        return logits.cpu().numpy()

    def probabilities(self, features: np.ndarray, pixels: np.ndarray | None = None) -> np.ndarray:
        """Return images × classes, or for masks images × classes × size × size.

        Args:
            features: As `features` gives them.
            pixels: The images' bytes, images × size × size × 3. Only masks need them.
        """
        logits, trained = self.logits(features), self.trained
        if trained.correction:
            answers = trained.correction.apply(features, logits).astype(np.float32)
        else:
            with self.running() as learner:
                on_device = torch.tensor(features, device=learner.device)
                answers = learner.probabilities(on_device, pixels)
        calibration = trained.calibration if self.settings.task == CLASSIFICATION else None
        return calibration.apply(answers) if calibration else answers

    def unfamiliar(self, features: np.ndarray) -> np.ndarray | None:
        """For each image, whether it is unlike those that the model knows. None if it cannot tell.

        A site's own model compares with that site's images, and any other with the sources'.
        """
        familiarity = self.trained.familiar_with
        return familiarity.flags(pooled(features)) if familiarity else None

    @contextmanager
    def running(self) -> Iterator[Learner]:
        """Lend out the loaded network, to one thread at a time. It must be left as it was."""
        with self._turn, self._learner.network.with_trunk(self._has_trunk(self._learner)):
            yield self._learner

    def check(self) -> "Model":
        """Return the model, or raise a ScopeError if its arrays do not fit its network."""
        with self.running():
            return self

    def _has_trunk(self, learner: Learner) -> bool:
        """A site's own model has a private trunk, and so may one that has blended the sites'."""
        return any(name in self.trained.shared for name in learner.network.part("trunk"))

    @functools.cached_property
    def _learner(self) -> Learner:
        return self.loaded()

    def loaded(self) -> Learner:
        """Return a new network with the model's arrays, which the caller may change or train."""
        learner = Learner(self.settings, len(self.classes), self.backbone)
        network, shared = learner.network, self.trained.shared
        kept_at_sites = None if self._has_trunk(learner) else "trunk"
        expected = network.shapes([*network.constants, *network.besides(kept_at_sites)])
        try:
            check_arrays("array", shared, expected)
        except Refused as reason:
            if not self.settings.has_one_model and shared.keys() < expected.keys():
                raise ScopeError(
                    f"method={self.settings.traits.name} gives each site its own model, and has "
                    "none for all. Name a site with --site, or site= in Python."
                ) from None
            raise ScopeError(f"The model is damaged: {reason}.") from None
        network.load(shared)
        return learner
