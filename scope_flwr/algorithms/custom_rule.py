"""A researcher's own aggregation rule, named by `agg_strategy=module:function`."""

import pkgutil
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from scope_flwr.algorithms import Arrays
from scope_flwr.errors import ScopeError

Rule = Callable[[list[Arrays], list[int]], Arrays]


def is_custom(name: str) -> bool:
    return ":" in name


def load_rule(name: str) -> Rule:
    """The module may be installed, on PYTHONPATH, or in the working directory."""
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
    try:
        rule = pkgutil.resolve_name(name)
    except Exception as error:  # the user's module can raise anything as it is imported
        raise ScopeError(f"agg_strategy={name} cannot be imported: {error!r}") from error
    if not callable(rule):
        raise ScopeError(f"agg_strategy={name} is not a function.")
    return rule


def apply_rule(name: str, models: Sequence[Arrays], counts: Sequence[int]) -> Arrays:
    """Call the rule on copies, which it may change, and check what it returns."""
    rule = load_rule(name)
    try:
        copies = [{key: array.copy() for key, array in model.items()} for model in models]
        returned = rule(copies, list(counts))
        merged = {key: np.asarray(array, np.float32) for key, array in returned.items()}
    except Exception as error:
        raise ScopeError(f"agg_strategy={name} failed: {error!r}") from error
    for key in sorted(merged.keys() | models[0].keys()):
        if key not in merged or key not in models[0] or merged[key].shape != models[0][key].shape:
            raise ScopeError(
                f"agg_strategy={name} must return a site's names and shapes; see {key}."
            )
        if not np.isfinite(merged[key]).all():
            raise ScopeError(f"agg_strategy={name} returned NaN or infinity in {key}.")
    return merged
