"""`scope-flwr report`: one HTML file for a run or a study."""

from pathlib import Path
from typing import Annotated

import typer

from scope_flwr.api.output import console


def report(
    folder: Annotated[Path, typer.Argument(help="The folder of a run or of a study.")],
    output: Annotated[
        Path | None, typer.Option(help="Write the HTML file here, not to FOLDER/report.html.")
    ] = None,
) -> None:
    """Write a self-contained HTML report, and its figures as PDF."""
    from scope_flwr.report import write_report

    page, *figures = write_report(folder, output)
    console().print(f"Wrote {page}")
    if figures:
        console().print(f"Wrote its figures as PDF to {figures[0].parent}")
