"""CVAT's own format, which it calls "CVAT for images 1.1": an annotations.xml beside images/."""

import math
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from xml.etree.ElementTree import Element, ParseError

from defusedxml import DefusedXmlException, ElementTree

from scope_flwr.data.catalog import Problem
from scope_flwr.data.masks.drawings import Drawing, Shape
from scope_flwr.data.masks.shapes import coco_polygons, cvat_brush, cvat_ellipse
from scope_flwr.data.names import some, split_in
from scope_flwr.data.readers.annotations import (
    Annotated,
    AnnotationReader,
    Export,
    annotation_text,
    files_ending,
)
from scope_flwr.data.readers.base import DataSource
from scope_flwr.data.text import peek
from scope_flwr.errors import ScopeError

_ROOT = re.compile(r"<annotations[\s>].*<(version|meta|image|track)[\s>]", re.DOTALL)
_AREAS = ("polygon", "mask", "ellipse", "box")


class CvatFiles(AnnotationReader):
    """Reads polygons, brush masks and ellipses, in the layers that their `z_order` gives."""

    name = "CVAT annotations"
    key = "cvat"
    lists_images = True

    def find(self, source: DataSource) -> list[Path]:
        return [path for path in files_ending(source, (".xml",)) if _ROOT.search(peek(path))]

    def annotated(self, files: list[Path], export: Export) -> Iterator[Annotated]:
        for file in files:
            try:
                root = ElementTree.fromstring(annotation_text(file), forbid_dtd=True)
                yield from _read(file, root, export)
            except DefusedXmlException:
                raise ScopeError(f"{file} has a DOCTYPE, which is unsafe. Remove it.") from None
            except ParseError as error:
                raise ScopeError(f"{file} is not valid XML: {error}.") from None
            except KeyError as error:
                raise ScopeError(
                    f"{file} lacks the attribute {error}, which CVAT writes."
                ) from None
            except ValueError as error:
                raise ScopeError(f"{file} has a number that cannot be read: {error}.") from None


def _read(file: Path, root: Element, export: Export) -> Iterator[Annotated]:
    if root.find("track") is not None:
        raise ScopeError(
            f"{file} has tracks, as 'CVAT for video' writes them. Export it as 'CVAT for images'."
        )
    images = root.findall("image")
    declared = [name.text or "" for name in root.iterfind("meta/*/labels/label/name")]
    drawn = sorted({one.get("label", "") for image in images for one in image if one.tag in _AREAS})
    names = [name for name in dict.fromkeys(declared + drawn) if name.lower() != "background"]
    classes = dict.fromkeys(declared + drawn, 0) | {name: n for n, name in enumerate(names, 1)}
    others = Counter(
        one.tag for image in images for one in image if one.tag not in (*_AREAS, "tag")
    )
    if others:
        kinds = some(f"{count} {kind}" for kind, count in others.most_common())
        message = f"{file} has shapes that cover no area, which are left out: {kinds}."
        export.problems.append(Problem("warning", "unread-shapes", message))
    subset = root.findtext("meta/*/subset") or ""
    splits = [split_in(image.get("subset", subset)) or split_in(file.stem) for image in images]
    # A project's export has a folder for each subset, which the images' names leave out.
    written = [f"{image.get('subset', '')}/{image.attrib['name']}".lstrip("/") for image in images]
    paths = export.locate(file, list(zip(written, splits, strict=True)))
    for image, path, split in zip(images, paths, splits, strict=True):
        shapes = [_shape(one) for one in image if one.tag in _AREAS]
        size = int(image.attrib["width"]), int(image.attrib["height"])
        if path:
            yield Annotated(path, Drawing(str(file), classes, shapes, size), split)


def _shape(element: Element) -> Shape:
    given = element.attrib
    name, layer, degrees = given["label"], int(given.get("z_order", 0)), given.get("rotation", "0")
    if element.tag == "polygon":
        points = list(map(float, re.split("[,;]", given["points"])))
        return Shape(name, coco_polygons, [points], layer)
    if element.tag == "mask":
        box = [given[key] for key in ("left", "top", "width", "height")]
        return Shape(name, cvat_brush, list(map(int, box + given["rle"].split(","))), layer)
    if element.tag == "ellipse":
        numbers = [*(given[key] for key in ("cx", "cy", "rx", "ry")), degrees]
        return Shape(name, cvat_ellipse, list(map(float, numbers)), layer)
    left, top, right, bottom = (float(given[key]) for key in ("xtl", "ytl", "xbr", "ybr"))
    centre, angle = complex(left + right, top + bottom) / 2, math.radians(float(degrees))
    corners = [
        complex(left, top),
        complex(right, top),
        complex(right, bottom),
        complex(left, bottom),
    ]
    turned = [centre + (z - centre) * complex(math.cos(angle), math.sin(angle)) for z in corners]
    points = [part for corner in turned for part in (corner.real, corner.imag)]
    return Shape(name, coco_polygons, [points], layer, is_box=True)
