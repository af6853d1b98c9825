"""What a method's `aggregate` is given, and the check of what it returns."""

import json
from dataclasses import dataclass
from typing import Any

import numpy as np

from scope_flwr.algorithms import Arrays
from scope_flwr.algorithms.averaging import weighted_mean
from scope_flwr.errors import ScopeError
from scope_flwr.protocol.checks import Refused, check_arrays
from scope_flwr.wire import Packet

_STATE = "aggregation"
_ARRAY = "__array__"


@dataclass(frozen=True)
class Round:
    """One round's replies. Its arrays are read-only: make new ones."""

    number: int  # from 1
    sites: list[str]  # sorted by name
    models: list[Arrays]  # each site's shared arrays; in SCOPE, after ELMA has matched them
    counts: list[int]  # each site's training images
    previous: Arrays  # the global model that the round began with
    state: dict[str, Any]  # yours to change. It lasts through rounds and checkpoints

    def mean(self) -> Arrays:
        """The models' average, weighted by their counts."""
        return weighted_mean(self.models, self.counts)


def read_only(model: Arrays) -> Arrays:
    views = {name: array.view() for name, array in model.items()}
    for view in views.values():
        view.flags.writeable = False
    return views


def checked_model(returned: Any, like: Arrays, whose: str) -> Arrays:
    try:
        model = {name: np.array(array, np.float32) for name, array in returned.items()}
        check_arrays("array", model, {name: array.shape for name, array in like.items()})
    except (AttributeError, TypeError, ValueError, Refused) as reason:
        raise ScopeError(f"{whose} must return a site's names and shapes: {reason}.") from None
    return model


def load_state(memory: Packet) -> dict[str, Any]:
    """Read anew each round, so that a resumed run sees just what an unbroken one does."""
    arrays = memory.sections.get(_STATE, {})

    def revive(found: dict[str, Any]) -> Any:
        return arrays[found[_ARRAY]].reshape(found["shape"]).copy() if _ARRAY in found else found

    return json.loads(memory.fields.get(_STATE, "{}"), object_hook=revive)


def store_state(memory: Packet, state: dict[str, Any]) -> None:
    arrays: Arrays = {}

    def set_aside(found: Any) -> Any:
        if not isinstance(found, np.ndarray | np.generic) or found.dtype.kind not in "fiub":
            raise TypeError(f"it holds a {type(found).__name__}")
        arrays[key := str(len(arrays))] = np.array(found)
        return {_ARRAY: key, "shape": found.shape}

    def check_keys(found: Any) -> None:
        if isinstance(found, dict) and not all(isinstance(key, str) for key in found):
            raise TypeError("a dict in it has a key that is not text")  # JSON would change it
        if isinstance(found, dict | list | tuple):
            for inner in found.values() if isinstance(found, dict) else found:
                check_keys(inner)

    try:
        check_keys(state)
        text = json.dumps(state, default=set_aside)
    except TypeError as error:
        raise ScopeError(
            f"The aggregation's state cannot be checkpointed: {error}. It may hold NumPy arrays, "
            "numbers and text, in lists and in dicts with text keys."
        ) from None
    if state or _STATE in memory.fields:
        memory.fields[_STATE], memory.sections[_STATE] = text, arrays
