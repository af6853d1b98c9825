"""What several commands share."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

if TYPE_CHECKING:
    from scope_flwr.tracking.callbacks import Callbacks

SettingArguments = Annotated[
    list[str] | None,
    typer.Argument(metavar="[FILE.yaml] [KEY=VALUE]...", help="Settings.", show_default=False),
]
RunFolderArgument = Annotated[Path, typer.Argument(help="A finished run's folder, or an export.")]
Device = Annotated[str, typer.Option(help="auto, cpu or cuda.")]
SiteOption = Annotated[str | None, typer.Option(help="Use this simulated site's own model.")]
MovedBackbone = Annotated[str | None, typer.Option(help="The backbone, if it has moved.")]
ImageArguments = Annotated[
    list[Path],
    typer.Argument(help="Image files, folders or tables, and settings such as layout=class/group."),
]
Adapt = Annotated[
    bool,
    typer.Option(help="The images are a whole site's, in its usual mix of classes: adapt to them."),
]
SkipBad = Annotated[bool, typer.Option("--skip-bad-images", help="Leave out unreadable images.")]
Sensitivity = Annotated[
    float | None, typer.Option(help="With two classes, answer by a threshold that gives this.")
]
Positive = Annotated[str | None, typer.Option(help="The positive class, if not the second.")]
CallbackOptions = Annotated[
    list[str] | None,
    typer.Option(metavar="FILE.py:NAME", help="Call this with each event. It can be repeated."),
]
MlflowOption = Annotated[
    str | None, typer.Option(metavar="STORE", help="Log to this MLflow URI or SQLite file.")
]


def callbacks_of(names: list[str] | None, mlflow_store: str | None) -> "Callbacks":
    """The callbacks that `--callback` and `--mlflow` ask for."""
    from scope_flwr.tracking import MlflowLogger
    from scope_flwr.tracking.callbacks import Callbacks

    loggers = [] if mlflow_store is None else [MlflowLogger(mlflow_store)]
    return Callbacks([*(names or []), *loggers])


OwnCode = Annotated[
    list[str] | None,
    typer.Option(
        help="A file or module of your own code that the model needs.", show_default=False
    ),
]
