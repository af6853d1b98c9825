"""Check a site's reply before any arithmetic. Each function returns what is wrong, or None."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from scope_flwr import wire
from scope_flwr.algorithms import Arrays
from scope_flwr.algorithms.layout import Shapes

_MOST_IMAGES = 2**40


def array_problem(sections: Mapping[str, Arrays], expected: Mapping[str, Shapes]) -> str | None:
    arrays = wire.flatten(sections)
    shapes = {
        f"{section}/{name}": shape
        for section, named in expected.items()
        for name, shape in named.items()
    }
    for name in sorted(arrays.keys() ^ shapes.keys()):
        return f"{name} is {'missing' if name in shapes else 'not expected'}"
    for name, array in arrays.items():
        if array.shape != shapes[name] or array.dtype != np.float32:
            return f"{name} is {array.dtype} {array.shape}, not float32 {shapes[name]}"
        if not np.isfinite(array).all():
            return f"{name} holds NaN or infinity; if training diverged, lower lr"
        if name.endswith(("/var", ".running_var")) and (array < 0).any():
            return f"{name} holds a negative variance"
    return None


def count_problem(counts: np.ndarray, images: int) -> str | None:
    if (counts < 0).any() or (counts % 1).any() or counts.sum(dtype=np.float64) != images:
        return f"its class counts do not add up to its {images} images"
    return None


def field_problem(fields: Mapping[str, Any], expected: Sequence[str], classes: int) -> str | None:
    for name in expected:
        if name not in fields:
            return f"the field '{name}' is missing"
    for name in ("incoming", "local"):
        if name in fields and not _is_tally(fields[name], classes):
            return f"the field '{name}' holds impossible counts"
    for name in ("losses", "seconds", "validation_losses"):
        if name in fields and not _is_named_numbers(fields[name]):
            return f"the field '{name}' must map names to finite numbers"
    if "loss" not in fields.get("losses", ["loss"]):
        return "the field 'losses' lacks 'loss'"
    use = fields.get("expert_use", {})
    if not isinstance(use, dict) or not all(map(_is_numbers, use.values())):
        return "the field 'expert_use' must map names to lists of finite numbers"
    return None


def total_problem(fields: Mapping[str, Any], images: int | None) -> str | None:
    """A site that claimed more validation images than it has would choose the round alone."""
    for name in ("incoming", "local"):
        if images is not None and name in fields and sum(fields[name][1]) != images:
            return f"the field '{name}' does not count its {images} validation images"
    return None


def _is_tally(value: Any, classes: int) -> bool:
    if not isinstance(value, list) or len(value) != 2:
        return False
    if not all(_is_numbers(row) and len(row) == classes for row in value):
        return False
    return all(0 <= right <= total < _MOST_IMAGES for right, total in zip(*value, strict=True))


def _is_named_numbers(value: Any) -> bool:
    return isinstance(value, dict) and _is_numbers(list(value.values()))


def _is_numbers(value: Any) -> bool:
    return isinstance(value, list) and all(
        type(number) is int or (type(number) is float and math.isfinite(number)) for number in value
    )
