"""The `NumPyClient` of each method, and the plug-in for other apps.

`__all__` is public: see docs/plugin.md and docs/adding-a-method.md.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from scope_flwr.clients.fedavg import FedAvgClient
    from scope_flwr.clients.plugin.drift import collect_moments, drift_loss
    from scope_flwr.clients.plugin.fields import drift_targets, reply_fields
    from scope_flwr.clients.plugin.vit import attach_adapters
    from scope_flwr.clients.scope import ScopeClient

__all__ = [
    "FedAvgClient",
    "ScopeClient",
    "attach_adapters",
    "collect_moments",
    "drift_loss",
    "drift_targets",
    "reply_fields",
]

_HOMES = {
    "FedAvgClient": "fedavg",
    "ScopeClient": "scope",
    "attach_adapters": "plugin.vit",
    "collect_moments": "plugin.drift",
    "drift_loss": "plugin.drift",
    "drift_targets": "plugin.fields",
    "reply_fields": "plugin.fields",
}


def __getattr__(name: str) -> Any:
    """Import on first use, so that a client with no torch model loads no torch."""
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
