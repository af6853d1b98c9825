"""Which methods and settings go with secure aggregation and with differential privacy."""

from collections.abc import Mapping
from typing import Any

from scope_flwr.config.groups.run import VIT
from scope_flwr.config.library import conf
from scope_flwr.config.method import Method
from scope_flwr.config.registry import find_method, method_of
from scope_flwr.config.settings import Settings
from scope_flwr.errors import ScopeError

FEWEST_SITES = 3  # of two, each could subtract its own part from the sum
FEWEST_IMAGES = 5  # behind any statistic of a class that the coordinator can read
MOST_SITES = 64  # every pair of sites shares a mask, so the work grows with the square

# We know what these upload, and that the server only averages it.
_STRATEGIES = ("scope:ScopeStrategy", "fedavg:FedAvgStrategy")
_CLIENTS = ("scope:ScopeClient", "fedavg:FedAvgClient", "fedprox:FedProxClient")
_METHODS = "scope, fedavg, fedprox, lora and frozen"
_WITHOUT_IT = " Or give secure_aggregation=false, which each site must allow in its own policy."


def protected_values(values: Mapping[str, Any], user: Mapping[str, Any]) -> dict[str, Any]:
    """What to lay over a run's `values`, for the kinds of protection that it has."""
    changes: dict[str, Any] = {}
    if values["sites"] and "secure_aggregation" not in user:
        # Where it cannot be had, each site's own policy decides whether the run may start.
        has_enough = len(values["sites"].split("+")) >= FEWEST_SITES
        is_plain = _is_plain(find_method(values["method"]).on(values["network"]))
        has_our_rule = ":" not in values["agg_strategy"]
        changes["secure_aggregation"] = has_enough and is_plain and has_our_rule
    for kind, entry in conf("privacy").items():
        if not changes.get(kind, values[kind]):
            continue
        changes |= {k: v for k, v in entry.get("defaults", {}).items() if k not in user}
        for key, (needed, reason) in entry["needs"].items():
            if user.get(key, needed) != needed:
                raise ScopeError(
                    f"{kind} needs {key}={str(needed).lower()}, because {reason}. Leave {key} out."
                    + _WITHOUT_IT * bool(values["sites"] and kind == "secure_aggregation")
                )
            changes[key] = needed
    return changes


def is_plain_method(settings: Settings) -> bool:
    """Whether the sites only train the model that they are sent, and the server averages."""
    return _is_plain(method_of(settings))


def _is_plain(method: Method) -> bool:
    assert method.strategy and method.client
    is_ours = method.strategy.name.removeprefix("scope_flwr.strategies.") in _STRATEGIES
    return is_ours and method.client.name.removeprefix("scope_flwr.clients.") in _CLIENTS


def check_protection(settings: Settings, method: Method) -> None:
    if not settings.is_protected:
        return
    known = _is_plain(method)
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
            + _WITHOUT_IT
            * bool(settings.sites)
        )
    if sites > MOST_SITES:
        raise ScopeError(
            f"secure_aggregation=true takes at most {MOST_SITES} sites, and this run has {sites}."
            + _WITHOUT_IT * bool(settings.sites)
        )
