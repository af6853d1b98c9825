"""The checks that a reply passes before any arithmetic, in the product and in the plug-in."""

from collections.abc import Callable, Mapping
from typing import TypeVar

import numpy as np

from scope_flwr.algorithms import Arrays

Result = TypeVar("Result")
# An array to resemble, or the shape of a float32 one.
Template = np.ndarray | tuple[int, ...]

REFUSED = "Its reply was refused"
_MOST_NAMED = 4
_VARIANCES = ("/var", ".running_var")


class Refused(Exception):
    """Says why one reply is left out."""

    def as_cause(self) -> str:
        """Return the reason as a sentence for the run's log."""
        return f"{REFUSED}: {self}."


def decoded(what: str, decode: Callable[[], Result]) -> Result:
    """Return what `decode` gives, or raise Refused, saying that `what` cannot be read."""
    try:
        return decode()
    except Exception as error:  # damaged bytes fail in many ways, and must not end the run
        raise Refused(f"{what} cannot be read ({error})") from None


def check_arrays(kind: str, arrays: Arrays, expected: Mapping[str, Template]) -> None:
    """Raise Refused unless the arrays have just the expected names, shapes and types.

    They must be finite too. `kind` is the word for one of them in the reason, such as "array".
    """
    problems = [f"{kind} '{name}' is missing" for name in expected if name not in arrays]
    problems += [f"{kind} '{name}' is not expected" for name in sorted(arrays.keys() - expected)]
    if problems:
        more = f", and {len(problems) - _MOST_NAMED} more" if len(problems) > _MOST_NAMED else ""
        raise Refused(", ".join(problems[:_MOST_NAMED]) + more)
    for name, template in expected.items():
        if not isinstance(template, np.ndarray):
            template = np.broadcast_to(np.float32(0), template)
        if problem := _problem(name, arrays[name], template):
            raise Refused(f"{kind} '{name}' {problem}")


def _problem(name: str, array: np.ndarray, template: np.ndarray) -> str | None:
    if not isinstance(array, np.ndarray):
        return "is not an array"
    if array.shape != template.shape:
        return f"has shape {array.shape}, not {template.shape}"
    if array.dtype != template.dtype:
        return f"has type {array.dtype}, not {template.dtype}"
    # An attention mask may hold the infinities that it was sent with.
    finite = np.isfinite(array)
    if not (finite.all() or (finite | (array == template)).all()):
        return "holds NaN or infinity"
    if name.endswith(_VARIANCES) and (array < 0).any():
        return "has a negative variance"
    return None
