"""A researcher's own aggregation rule, named by `agg_strategy=module:function`."""

import pkgutil
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

from scope_flwr.algorithms import Arrays
from scope_flwr.errors import ScopeError
from scope_flwr.strategies.aggregation import checked_model

Rule = Callable[[list[Arrays], list[int]], Arrays]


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
    copies = [{key: array.copy() for key, array in model.items()} for model in models]
    try:
        returned = rule(copies, list(counts))
    except Exception as error:
        raise ScopeError(f"agg_strategy={name} failed: {error!r}") from error
    return checked_model(returned, models[0], f"agg_strategy={name}")
