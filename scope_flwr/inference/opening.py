"""Open a stored model with its backbone. It runs no code that the user has not named."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from scope_flwr.config import Settings
from scope_flwr.config.extensions import Seam, file_of
from scope_flwr.errors import ScopeError
from scope_flwr.files import PathLike
from scope_flwr.models.opening import StoredBackbone, open_backbone
from scope_flwr.store.folder import RunFolder
from scope_flwr.store.model_file import Description
from scope_flwr.training.runtime import choose_runtime, place


def model_path(path: Path) -> Path:
    """The model file of a run or an export, or a ScopeError that says why it has none."""
    folder = RunFolder(path)
    if path.is_file() or folder.model.is_file():
        return (path if path.is_file() else folder.model).absolute()
    if cause := folder.error():
        raise ScopeError(f"The run in {path} failed, so it holds no model. {cause}")
    if folder.result_file.is_file():
        raise ScopeError(f"{folder.model} is gone. `scope-flwr resume {path}` rebuilds it.")
    raise ScopeError(f"{path} is not the folder of a finished run: it has no {folder.model.name}.")


def with_code(settings: Settings, seams: Iterable[Seam], code: Iterable[PathLike]) -> Settings:
    """Point the model's outside components at the files or modules in `code`.

    A model may come from anyone, so what it names is not imported unless the user names it too.
    An installed entry point needs no such consent.
    """
    offered = {Path(one).name: os.fspath(one) for one in code}
    for seam in seams:
        place, colon, name = (getattr(settings, seam.key) or "").rpartition(":")
        if not colon:
            continue
        if (wanted := Path(place).name) not in offered:
            raise ScopeError(
                f"This model was made with {seam.key}={wanted}:{name}, and a model never runs code "
                f"by itself. If you trust that code, name it with --code {wanted}, or code= in "
                "Python."
            )
        reference = f"{offered[wanted]}:{name}"
        settings = settings.replace(**{seam.key: f"{file_of(reference) or offered[wanted]}:{name}"})
    return settings


def backbone_of(description: Description, settings: Settings, name: str) -> Any:
    """The backbone that the model was trained on, from the path or hub id `name`."""
    stated = description.backbone
    mean, std = (tuple(description.preprocessing[key]) for key in ("mean", "std"))
    stored = StoredBackbone(stated["fingerprint"], mean, std, stated.get("architecture", ""))
    backbone = open_backbone(settings, model=name, stored=stored)
    return place(backbone, choose_runtime(settings.device, settings.precision))
