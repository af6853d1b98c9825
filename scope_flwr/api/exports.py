"""Hand a model over."""

from collections.abc import Iterable
from pathlib import Path

from scope_flwr.files import PathLike, as_paths


def export(
    run_folder: PathLike,
    output: PathLike,
    *,
    adapt: PathLike | Iterable[PathLike] | None = None,
    library: bool = True,
    site: str | None = None,
    device: str = "auto",
    model: PathLike | None = None,
    onnx: bool = False,
    sensitivity: float | None = None,
    positive: str | None = None,
    code: PathLike | Iterable[PathLike] | None = None,
) -> Path:
    """Write one new folder, with the backbone and a model card, that `load` opens offline.

    `adapt` is a whole new site's images: the folder is then the one that `adapt` writes.
    `library=False` leaves out each source site's adapters. `onnx=True` adds model.onnx. The rest
    are as in `load`. Return the folder's path.
    """
    from scope_flwr import exporting
    from scope_flwr.api.sites import adapted_site
    from scope_flwr.prediction import Predictor

    exporting.check_target(target := Path(output).expanduser().absolute())
    received = Predictor.open(
        run_folder,
        device=device,
        model=model,
        adapt=bool(images := as_paths(adapt)),
        site=site,
        sensitivity=sensitivity,
        positive=positive,
        code=code,
    )
    exported, scores = exporting.for_export(received, Path(run_folder).expanduser(), site, library)
    with exporting.new_folder(exported, target) as partial:
        if images:
            adapted_site(received, exported, images).write(partial, target.name, scores, onnx)
        else:
            exporting.write_model(exported, partial, target.name, scores, onnx)
    return target
