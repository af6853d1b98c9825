"""Federated learning for sites whose images look different."""

import os
from collections.abc import Iterable
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

from scope_flwr.errors import ScopeError

if TYPE_CHECKING:
    from scope_flwr.api.evaluations import evaluate
    from scope_flwr.api.exports import export
    from scope_flwr.api.runs import resume, run
    from scope_flwr.api.sites import adapt
    from scope_flwr.api.studies import study
    from scope_flwr.prediction import Predictor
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


def load(
    run_folder: str | os.PathLike[str],
    *,
    device: str = "auto",
    model: str | os.PathLike[str] | None = None,
    adapt: bool = False,
    site: str | None = None,
    sensitivity: float | None = None,
    positive: str | None = None,
    fast: bool = False,
    code: str | os.PathLike[str] | Iterable[str | os.PathLike[str]] | None = None,
) -> "Predictor":
    """Open a run's model for prediction.

    `model` says where its backbone is, if that has moved. Each image is answered alone, unless
    `adapt=True` says that the images of a call are a whole site's, in its usual mix of classes:
    the model then adapts to them. `site` names a simulated site, for its own model. With two
    classes, `sensitivity` sets a threshold for naming `positive`, which is otherwise the second.
    `fast` multiplies in bfloat16 on a GPU, or a CPU that has it, which can change a close call.
    `code` names the files or modules of your own that the model needs, such as its trainable part.
    """
    from scope_flwr.prediction import Predictor

    return Predictor.open(
        run_folder,
        device=device,
        model=model,
        adapt=adapt,
        site=site,
        sensitivity=sensitivity,
        positive=positive,
        fast=fast,
        code=code,
    )
