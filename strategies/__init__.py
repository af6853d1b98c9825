"""The server side of each method. `__all__` is the plug-in for other apps: see docs/plugin.md."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from scope_flwr.strategies.plugin_check import check_expert_layers
    from scope_flwr.strategies.plugin_experts import ExpertLayer
    from scope_flwr.strategies.plugin_legacy import LegacyElmaDrift
    from scope_flwr.strategies.plugin_message import ElmaDrift

__all__ = ["ElmaDrift", "ExpertLayer", "LegacyElmaDrift", "check_expert_layers"]

_HOMES = {
    "ElmaDrift": "plugin_message",
    "ExpertLayer": "plugin_experts",
    "LegacyElmaDrift": "plugin_legacy",
    "check_expert_layers": "plugin_check",
}


def __getattr__(name: str) -> Any:
    """Import on first use, so that the methods' own modules do not pay for the plug-in."""
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
