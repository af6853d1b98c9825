"""A reply in the form that both of Flower's APIs are read into, and the checks on its parts."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from numbers import Real
from typing import Any

import numpy as np

from scope_flwr.algorithms import Arrays
from scope_flwr.protocol.checks import Refused
from scope_flwr.protocol.plugin import ACCURACY, MOMENTS, SITE

REPLY_FIELDS = (SITE, ACCURACY, MOMENTS)
MAX_COUNT = 10**12


@dataclass
class NodeReply:
    """One node's reply. `problem` says why it cannot be used, if that is already known."""

    node: str  # only an address: it says whom to name if a later reply fails to come
    fields: Mapping[str, Any] = field(default_factory=dict)
    count: Any = None
    metrics: Mapping[str, Any] = field(default_factory=dict)
    arrays: Arrays = field(default_factory=dict)
    moments: Arrays = field(default_factory=dict)
    problem: str | None = None

    @property
    def site(self) -> str:
        """The name that the reply gives, or "" if it gives none."""
        name = self.fields.get(SITE)
        return name if isinstance(name, str) else ""

    def require(self, name: str) -> Any:
        """Return a field, or raise Refused if it is missing."""
        if name not in self.fields:
            raise Refused(
                f"the field '{name}' is missing (scope_flwr.clients.reply_fields writes it)"
            )
        return self.fields[name]


def is_number(value: Any) -> bool:
    """Whether the value is a real number, and not a bool."""
    return isinstance(value, Real) and not isinstance(value, bool)


def check_basics(reply: NodeReply) -> None:
    """Raise Refused for a reply that failed, or has no name, a wrong count or a NaN metric."""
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
