"""`scope-flwr export`: hand a model over to a new site."""

from pathlib import Path
from typing import Annotated

import typer

from scope_flwr.api.output import console
from scope_flwr.cli.common import (
    Device,
    MovedBackbone,
    RunFolderArgument,
    SiteOption,
)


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
    from scope_flwr.api.exports import write_export

    _, images = write_export(run_folder, output, adapt, library, site, device, model)
    if images:
        console().print(f"Adapted to {images:,} images, and frozen.")
    console().print(f"Wrote {output}")
