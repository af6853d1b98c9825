"""Which settings a run does not read."""

import functools
from collections.abc import Iterable, Mapping
from typing import Any

from scope_flwr.config.groups import SHARED, keys_of
from scope_flwr.config.library import conf, names
from scope_flwr.config.load import resolve
from scope_flwr.config.registry import find_method
from scope_flwr.config.settings import Settings


def foreign_settings(keys: Iterable[str], settings: Settings) -> list[str]:
    """Those of `keys` that belong to other methods or networks."""
    return [
        key
        for key in keys
        if (key in _listed() or key not in SHARED) and key not in settings.traits.reads
    ]


def unread_settings(keys: Iterable[str], settings: Settings) -> list[str]:
    """Those of `keys` that are foreign, or that the other settings leave with nothing to do."""

    def idle(key: str) -> bool:
        condition = SHARED[key].read_if if key in SHARED else None
        return condition is not None and not condition(settings)

    return [key for key in keys if foreign_settings([key], settings) or idle(key)]


def unread_warnings(given: Mapping[str, Any], settings: Settings) -> list[str]:
    """A warning about the `given` settings that the run will not read, if there are any.

    A stored settings file holds every key, so only those that were changed are named.
    """
    unread = unread_settings(given, settings)
    usual = resolve({key: value for key, value in given.items() if key not in unread})
    changed = [key for key in unread if getattr(usual, key) != getattr(settings, key)]
    if not changed:
        return []
    return [f"With this method and these settings, nothing reads {', '.join(changed)}."]


@functools.cache
def _listed() -> frozenset[str]:
    """The shared settings that only some methods or networks read."""
    methods = [find_method(name) for name in names("methods")]
    by_methods = [method.on(network).reads for method in methods for network in method.networks]
    by_networks = [keys_of(network["reads"]) for network in conf("networks").values()]
    return frozenset().union(*by_methods, *by_networks)
