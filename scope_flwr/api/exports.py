"""Hand a model over."""

import os
from collections.abc import Iterable
from pathlib import Path

from scope_flwr.algorithms.correction import FEWEST_IMAGES
from scope_flwr.api.output import warn
from scope_flwr.data.sources import list_images

PathLike = str | os.PathLike[str]


def export(
    run_folder: PathLike,
    output: PathLike,
    *,
    adapt: PathLike | Iterable[PathLike] | None = None,
    library: bool = True,
    site: str | None = None,
    device: str = "auto",
    model: PathLike | None = None,
) -> Path:
    """Write one new folder, backbone included, that `load` opens offline. Return its path.

    `adapt` is unlabelled images of the new site: the model adapts to them once, and is frozen.
    `library=False` leaves out each source site's adapters. The rest are as in `load`.
    """
    return write_export(run_folder, output, adapt, library, site, device, model)[0]


def write_export(
    run_folder: PathLike,
    output: PathLike,
    adapt: PathLike | Iterable[PathLike] | None,
    library: bool,
    site: str | None,
    device: str,
    model: PathLike | None,
) -> tuple[Path, int]:
    """Also return the number of images that the model adapted to."""
    from scope_flwr.exporting import check_target, export_model
    from scope_flwr.prediction import Predictor

    target = Path(output).expanduser().absolute()
    check_target(target)
    predictor = Predictor(run_folder, device=device, model=model, site=site)
    places = [adapt] if isinstance(adapt, str | os.PathLike) else adapt
    catalog = list_images(list(map(Path, places)), predictor.classes) if places else None
    warn(problem.message for problem in (catalog.problems if catalog else []))
    trained = export_model(predictor, target, library=library, adapt_to=catalog)
    if catalog and trained.correction is None and predictor._site.settings.corrects:
        fewest = max(FEWEST_IMAGES, 2 * len(predictor.classes))
        warn([f"The correction needs {fewest} images or more, and was left out."])
    return target, len(catalog.samples) if catalog else 0
