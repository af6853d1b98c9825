"""Federated learning for sites whose images look different."""

import os
from pathlib import Path
from typing import TYPE_CHECKING

from scope_flwr.errors import ScopeError

if TYPE_CHECKING:
    from scope_flwr.prediction import Predictor

__all__ = ["ScopeError", "__version__", "load"]
__version__ = "0.1.0"

# Flower's app bundle drops the links to strategies/, clients/ and conf/: look beside the package.
if not (Path(__file__).parent / "strategies").is_dir():
    __path__.append(str(Path(__file__).parent.parent))


def load(
    run_folder: str | os.PathLike[str],
    *,
    device: str = "auto",
    model: str | os.PathLike[str] | None = None,
    adapt: bool = True,
    site: str | None = None,
) -> "Predictor":
    """Open a run's model for prediction.

    `model` says where its backbone is, if that has moved. `adapt=False` turns test-time
    adaptation off. `site` names a simulated site, for its own model.
    """
    from scope_flwr.prediction import Predictor  # importing the package alone loads no torch

    return Predictor(run_folder, device=device, model=model, adapt=adapt, site=site)
