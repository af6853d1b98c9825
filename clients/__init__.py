"""The `NumPyClient` of each method. `__all__` is the plug-in for other apps: see docs/plugin.md."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from scope_flwr.clients.plugin_drift import collect_moments, drift_loss
    from scope_flwr.clients.plugin_fields import drift_targets, reply_fields
    from scope_flwr.clients.plugin_vit import attach_adapters

__all__ = ["attach_adapters", "collect_moments", "drift_loss", "drift_targets", "reply_fields"]

_HOMES = {
    "attach_adapters": "plugin_vit",
    "collect_moments": "plugin_drift",
    "drift_loss": "plugin_drift",
    "drift_targets": "plugin_fields",
    "reply_fields": "plugin_fields",
}


def __getattr__(name: str) -> Any:
    """Import on first use, so that a client with no torch model loads no torch."""
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
