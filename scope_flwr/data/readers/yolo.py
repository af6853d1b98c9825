"""YOLO's text files of polygons, as Ultralytics, Roboflow, CVAT and Label Studio write them."""

import functools
import itertools
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import yaml

from scope_flwr.data.catalog import Problem
from scope_flwr.data.masks.drawings import Drawing, Shape
from scope_flwr.data.masks.shapes import yolo_polygon
from scope_flwr.data.names import absolute, some, split_of
from scope_flwr.data.readers.annotations import (
    Annotated,
    AnnotationReader,
    Export,
    annotation_text,
    files_ending,
)
from scope_flwr.data.readers.base import DataSource
from scope_flwr.data.text import peek
from scope_flwr.data.walk import walk
from scope_flwr.errors import ScopeError

_LINE = re.compile(r"\s*\d+(\.0*)?([ \t]+[-+.\deE]+){4}")
_NAMES = re.compile(r"^\W{0,2}names\W?\s*:", re.MULTILINE)
_NAME_LISTS = ("classes.txt", "obj.names")
_MOST_YAML_BYTES = 1_000_000
_MARGIN = 0.01  # by which Ultralytics lets a point lie outside the image


class YoloFiles(AnnotationReader):
    """Reads `labels/X.txt` for `images/X.jpg`, or `X.txt` beside it, and the names in data.yaml.

    As in Ultralytics, an image without a text file is background, a smaller object lies on top of
    a larger one, and the points are on the upright image.
    """

    name = "YOLO labels"
    key = "yolo"
    unlisted = "empty"

    def find(self, source: DataSource) -> list[Path]:
        if not source.path.is_dir():
            is_yaml = files_ending(source, (".yaml", ".yml")) and _NAMES.search(peek(source.path))
            return [source.path] if is_yaml else []
        texts = set(files_ending(source, (".txt",)))
        images = source.listing.images if texts else []
        files = [file for image in images for file in _places(image) if file in texts]
        filled = itertools.islice(filter(str.strip, map(peek, files)), 20)
        return files if any(map(_LINE.match, filled)) else []

    def annotated(self, files: list[Path], export: Export) -> Iterator[Annotated]:
        source = export.source
        listing = source.listing if export.root == source.path else walk(export.root)
        texts = {path for path in listing.tables if path.suffix == ".txt"}
        yamls = [path for path in listing.others if path.suffix.lower() in (".yaml", ".yml")]
        yamls = [p for p in yamls if _NAMES.search(peek(p))] if source.path.is_dir() else files
        lists = [path for path in (*listing.tables, *listing.others) if path.name in _NAME_LISTS]
        projects = [_Project(path) for path in yamls or lists]
        nearest = functools.cache(functools.partial(_nearest, projects))
        for image in export.images:
            file, project = (
                next((p for p in _places(image) if p in texts), None),
                nearest(image.parent),
            )
            if not file:
                continue
            texts.discard(file)
            try:
                shapes, classes = _read(file, project)
            except ScopeError as error:
                export.problems.append(Problem("error", "bad-row", str(error)))
                shapes, classes = [], {}
            drawing = Drawing(str(file), classes, shapes, overlap="smaller", orientation="upright")
            yield Annotated(image, drawing, project.split_of(image) if project else "")
        if spare := sorted(p for p in texts if "labels" in p.parts and _LINE.match(peek(p))):
            message = f"{len(spare)} label files have no image: {some(map(str, spare), 3)}."
            export.problems.append(Problem("warning", "spare-mask", message))


class _Project:
    """The classes' names and the splits' images, from a data.yaml or a plain list of names."""

    def __init__(self, path: Path) -> None:
        self.path, self._splits = path, dict[Path, set[str]]()
        self.folder = absolute(path).parent
        self.folder = self.folder.parent if self.folder.name == "labels" else self.folder
        if path.name in _NAME_LISTS:
            whole = {"names": annotation_text(path).strip().split("\n")}
        else:
            whole = _yaml(path)
        names: Any = whole.get("names")
        pairs = list(names.items() if isinstance(names, dict) else enumerate(names or ()))
        if isinstance(names, str) or not all(
            str(index).isdecimal() and isinstance(name, str) for index, name in pairs
        ):
            raise ScopeError(f"In {path}, names must be a list of the classes' names.")
        if "kpt_shape" in whole:
            raise ScopeError(f"{path} is for YOLO's key points, which outline nothing.")
        self.names = {int(index): name.strip() for index, name in pairs}
        self.classes = {name: index + 1 for index, name in self.names.items()}
        for key in ("train", "val", "test"):
            written: Any = whole.get(key) or []
            for text in [written] if isinstance(written, str) else written:
                for place in self._listed(text) if isinstance(text, str) else []:
                    self._splits.setdefault(place, set()).add(split_of(key))

    def split_of(self, image: Path) -> str:
        """Return the split that lists the image or a folder above it, if exactly one does."""
        path = absolute(image)
        splits = next(filter(None, map(self._splits.get, (path, *path.parents))), set())
        return min(splits) if len(splits) == 1 else ""

    def _listed(self, text: str) -> list[Path]:
        place = self._found(text)
        if place and place.suffix == ".txt":
            return list(filter(None, map(self._found, annotation_text(place).split("\n"))))
        return [place] if place else []

    def _found(self, text: str) -> Path | None:
        """Follow the longest end of a path that exists here. Roboflow writes `../train`."""
        parts = [part for part in re.split(r"[/\\]", text.strip()) if part not in ("", ".", "..")]
        ends = (self.folder.joinpath(*parts[start:]) for start in range(len(parts)))
        return next((path for path in ends if len(path.name) < 250 and path.exists()), None)


def _yaml(path: Path) -> dict[str, Any]:
    if path.stat().st_size > _MOST_YAML_BYTES:
        raise ScopeError(f"{path} is over the limit of 1 MB for a YAML file.")
    try:
        # This loader builds only texts, lists and mappings, so the class `no` is not False.
        whole = yaml.load(annotation_text(path), yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError) as error:
        raise ScopeError(f"{path} is not valid YAML: {error}") from None
    return whole if isinstance(whole, dict) else {}


def _nearest(projects: Sequence[_Project], folder: Path) -> _Project | None:
    """Return the project in the closest folder above the images, or the only one there is."""
    for above in (absolute(folder), *absolute(folder).parents):
        if here := [project for project in projects if project.folder == above]:
            if any(project.names != here[0].names for project in here):
                raise ScopeError(
                    f"{some(str(project.path) for project in here)} name different classes. Give "
                    "the path of the one that you mean."
                )
            return here[0]
    return projects[0] if len(projects) == 1 else None


def _places(image: Path) -> list[Path]:
    """Return where an image's labels may be."""
    beside = image.with_suffix(".txt")
    parts = list(beside.parts)
    if "images" not in parts[:-1]:
        return [beside]
    parts[len(parts) - 1 - parts[::-1].index("images")] = "labels"
    return [Path(*parts), beside]


def _read(file: Path, project: _Project | None) -> tuple[list[Shape], dict[str, int]]:
    shapes, classes = [], project.classes if project else {}
    for number, line in enumerate(annotation_text(file).split("\n"), start=1):
        if not line.strip():
            continue
        where = f"{file}, line {number}"
        try:
            index, *points = map(float, line.split())
        except ValueError:
            index, points = -1, []
        if len(points) < 4 or len(points) % 2 or index < 0 or not float(index).is_integer():
            raise ScopeError(f"{where} is not a class's number and then pairs of x and y.")
        if not all(-_MARGIN <= point <= 1 + _MARGIN for point in points):
            raise ScopeError(
                f"{where} has points outside 0 to 1. YOLO's are fractions of the sides."
            )
        if project and int(index) not in project.names:
            raise ScopeError(f"{where} has the class {index:.0f}, which {project.path} lacks.")
        name = project.names[int(index)] if project else f"class {index:.0f}"
        classes.setdefault(name, int(index) + 1)
        if is_box := len(points) == 4:
            x, y, width, height = points
            left, right, top, bottom = x - width / 2, x + width / 2, y - height / 2, y + height / 2
            points = [left, top, right, top, right, bottom, left, bottom]
        shapes.append(Shape(name, yolo_polygon, points, is_box=is_box))
    return shapes, classes
