"""CVAT's "Segmentation mask 1.1" and "PASCAL VOC" exports, which have a labelmap.txt."""

from collections.abc import Iterator
from pathlib import Path

from scope_flwr.data.masks.classes import read_labelmap
from scope_flwr.data.masks.drawings import Drawing
from scope_flwr.data.names import split_in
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

_MASKS, _INSTANCES = "SegmentationClass", "SegmentationObject"


class LabelmapFolders(AnnotationReader):
    """Reads the colours in SegmentationClass/, and the splits in ImageSets/Segmentation/."""

    name = "masks with a labelmap.txt"
    key = "labelmap"
    has_mask_files = True

    def find(self, source: DataSource) -> list[Path]:
        files = files_ending(source, ("labelmap.txt",))
        return [file for file in files if (file.parent / _MASKS).is_dir()]

    def annotated(self, files: list[Path], export: Export) -> Iterator[Annotated]:
        export.images = [p for p in export.images if not {_MASKS, _INSTANCES} & set(p.parts)]
        for file in files:
            names, numbers = read_labelmap(file)
            legend = {value: names[number] for value, number in numbers.items()}
            classes = {name: number for number, name in names.items()}
            top, splits = file.parent / _MASKS, _splits(file.parent)
            masks = {p.relative_to(top).with_suffix("").as_posix(): p for p in walk(top).images}
            if not masks:
                raise ScopeError(f"{top} holds no mask.")
            paths = export.locate(file, [(name, splits.get(name, "")) for name in masks])
            for (name, mask), path in zip(masks.items(), paths, strict=True):
                drawing = Drawing(str(mask), classes, legend=legend, has_colours=True)
                if path:
                    yield Annotated(path, drawing, splits.get(name, ""))


def _splits(folder: Path) -> dict[str, str]:
    """Return the split of each image that a list such as `train.txt` names."""
    lists = sorted((folder / "ImageSets" / "Segmentation").glob("*.txt"))
    return {
        line.strip(): split
        for path in lists
        if (split := split_in(path.stem))
        for line in annotation_text(path).split("\n")
    }
