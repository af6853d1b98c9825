"""`scope-flwr export`: hand a model over to a new site."""

from pathlib import Path
from typing import Annotated

import typer

from scope_flwr.cli.common import (
    Device,
    MovedBackbone,
    RunFolderArgument,
    SiteOption,
    console,
    warn,
)
from scope_flwr.data.sources import list_images


def export(
    run_folder: RunFolderArgument,
    output: Annotated[Path, typer.Argument(help="The new folder to write.")],
    adapt: Annotated[
        list[Path] | None,
        typer.Option(help="Unlabelled images of the new site: adapt to them once, then freeze."),
    ] = None,
    library: Annotated[bool, typer.Option(help="Include each source site's adapters.")] = True,
    site: SiteOption = None,
    device: Device = "auto",
    model: MovedBackbone = None,
) -> None:
    """Write one folder, backbone included, that `predict` opens offline."""
    from scope_flwr.algorithms.correction import FEWEST_IMAGES
    from scope_flwr.export import check_target, export_model
    from scope_flwr.prediction import Predictor

    check_target(output)
    predictor = Predictor(run_folder, device=device, model=model, site=site)
    catalog = list_images(adapt, predictor.classes) if adapt else None
    warn([problem.message for problem in catalog.problems] if catalog else [])
    trained = export_model(predictor, output.absolute(), library=library, adapt_to=catalog)
    if catalog:
        if trained.correction is None and predictor._site.settings.tta_correction:
            fewest = max(FEWEST_IMAGES, 2 * len(predictor.classes))
            warn([f"The correction needs {fewest} images or more, and was left out."])
        console().print(f"Adapted to {len(catalog.samples):,} images, and frozen.")
    console().print(f"Wrote {output}")
