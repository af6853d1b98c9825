"""The user's functions that are told of each event, in the process that the user started."""

import copy
import logging
from collections.abc import Callable, Sequence
from typing import Any

from scope_flwr.config.extensions import Seam
from scope_flwr.errors import ScopeError, explain

log = logging.getLogger(__name__)

Callback = Callable[[dict[str, Any]], object]

_BY_NAME = Seam("callback", "scope_flwr.callbacks")


class Callbacks:
    """Sends each event to some callbacks, none of which can end the run by raising an error.

    Args:
        given: Functions of one event, or their names as `FILE.py:name` or `module:name`. A class
            is built with no arguments, and its instance is called.

    Raises:
        ScopeError: If one of them cannot be imported, built or called.
    """

    def __init__(self, given: Sequence[Callback | str] = ()) -> None:
        if not isinstance(given, list | tuple):
            raise ScopeError("callbacks must be a list, as in callbacks=[print].")
        self._functions = [_function(one) for one in given]
        self._reported: set[tuple[int, type]] = set()

    def __bool__(self) -> bool:
        return bool(self._functions)

    def send(self, event: dict[str, Any]) -> None:
        """Call each with a copy of its own. Each kind of error from a callback warns once."""
        for index, function in enumerate(self._functions):
            try:
                function(copy.deepcopy(event))
            except Exception as error:
                if (index, type(error)) not in self._reported:
                    self._reported.add((index, type(error)))
                    name = getattr(function, "__name__", type(function).__name__)
                    log.warning(
                        "Warning: the callback %s failed at the event '%s'. The run goes on. %s",
                        *(name, event["event"], explain(error)),
                    )


def _function(given: Callback | str) -> Callback:
    function = _BY_NAME.imported(given) if isinstance(given, str) else given
    if isinstance(function, type):
        try:
            function = function()
        except Exception as error:  # A user's class can raise anything.
            raise ScopeError(f"The callback {given} cannot be built. {explain(error)}") from error
    if not callable(function):
        raise ScopeError(f"The callback {given} is no function, so it cannot take an event.")
    return function
