"""What several commands share."""

from pathlib import Path
from typing import Annotated

import typer

SettingArguments = Annotated[
    list[str] | None,
    typer.Argument(metavar="[FILE.yaml] [KEY=VALUE]...", help="Settings.", show_default=False),
]
RunFolderArgument = Annotated[Path, typer.Argument(help="A finished run's folder, or an export.")]
Device = Annotated[str, typer.Option(help="auto, cpu or cuda.")]
SiteOption = Annotated[str | None, typer.Option(help="Use this simulated site's own model.")]
MovedBackbone = Annotated[str | None, typer.Option(help="The backbone, if it has moved.")]
