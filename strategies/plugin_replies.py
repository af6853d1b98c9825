"""A reply in the form that both of Flower's APIs are read into, and the checks on its parts."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from numbers import Real
from typing import Any

import numpy as np

from scope_flwr.algorithms import Arrays
from scope_flwr.wire import ACCURACY, MOMENTS, SITE

REPLY_FIELDS = (SITE, ACCURACY, MOMENTS)
MAX_COUNT = 10**12


class Refused(Exception):
    """Why one reply is left out."""


@dataclass
class Reply:
    node: str  # only an address: it says whom to name if a later reply fails to come
    fields: Mapping[str, Any] = field(default_factory=dict)
    count: Any = None
    metrics: Mapping[str, Any] = field(default_factory=dict)
    arrays: Arrays = field(default_factory=dict)
    moments: Arrays = field(default_factory=dict)
    problem: str | None = None

    @property
    def site(self) -> str:
        name = self.fields.get(SITE)
        return name if isinstance(name, str) else ""

    def require(self, name: str) -> Any:
        if name not in self.fields:
            raise Refused(
                f"the field '{name}' is missing (scope_flwr.clients.reply_fields writes it)"
            )
        return self.fields[name]


def is_number(value: Any) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool)


def read(what: str, decode: Callable[[], Arrays]) -> Arrays:
    try:
        return decode()
    except Exception as error:  # damaged bytes fail in many ways, and must not end the run
        raise Refused(f"{what} cannot be read ({error})") from None


def check_basics(reply: Reply) -> None:
    """What replies to training and to evaluation have in common."""
    if reply.problem:
        raise Refused(reply.problem)
    name = reply.require(SITE)
    if not reply.site.strip():
        raise Refused(f"'{SITE}' must be a name, not {name!r}")
    count = reply.count
    if not (is_number(count) and 1 <= count <= MAX_COUNT and count == int(count)):
        raise Refused(f"its count of examples, {count!r}, is impossible")
    for key, value in sorted(reply.metrics.items()):
        values = value if isinstance(value, list) else [value]
        if any(isinstance(number, float) and not np.isfinite(number) for number in values):
            raise Refused(f"the metric '{key}' holds NaN or infinity")


def check_arrays(kind: str, found: Arrays, like: Arrays) -> None:
    problems = [f"{kind} '{name}' is missing" for name in like if name not in found]
    problems += [f"{kind} '{name}' is not expected" for name in sorted(found.keys() - like.keys())]
    if problems:
        more = f", and {len(problems) - 4} more" if len(problems) > 4 else ""
        raise Refused(", ".join(problems[:4]) + more)
    for name, expected in like.items():
        array = found[name]
        if not isinstance(array, np.ndarray):
            raise Refused(f"{kind} '{name}' is not an array")
        if array.shape != expected.shape:
            raise Refused(f"{kind} '{name}' has shape {array.shape}, not {expected.shape}")
        if array.dtype != expected.dtype:
            raise Refused(f"{kind} '{name}' has type {array.dtype}, not {expected.dtype}")
        # An attention mask may hold the infinities that it was sent with.
        if not (np.isfinite(array) | (array == expected)).all():
            raise Refused(f"{kind} '{name}' holds NaN or infinity")
