"""Draw a study's candidates at random, from lists of values and from ranges."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from scope_flwr.config.declaration import Setting
from scope_flwr.errors import ScopeError
from scope_flwr.seeding import derive_rng


def range_of(declared: Setting, value: Any) -> tuple[float, float] | None:
    """The ends of `LOW..HIGH`, if that is what a setting for a number was given."""
    if declared.kind not in (int, float) or ".." not in str(value):
        return None
    low, high = (declared.convert(end) for end in str(value).split("..", 1))
    for end in (low, high):
        declared.check(end)
    if low is None or high is None or low >= high:
        raise ScopeError(f"{declared.name}={value} must be LOW..HIGH, with the lower end first.")
    return low, high


def drawn(
    choices: Mapping[str, Sequence[Any]], declared: Mapping[str, Setting], number: int
) -> dict[str, Any]:
    """The settings of candidate `number`, which are the same for every method, fold and seed."""
    values_drawn = {}
    for key, values in choices.items():
        rng = derive_rng(0, "draw", number, key)
        values_drawn[key] = values[int(rng.integers(len(values)))]
        if ends := range_of(declared[key], values_drawn[key]):
            low, high = ends
            is_wide = low > 0 and high >= 10 * low  # Such as a rate, whose scale is what matters.
            share = rng.random()
            value = low * (high / low) ** share if is_wide else low + (high - low) * share
            values_drawn[key] = (
                round(value) if declared[key].kind is int else _short(value, low, high)
            )
    return values_drawn


def _short(value: float, low: float, high: float) -> float:
    """With few digits, for the tables, but still in its range."""
    digits = 2 - math.floor(math.log10(min(high - low, abs(value) or 1)))
    return min(max(round(value, digits), low), high)
