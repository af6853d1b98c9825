"""Open a trained model."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

from scope_flwr.files import PathLike

if TYPE_CHECKING:
    from scope_flwr.prediction import Predictor


def load(
    run_folder: PathLike,
    *,
    device: str = "auto",
    model: PathLike | None = None,
    adapt: bool = False,
    site: str | None = None,
    sensitivity: float | None = None,
    positive: str | None = None,
    fast: bool = False,
    code: PathLike | Iterable[PathLike] | None = None,
) -> "Predictor":
    """Open a run's model for prediction.

    `model` says where its backbone is, if that has moved. Each image is answered alone, unless
    `adapt=True` says that the images of a call are a whole site's, in its usual mix of classes:
    the model then adapts to them. `site` names a simulated site, for its own model. With two
    classes, `sensitivity` sets a threshold for naming `positive`, which is otherwise the second.
    `fast` multiplies in bfloat16 on a GPU, or a CPU that has it, which can change a close call.
    `code` names the files or modules of your own that the model needs, such as its trainable part.
    """
    from scope_flwr.prediction import Predictor  # It imports torch, which takes seconds.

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
