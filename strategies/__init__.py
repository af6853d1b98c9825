"""The server side of each method, and the plug-in for other apps.

`__all__` is public: see docs/plugin.md and docs/adding-a-method.md.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from scope_flwr.strategies.aggregation import Round
    from scope_flwr.strategies.fedavg import FedAvgStrategy as FedAvgStrategy
    from scope_flwr.strategies.plugin.check import check_expert_layers
    from scope_flwr.strategies.plugin.experts import ExpertLayer
    from scope_flwr.strategies.plugin.legacy import LegacyElmaDrift
    from scope_flwr.strategies.plugin.message import ElmaDrift
    from scope_flwr.strategies.replies import SummedRes
    from scope_flwr.strategies.scope import ScopeStrategy

# FedAvgStrategy is public too, but `import *` must not load torch.
__all__ = [
    "ElmaDrift",
    "ExpertLayer",
    "LegacyElmaDrift",
    "Round",
    "ScopeStrategy",
    "SummedRes",
    "check_expert_layers",
]

_HOMES = {
    "FedAvgStrategy": "fedavg",
    "Round": "aggregation",
    "ScopeStrategy": "scope",
    "SummedRes": "replies",
    "ElmaDrift": "plugin.message",
    "ExpertLayer": "plugin.experts",
    "LegacyElmaDrift": "plugin.legacy",
    "check_expert_layers": "plugin.check",
}


def __getattr__(name: str) -> Any:
    """Import on first use, so that the methods' own modules do not pay for the plug-in."""
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
