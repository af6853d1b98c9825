"""A user's own augmentation, named by `augment=`."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from scope_flwr.config.extensions import AUGMENTATIONS
from scope_flwr.errors import SharedError


@dataclass(frozen=True)
class OwnAugmentation:
    """A function of a batch's images, or of its images and masks, whose answer is checked."""

    name: str
    function: Callable[..., Any]

    @classmethod
    def of(cls, settings: Any) -> "OwnAugmentation | None":
        """Build the user's augmentation, or return None if `augment=` names a policy of ours."""
        if (function := AUGMENTATIONS.built(settings)) is None:
            return None
        if not callable(function):
            raise SharedError(f"augment={settings.augment} is not a function.")
        return cls(settings.augment, function)

    def __call__(self, pixels: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        if targets.ndim < 3:
            return self._like(pixels, self.function(pixels), "images"), targets
        returned = self.function(pixels, targets)
        if not (isinstance(returned, tuple | list) and len(returned) == 2):
            raise SharedError(f"To segment, augment={self.name} must return (images, masks).")
        return self._like(pixels, returned[0], "images"), self._like(targets, returned[1], "masks")

    def _like(self, given: Tensor, returned: Any, what: str) -> Tensor:
        def kind(value: Any) -> str:
            if isinstance(value, Tensor):
                return f"a {value.dtype} tensor of shape {tuple(value.shape)} on {value.device}"
            return f"a {type(value).__name__}"

        if kind(returned) != kind(given):
            raise SharedError(
                f"augment={self.name} must return {what} as it got them, {kind(given)}, and not "
                f"{kind(returned)}."
            )
        return returned.as_subclass(torch.Tensor)
