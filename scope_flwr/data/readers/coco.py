"""COCO's JSON files, as the COCO data set, Roboflow, CVAT and Label Studio write them."""

import json
import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from scope_flwr.data.catalog import Problem
from scope_flwr.data.layouts.mask_places import split_in_export
from scope_flwr.data.masks.drawings import Drawing, Shape
from scope_flwr.data.masks.shapes import coco_polygons, coco_runs
from scope_flwr.data.names import absolute, split_in
from scope_flwr.data.readers.annotations import (
    Annotated,
    AnnotationReader,
    Export,
    annotation_text,
    files_ending,
    numbered,
)
from scope_flwr.data.readers.base import DataSource
from scope_flwr.data.text import peek
from scope_flwr.errors import ScopeError

# Only a file's start is looked at, and any one of its three lists may fill that.
_LIST = re.compile(r'"(images|annotations|categories)"\s*:\s*\[')
_FIELD = re.compile(r'"(file_name|coco_url|image_id|segmentation|supercategory|synset)"\s*:')


class CocoFiles(AnnotationReader):
    """Reads polygons and run lengths. A crowd is drawn as its class, like any other object."""

    name = "COCO annotations"
    key = "coco"
    lists_images = True

    def find(self, source: DataSource) -> list[Path]:
        return list(filter(_is_coco, files_ending(source, (".json",))))

    def annotated(self, files: list[Path], export: Export) -> Iterator[Annotated]:
        for file in files:
            try:
                yield from _read(file, json.loads(annotation_text(file)), export)
            except (json.JSONDecodeError, RecursionError) as error:
                raise ScopeError(f"{file} is not valid JSON: {error}.") from None
            except KeyError as error:
                raise ScopeError(f"{file} lacks the field {error}, which COCO needs.") from None
            except (TypeError, ValueError, AttributeError, OverflowError) as error:
                raise ScopeError(f"{file} is not laid out as COCO's files are: {error}.") from None


def _is_coco(path: Path) -> bool:
    """Say whether a file is meant as COCO. A damaged one counts, so that it gets reported."""
    if not (start := peek(path).strip()):
        return "coco" in path.name.lower() or path.name.startswith("instances_")
    return not start.startswith("[") and bool(_LIST.search(start) and _FIELD.search(start))


def _read(file: Path, whole: dict[str, Any], export: Export) -> Iterator[Annotated]:
    images, objects = whole["images"], whole.get("annotations") or []
    if objects and "caption" in objects[0]:
        return
    if objects and "segments_info" in objects[0]:
        message = f"{file} is in COCO's panoptic format, which is not read. Export instances."
        export.problems.append(Problem("warning", "unread-format", message))
        return
    names = _categories(whole["categories"], objects) if objects else {}
    classes = numbered({name: number for number, name in reversed(names.items())})
    shapes: dict[str, list[Shape]] = defaultdict(list)
    for one in objects:
        if (category := int(one["category_id"])) not in names:
            raise ScopeError(f"{file} has objects of category {category}, which it does not name.")
        shapes[str(one["image_id"])] += _shapes(one, names[category])
    if len(ids := {str(image["id"]) for image in images}) < len(images):
        raise ScopeError(f"{file} gives several images one id, so their objects are mixed up.")
    if lost := sorted(shapes.keys() - ids):
        message = f"{file} has objects for {len(lost)} image ids that it lacks, such as {lost[0]}."
        export.problems.append(Problem("warning", "spare-mask", message))
    split = split_in(file.stem) or split_in_export([absolute(file).parent.name])
    written = [image.get("file_name") or image.get("coco_url") or "" for image in images]
    paths = export.locate(file, [(name, split) for name in written])
    # A site's own file may well have no object, but a test set's has them withheld.
    is_labelled = bool(objects) or ("annotations" in whole and split != "test")
    for image, path in zip(images, paths, strict=True):
        width, height = int(image.get("width") or 0), int(image.get("height") or 0)
        size = (width, height) if width and height else None
        drawing = Drawing(str(file), classes, shapes[str(image["id"])], size)
        if path:
            yield Annotated(path, drawing if is_labelled else None, split)


def _categories(categories: list[dict[str, Any]], objects: list[dict[str, Any]]) -> dict[int, str]:
    """Return the names by id, without the parent of them all that Roboflow adds as id 0."""
    names = {int(category["id"]): str(category["name"]) for category in categories}
    if any(category["name"] in (None, "") for category in categories):
        raise ValueError("a category has no name")
    parents = {category.get("supercategory") for category in categories if int(category["id"])}
    if 0 in names and names[0] in parents and all(int(one["category_id"]) for one in objects):
        del names[0]
    return names


def _shapes(one: dict[str, Any], name: str) -> list[Shape]:
    outline = one.get("segmentation")
    if isinstance(outline, dict):
        return [Shape(name, coco_runs, (outline["size"], outline["counts"]))]
    if outline and any(outline):
        is_nested = isinstance(outline[0], list)  # Some converters omit the outer list.
        return [Shape(name, coco_polygons, outline if is_nested else [outline])]
    left, top, width, height = map(float, one["bbox"])
    corners = [left, top, left + width, top, left + width, top + height, left, top + height]
    return [Shape(name, coco_polygons, [corners], is_box=True)]
