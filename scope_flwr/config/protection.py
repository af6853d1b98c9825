"""Which methods and settings go with secure aggregation and with differential privacy."""

from collections.abc import Mapping
from typing import Any

from scope_flwr.config.components import load_component
from scope_flwr.config.groups.run import VIT
from scope_flwr.config.library import conf
from scope_flwr.config.method import Component, Method
from scope_flwr.config.registry import find_method, is_ours, method_of
from scope_flwr.config.settings import Settings
from scope_flwr.errors import ScopeError

FEWEST_SITES = 3  # of two, each could subtract its own part from the sum
FEWEST_IMAGES = 5  # behind any statistic of a class that the coordinator can read
MOST_SITES = 64  # every pair of sites shares a mask, so the work grows with the square

_WITHOUT_IT = " Or give secure_aggregation=false, which each site must allow in its own policy."


def protected_values(values: Mapping[str, Any], user: Mapping[str, Any]) -> dict[str, Any]:
    """Return what to lay over a run's `values`, for the kinds of protection that it has.

    `user` has the values that the user gave, which must not undo the protection.
    """
    changes: dict[str, Any] = {}
    if values["sites"] and "secure_aggregation" not in user:
        # Where it cannot be had, each site's own policy decides whether the run may start.
        has_enough = len(values["sites"].split("+")) >= FEWEST_SITES
        method = find_method(values["method"]).on(values["network"])
        changes["secure_aggregation"] = has_enough and not _why(method, values["aggregator"])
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


def why_each_upload(settings: Settings) -> str | None:
    """Say why the server cannot work with only the sum of the uploads, or return None."""
    return _why(method_of(settings), settings.aggregator)


def _why(method: Method, aggregator: str) -> str | None:
    for key, (needed, reason) in conf("privacy")["secure_aggregation"]["needs"].items():
        if method.fixed.get(key, needed) != needed:
            return f"method={method.name} fixes {key}, and {reason}"
    strategy = load_component(method, method.strategy)
    if not hasattr(strategy, "why_each_upload"):
        return f"method={method.name} has a strategy that builds on none of ours"
    return strategy.why_each_upload(method.name, aggregator)


def check_secure_sums(settings: Settings) -> None:
    """Refuse secure aggregation to a method or an aggregator that needs each site's upload."""
    if settings.secure_aggregation and (reason := why_each_upload(settings)):
        raise no_secure_sum(reason)


def no_secure_sum(reason: str) -> ScopeError:
    """Return the refusal of secure aggregation, for a reason that `why_each_upload` could give."""
    return ScopeError(
        f"{reason}, and secure aggregation would give only their sum. Give "
        "secure_aggregation=false, which each site of a deployment must allow in its own policy."
    )


def is_plain_method(settings: Settings) -> bool:
    """Whether the sites only train the model that they are sent, by code that we have bounded."""
    return _is_plain(method_of(settings))


def _is_plain(method: Method) -> bool:
    assert method.strategy and method.client
    bounded = conf("privacy")["dp_epsilon"]
    return (
        method.strategy.name in bounded["strategies"] and method.client.name in bounded["clients"]
    )


def client_of(settings: Settings) -> Component:
    """Return the class that answers for the sites: the method's, or its form for dp_epsilon."""
    client = method_of(settings).client
    assert client
    if settings.dp_epsilon:
        return client._replace(name=conf("privacy")["dp_epsilon"]["private_client"])
    return client


def check_protection(settings: Settings, method: Method) -> None:
    """Refuse a protection that this method, network or number of sites cannot have."""
    # A site must not import an installed method before its policy has allowed that method.
    if not settings.sites or is_ours(method.files[0]):
        check_secure_sums(settings)
    if settings.dp_epsilon and not _is_plain(method):
        raise ScopeError(
            f"method={method.name} cannot have dp_epsilon: we have not bounded what one image adds "
            "to its uploads. scope, fedavg, fedprox, lora and frozen can."
        )
    if settings.dp_epsilon and (settings.network != VIT or settings.traits.head):
        raise ScopeError(
            f"dp_epsilon needs network={VIT} with a linear head: batch normalisation would carry "
            "each image into the others' gradients."
        )
    if settings.sites:
        check_site_count(settings, len(settings.site_names))


def check_site_count(settings: Settings, sites: int) -> None:
    """Refuse too few sites for a secure sum or for outvoting one, and too many for a secure sum."""
    drawn = settings.sites_a_round(sites)
    if settings.aggregator in ("median", "trimmed_mean") and settings.comm and drawn < 3:
        raise ScopeError(
            f"aggregator={settings.aggregator} needs at least 3 sites in every round to tell "
            f"which is the outlier, and this run has {drawn}."
        )
    if not settings.secure_aggregation:
        return
    if drawn < FEWEST_SITES:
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
