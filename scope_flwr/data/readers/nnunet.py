"""nnU-Net's raw layout in two dimensions: imagesTr/X_0000.png, labelsTr/X.png and dataset.json."""

import json
import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from scope_flwr.data.catalog import Problem
from scope_flwr.data.masks.drawings import Drawing
from scope_flwr.data.names import some
from scope_flwr.data.readers.annotations import (
    Annotated,
    AnnotationReader,
    Export,
    annotation_text,
    files_ending,
)
from scope_flwr.data.readers.base import DataSource
from scope_flwr.data.walk import walk
from scope_flwr.errors import ScopeError

_CHANNEL = re.compile(r"_\d{4}$")
_VOLUMES = (".nii", ".nii.gz", ".nrrd", ".mha", ".mhd")


class NnUnetFolders(AnnotationReader):
    """Reads imagesTr as the split train and imagesTs as test, which needs no masks."""

    name = "nnU-Net folders"
    key = "nnunet"
    has_mask_files = True

    def find(self, source: DataSource) -> list[Path]:
        files = files_ending(source, ("dataset.json",))
        return [file for file in files if (file.parent / "imagesTr").is_dir()]

    def annotated(self, files: list[Path], export: Export) -> Iterator[Annotated]:
        export.root = export.source.folder
        export.images = []  # Other folders hold nnU-Net's masks and predictions.
        for file in files:
            if volumes := [p for p in file.parent.glob("imagesTr/*") if p.name.endswith(_VOLUMES)]:
                raise ScopeError(
                    f"{file.parent} holds nnU-Net volumes, such as {min(volumes).name}. "
                    "Volumes of masks are not read. Save their slices as PNG or TIFF files."
                )
            legend = _legend(file)
            classes = {name: value for value, name in legend.items()}
            for part in ("Tr", "Ts"):
                masks = _cases(file.parent / f"labels{part}", has_channels=False)
                for case, image in _cases(file.parent / f"images{part}", has_channels=True).items():
                    mask = masks.pop(case, None)
                    yield Annotated(
                        image, Drawing(str(mask), classes, legend=legend) if mask else None
                    )
                if masks:
                    message = (
                        f"{len(masks)} masks have no image: {some(map(str, masks.values()), 3)}."
                    )
                    export.problems.append(Problem("warning", "spare-mask", message))


def _cases(folder: Path, has_channels: bool) -> dict[str, Path]:
    """Return a folder's files under their cases' names."""
    cases = defaultdict(list)
    for path in walk(folder).images if folder.is_dir() else []:
        cases[_CHANNEL.sub("", path.stem) if has_channels else path.stem].append(path)
    for paths in (paths for paths in cases.values() if len(paths) > 1):
        raise ScopeError(
            f"{folder} has several files for one nnU-Net case, such as a file for each channel: "
            f"{some(path.name for path in paths)}. Save each case as one image with all channels."
        )
    return {case: paths[0] for case, paths in cases.items()}


def _legend(file: Path) -> dict[int, str]:
    """Return each value's name. One that is only part of a region is named by its number."""
    try:
        labels = json.loads(annotation_text(file))["labels"]
        if all(key.isdecimal() and isinstance(name, str) for key, name in labels.items()):
            labels = {name: key for key, name in labels.items()}  # The first nnU-Net's order.
        regions = {
            name: list(map(int, values if isinstance(values, list) else [values]))
            for name, values in labels.items()
        }
    except (ValueError, TypeError, LookupError, AttributeError, RecursionError, OverflowError):
        raise ScopeError(
            f'{file} must be JSON with "labels", as in {{"background": 0, "lesion": 1}}.'
        ) from None
    legend = {value: str(value) for values in regions.values() for value in values}
    legend |= {values[0]: name for name, values in regions.items() if len(values) == 1}
    return legend | {0: "background"}
