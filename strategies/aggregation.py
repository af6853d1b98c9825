"""What a method's `aggregate` is given, and the check of what it returns."""

import json
from typing import Any

import numpy as np

from scope_flwr.algorithms import Arrays
from scope_flwr.algorithms.averaging import weighted_mean
from scope_flwr.errors import ScopeError
from scope_flwr.protocol.checks import Refused, check_arrays
from scope_flwr.wire import Packet

_STATE = "aggregation"
_ARRAY = "__array__"


class OnlyTheSum(ScopeError):
    """Code has asked for each site's model in a round that has only their sum."""


class Round:
    """One round's uploads, as `aggregate` and an aggregator get them. Its arrays are read-only.

    Args:
        number: The round, from 1.
        sites: The names of the sites that were heard, sorted.
        models: Each site's shared arrays. In SCOPE, ELMA has matched their experts.
        counts: Each site's number of training images.
        previous: The global model that the round began with.
        state: A dict that the caller may change. It lasts through rounds and checkpoints.
        images_in_sums: Given if each of `models` is already an average of several sites'. It has
            the training images behind each, and `models` can then not be read.
    """

    def __init__(
        self,
        number: int,
        sites: list[str],
        models: list[Arrays],
        counts: list[int],
        previous: Arrays,
        state: dict[str, Any],
        images_in_sums: list[int] | None = None,
    ) -> None:
        self.number, self.sites, self.counts, self.state = number, sites, counts, state
        self.previous, *self._models = map(_read_only, [previous, *models])
        self._images_in_sums = images_in_sums
        self.reads_of_models = 0

    @property
    def models(self) -> list[Arrays]:
        """Each site's shared arrays, in the order of `sites`."""
        if self._images_in_sums:
            raise OnlyTheSum(
                f"The aggregation reads `round.models` in round {self.number}, but the server has "
                "only sums of the sites' uploads. Use `round.mean()`, or start a run with "
                "secure_aggregation=false and reply_groups=null."
            )
        self.reads_of_models += 1
        return self._models

    def mean(self) -> Arrays:
        """Return the models' average, weighted by their counts."""
        return weighted_mean(self._models, self._images_in_sums or self.counts)


def _read_only(model: Arrays) -> Arrays:
    views = {name: array.view() for name, array in model.items()}
    for view in views.values():
        view.flags.writeable = False
    return views


def checked_model(returned: Any, like: Arrays, author: str) -> Arrays:
    """Return an aggregation's result as float32, or blame `author` if it is not like `like`."""
    try:
        model = {name: np.array(array, np.float32) for name, array in returned.items()}
        check_arrays("array", model, {name: array.shape for name, array in like.items()})
    except (AttributeError, TypeError, ValueError, Refused) as reason:
        raise ScopeError(f"{author} must return a site's names and shapes: {reason}.") from None
    return model


def load_state(memory: Packet) -> dict[str, Any]:
    """Read `Round.state` anew, so that a resumed run sees just what an unbroken one does."""
    arrays = memory.sections.get(_STATE, {})

    def revive(item: dict[str, Any]) -> Any:
        return arrays[item[_ARRAY]].reshape(item["shape"]).copy() if _ARRAY in item else item

    return json.loads(memory.fields.get(_STATE, "{}"), object_hook=revive)


def store_state(memory: Packet, state: dict[str, Any]) -> None:
    """Put `Round.state` into the strategy's memory, which is checkpointed."""
    arrays: Arrays = {}

    def set_aside(item: Any) -> Any:
        if not isinstance(item, np.ndarray | np.generic) or item.dtype.kind not in "fiub":
            raise TypeError(f"it holds a {type(item).__name__}")
        arrays[key := str(len(arrays))] = np.array(item)
        return {_ARRAY: key, "shape": item.shape}

    def check_keys(item: Any) -> None:
        if isinstance(item, dict) and not all(isinstance(key, str) for key in item):
            raise TypeError("a dict in it has a key that is not text")  # JSON would change it
        if isinstance(item, dict | list | tuple):
            for inner in item.values() if isinstance(item, dict) else item:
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
