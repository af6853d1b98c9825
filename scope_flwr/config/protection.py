"""Which methods and settings go with secure aggregation and with differential privacy."""

from collections.abc import Mapping
from typing import Any

from scope_flwr.config.groups.run import VIT
from scope_flwr.config.library import conf
from scope_flwr.config.method import Method
from scope_flwr.config.settings import Settings
from scope_flwr.errors import ScopeError

FEWEST_SITES = 3  # of two, each could subtract its own part from the sum
MOST_SITES = 64  # every pair of sites shares a mask, so the work grows with the square

# We know what these upload, and that the server only averages it.
_STRATEGIES = ("scope:ScopeStrategy", "fedavg:FedAvgStrategy")
_CLIENTS = ("scope:ScopeClient", "fedavg:FedAvgClient", "fedprox:FedProxClient")
_METHODS = "scope, fedavg, fedprox, lora and frozen"


def protected_values(values: Mapping[str, Any], user: Mapping[str, Any]) -> dict[str, Any]:
    """What to lay over a run's `values`, for the kinds of protection that it has."""
    changes: dict[str, Any] = {}
    for kind, entry in conf("privacy").items():
        if not values[kind]:
            continue
        changes |= {k: v for k, v in entry.get("defaults", {}).items() if k not in user}
        for key, (needed, reason) in entry["needs"].items():
            if user.get(key, needed) != needed:
                raise ScopeError(
                    f"{kind} needs {key}={str(needed).lower()}, because {reason}. Leave {key} out."
                )
            changes[key] = needed
    return changes


def check_protection(settings: Settings, method: Method) -> None:
    if not settings.is_protected:
        return
    assert method.strategy and method.client
    known = method.strategy.name.removeprefix("scope_flwr.strategies.") in _STRATEGIES
    known &= method.client.name.removeprefix("scope_flwr.clients.") in _CLIENTS
    what = f"agg_strategy={settings.agg_strategy}" if known else f"method={method.name}"
    if settings.secure_aggregation and (settings.has_own_rule or not known):
        raise ScopeError(
            f"{what} cannot have secure_aggregation=true: its server may need each site's upload, "
            f"and would get only their sum. {_METHODS} can."
        )
    if settings.dp_epsilon and not known:
        raise ScopeError(
            f"{what} cannot have dp_epsilon: we have not bounded what one image adds to its "
            f"uploads. {_METHODS} can."
        )
    if settings.dp_epsilon and (settings.network != VIT or settings.traits.head):
        raise ScopeError(
            f"dp_epsilon needs network={VIT} with a linear head: batch normalisation would carry "
            "each image into the others' gradients."
        )
    if settings.sites:
        check_site_count(settings, len(settings.site_names))


def check_site_count(settings: Settings, sites: int) -> None:
    if not settings.secure_aggregation:
        return
    if (drawn := settings.sites_a_round(sites)) < FEWEST_SITES:
        raise ScopeError(
            f"secure_aggregation=true needs at least {FEWEST_SITES} sites in every round, and this "
            f"run has {drawn}. With two, each could work the other's upload out from the sum."
        )
    if sites > MOST_SITES:
        raise ScopeError(
            f"secure_aggregation=true takes at most {MOST_SITES} sites, and this run has {sites}."
        )
