"""`scope-flwr export`: hand a model over to a new site."""

from pathlib import Path
from typing import Annotated

import typer

from scope_flwr.api.output import console
from scope_flwr.cli.common import (
    Device,
    MovedBackbone,
    OwnCode,
    Positive,
    RunFolderArgument,
    Sensitivity,
    SiteOption,
)


def export(
    run_folder: RunFolderArgument,
    output: Annotated[Path, typer.Argument(help="The new folder to write.")],
    adapt: Annotated[
        list[Path] | None,
        typer.Option(help="A whole new site's images, as for `scope-flwr adapt`."),
    ] = None,
    library: Annotated[bool, typer.Option(help="Include each source site's adapters.")] = True,
    site: SiteOption = None,
    device: Device = "auto",
    model: MovedBackbone = None,
    code: OwnCode = None,
    onnx: Annotated[bool, typer.Option("--onnx", help="Also write model.onnx.")] = False,
    sensitivity: Sensitivity = None,
    positive: Positive = None,
) -> None:
    """Write one folder, with the backbone and a model card, that `predict` opens offline."""
    from scope_flwr.api import exports

    exports.export(
        run_folder,
        output,
        adapt=adapt,
        library=library,
        site=site,
        device=device,
        model=model,
        onnx=onnx,
        sensitivity=sensitivity,
        positive=positive,
        code=code,
    )
    if adapt:
        console().print("Adapted to the images, and frozen.")
    console().print(f"Wrote {output}. Read its model_card.md before you hand it on.")
