"""A user's own augmentation, named by `augment=`."""

import functools
import pkgutil
import runpy
from collections.abc import Callable
from dataclasses import dataclass
from importlib import metadata
from typing import Any

import torch
from torch import Tensor

from scope_flwr.config.policies import ENTRY_POINTS, file_of, is_ours
from scope_flwr.config.user_code import code_digest, source_of
from scope_flwr.errors import SharedError, explain


@dataclass(frozen=True)
class OwnAugmentation:
    """A function of a batch's images, or of its images and masks, whose answer is checked."""

    name: str
    function: Callable[..., Any]

    @classmethod
    def named(cls, name: str) -> "OwnAugmentation | None":
        """None for one of our policies."""
        if is_ours(name):
            return None
        try:
            function = _imported(name, code_digest(file_of(name)))
        except Exception as error:  # A user's module can raise anything as it is imported.
            raise SharedError(f"augment={name} cannot be imported. {explain(error)}") from error
        if not callable(function):
            raise SharedError(f"augment={name} is not a function.")
        return cls(name, function)

    @property
    def digest(self) -> str:
        """Of its code, so that a study notices an edit."""
        return code_digest(file_of(self.name) or source_of(self.function))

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


@functools.lru_cache(maxsize=4)
def _imported(name: str, version: str) -> Any:
    """A file is run again once its `version` has changed, so that a notebook sees an edit."""
    if file := file_of(name):
        found, function = runpy.run_path(str(file)), name.rpartition(":")[2]
        if function not in found:
            raise AttributeError(f"{file.name} has no '{function}'")
        return found[function]
    if ":" in name:
        return pkgutil.resolve_name(name)
    return metadata.entry_points(group=ENTRY_POINTS)[name].load()
