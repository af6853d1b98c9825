"""Federated learning for sites whose images look different."""

from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

from scope_flwr.errors import ScopeError

if TYPE_CHECKING:
    from scope_flwr.api.evaluations import evaluate
    from scope_flwr.api.exports import export
    from scope_flwr.api.loading import load
    from scope_flwr.api.runs import resume, run
    from scope_flwr.api.sites import adapt
    from scope_flwr.api.studies import study
    from scope_flwr.report import report

__all__ = [
    "ScopeError",
    "__version__",
    "adapt",
    "evaluate",
    "export",
    "load",
    "report",
    "resume",
    "run",
    "study",
]
__version__ = "0.3.0"

_HOMES = {
    "adapt": "sites",
    "evaluate": "evaluations",
    "export": "exports",
    "load": "loading",
    "resume": "runs",
    "run": "runs",
    "study": "studies",
}

# Flower's app bundle drops the links to strategies/, clients/ and conf/: look beside the package.
if not (Path(__file__).parent / "strategies").is_dir():
    __path__.append(str(Path(__file__).parent.parent))


def __getattr__(name: str) -> Any:
    """Import on first use, so that importing the package alone loads no library."""
    if name == "report":  # a package that can be called
        return import_module(f"{__name__}.report")
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.api.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
