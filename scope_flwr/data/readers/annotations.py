"""What is common to the formats in which annotation tools and competitions store masks."""

import functools
import os
import re
from abc import abstractmethod
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import ClassVar

from scope_flwr.config.groups.reading import AUTO
from scope_flwr.config.groups.run import SEGMENTATION
from scope_flwr.data.catalog import Entry, Problem, note
from scope_flwr.data.layouts.mask_pairs import pair_masks
from scope_flwr.data.layouts.mask_places import domains_of, is_plain_in_export, split_in_export
from scope_flwr.data.layouts.plausible import check_domains
from scope_flwr.data.layouts.stated import levels_of
from scope_flwr.data.masks.drawings import Drawing
from scope_flwr.data.masks.sets import UNCLEAR_MASKS, set_names
from scope_flwr.data.names import absolute, fold, some, split_of
from scope_flwr.data.options import as_setting
from scope_flwr.data.readers.base import DataSource, Reader
from scope_flwr.data.readers.mask_folders import MaskFolders
from scope_flwr.data.tables.locator import ImagesByName
from scope_flwr.data.text import MOST_TABLE_BYTES, read_text
from scope_flwr.data.walk import walk
from scope_flwr.errors import ScopeError

_APART = re.compile("anno|label|json|coco|csv|meta", re.IGNORECASE)  # folders without the images


@dataclass(frozen=True)
class Annotated:
    """An image that an export lists. A domain or a split that is "" is taken from the folders.

    `drawing` is None if the image is unlabelled, as those of a competition's test set are.
    """

    image: Path
    drawing: Drawing | None
    split: str = ""
    domain: str = ""
    group: str = ""


class Export:
    """The images that belong to some annotation files.

    Attributes:
        root: the folder in which they are. For a single annotation file, it is that file's folder,
            or the one above a folder such as `annotations`.
        images: the image files in it, without those that are masks by their names.
    """

    def __init__(self, source: DataSource) -> None:
        self.source, self.options, self.problems = source, source.options, source.problems
        self.root, files = self.options.data_folder or source.folder, source.listing.images
        if self.options.data_dir or not source.path.is_dir():
            files = walk(self.root).images
            if not (files or self.options.data_dir) and _APART.search(absolute(self.root).name):
                self.root = absolute(self.root).parent
                files = walk(self.root).images
        self.pairs = pair_masks(files)
        self.images = self.pairs.images
        self.by_name = ImagesByName(lambda: self.images)

    def locate(self, file: Path, named: Sequence[tuple[str, str]]) -> list[Path | None]:
        """Find the images that `file` names, and report those that are missing.

        `named` has each image's name as it is written, and its split or "". Sites and splits may
        each count their images from 1, so the images nearest to `file` are taken, and of those the
        ones in the split's own folder.
        """
        home = absolute(file).parent

        @functools.cache
        def nearness(folder: Path) -> int:
            return len(os.path.commonpath([home, absolute(folder)]))

        fitting = {text: self._ending_in(text) for text, _ in named}
        nearest = max((nearness(p.parent) for paths in fitting.values() for p in paths), default=0)
        if named and not nearest:
            raise ScopeError(
                f"The images that {file} lists, such as {named[0][0]}, are not in {self.root}. "
                "Export them too, or give their folder with data_dir=FOLDER."
            )
        images: list[Path | None] = []
        for text, split in named:
            paths = [path for path in fitting[text] if nearness(path.parent) == nearest]
            if len(paths) > 1:
                paths = [path for path in paths if self.split_of(path) == split] or paths
            if len(paths) > 1:  # `1.png` is not `left/1.png`, if there are both.
                depth = min(len(path.parts) for path in paths)
                paths = [path for path in paths if len(path.parts) == depth]
            images.append(paths[0] if len(paths) == 1 else None)
            if len(paths) != 1:
                cause = f"could be any of {some(map(str, paths), 3)}" if paths else "is missing"
                message = f"{file} lists the image {text}, which {cause}."
                self.problems.append(Problem("error", "missing-file", message))
        return images

    def split_of(self, image: Path) -> str:
        """Return the split that an image's folders give it, or ""."""
        return split_in_export(image.parent.relative_to(self.root).parts)

    def _ending_in(self, text: str) -> list[Path]:
        """Return the images that fit the longest end of a path, which may be another machine's."""
        parts = re.split(r"[/\\]+", text)
        ends = ("/".join(parts[start:]) for start in range(len(parts)))
        return next(filter(None, map(self.by_name.files, ends)), self.by_name.with_zeros(text))


class AnnotationReader(Reader):
    """A reader of one such format. A subclass gives `name`, `key`, `find` and `annotated`.

    Attributes:
        key: the value of `mask_source` that chooses this format.
        lists_images: whether one file lists many images, so that `mask_source` may name the file.
        has_mask_files: whether its masks are image files, which are then no rival to it.
        unlisted: what the format itself says of an image without an annotation, as a value of
            the setting `unlisted_images`.
    """

    key: ClassVar[str]
    lists_images: ClassVar[bool] = False
    has_mask_files: ClassVar[bool] = False
    unlisted: ClassVar[str] = AUTO

    @abstractmethod
    def find(self, source: DataSource) -> list[Path]:
        """Return the files that show `source` to be in this format. This must not raise."""

    @abstractmethod
    def annotated(self, files: list[Path], export: Export) -> Iterator[Annotated]:
        """Yield the images that these files annotate, without drawing anything."""

    @property
    def choice(self) -> str:
        return f"mask_source={self.key}"

    def recognises(self, source: DataSource) -> bool:
        return source.options.task == SEGMENTATION and bool(self._chosen(source))

    def read(self, source: DataSource) -> list[Entry]:
        files, export, options = self._chosen(source), Export(source), source.options
        listed = _each_once(list(self.annotated(files, export)))
        drawings = [one.drawing for one in listed if one.drawing]
        may_have_rival = options.mask_source == AUTO and source.path.is_dir()
        if may_have_rival and export.pairs.masks_of and not self.has_mask_files:
            if all(shape.is_box for drawing in drawings for shape in drawing.shapes):
                source.listing.tables = sorted(set(source.listing.tables) - set(files))
                return MaskFolders().read(source)
            choices = [as_setting("mask_source", n) for n in set_names(source.listing.images)]
            raise ScopeError(
                f"{source.path} holds both {self.name} and mask files, and either could be the "
                f"masks. Give {' or '.join([self.choice, *choices])}."
            )
        _settle_boxes(drawings, source)
        empty = sum(not (drawing.shapes or drawing.legend) for drawing in drawings)
        if drawings and empty == len(drawings):
            message = f"{some(map(str, files), 3)} outline no object."
            source.problems.append(Problem("warning", "one-class", message))
        rest = f" {empty} of them show no object, and are all background." * bool(empty)
        source.problems.append(
            note(f"Read {self.name} for {len(drawings)} images: {some(map(str, files), 3)}.{rest}")
        )
        return self._entries(listed, export)

    def _chosen(self, source: DataSource) -> list[Path]:
        stated, files = source.options.mask_source, self.find(source)
        if stated in (AUTO, self.key) or not files:
            return files
        names = set(stated.split("+"))
        if not self.lists_images or names & set(set_names(source.listing.images)):
            return []
        return [file for file in files if names & set(_names_of(file))]

    def _entries(self, listed: list[Annotated], export: Export) -> list[Entry]:
        source, root = export.source, export.root
        if source.path.is_dir() or not self.lists_images:  # A single file means its own images.
            listed = listed + self._others(listed, export)
        domains = domains_of(root, (one.image.parent for one in listed), is_plain_in_export)
        entries = [
            Entry(
                name=str(one.image),
                path=str(one.image),
                domain=one.domain or ("" if export.options.levels else domains[one.image.parent]),
                label="",
                split=one.split or export.split_of(one.image),
                group=one.group,
                masks=(one.drawing.file,) if one.drawing else (),
            )
            for one in listed
        ]
        source.drawings.update({str(one.image): one.drawing for one in listed if one.drawing})
        if entries and not export.options.levels and not any(one.domain for one in listed):
            levels = levels_of(root, entries[0], several_domains=True)
            source.problems += check_domains(root, entries, levels)
        source.listing.images = []  # Those that have no entry are reported already.
        return source.complete(entries, root)

    def _others(self, listed: list[Annotated], export: Export) -> list[Annotated]:
        """Decide on the images that no annotation mentions.

        Those beside annotated images may show nothing, or may be still to do. A split or a
        site that has no annotation at all is unlabelled, and any other folder is left out.
        """
        known = {one.image for one in listed}
        beside: dict[Path, list[Annotated]] = defaultdict(list)
        for one in (one for one in listed if one.drawing):
            beside[one.image.parent].append(one)
        folders = {image.parent for image in (*export.images, *known)}
        sites = {one.domain for one in listed}  # This is {""} unless a table gives the domains.
        domains = domains_of(export.root, folders, is_plain_in_export) if sites == {""} else {}
        annotated = {
            (domains.get(folder), split)
            for folder, (one, *_) in beside.items()
            for split in (one.split, export.split_of(one.image), "")
        }
        unlabelled, unclear, strays = [], [], []
        for image in (image for image in export.images if image not in known):
            is_new = (domains.get(image.parent), export.split_of(image)) not in annotated
            is_data = any(map(is_plain_in_export, image.parent.relative_to(export.root).parts))
            if image.parent in beside:
                unclear.append(image)
            elif is_new and is_data and len(sites) == 1:
                unlabelled.append(Annotated(image, None, domain=min(sites)))
            else:
                strays.append(image)
        stated = export.options.unlisted_images
        rule = self.unlisted if stated == AUTO else stated
        count = f"{len(unclear)} images have no annotation, unlike others in their folders"
        names = some(map(str, unclear), 3)
        if unclear and rule == AUTO:
            message = (
                f"{count}: {names}. If they show no object, give unlisted_images=empty. If they "
                "were not annotated, give unlisted_images=skip."
            )
            export.problems.append(Problem("error", "unlisted", message))
        elif unclear and rule == "empty":
            message = f"{count}, and are all background: {names}. unlisted_images=skip omits them."
            export.problems.append(
                Problem("warning" if stated == AUTO else "note", "unlisted", message)
            )
            unlabelled += _empty(unclear, beside)
        else:
            strays += unclear
        if strays:
            message = (
                f"{len(strays)} images have no annotation, and are left out: "
                f"{some(map(str, strays), 3)}."
            )
            export.problems.append(Problem("warning", "unlisted", message))
        return unlabelled


def annotation_text(path: Path) -> str:
    """Return the text of an annotation file, or refuse one that is over the limit."""
    if path.is_file() and (size := path.stat().st_size) > MOST_TABLE_BYTES:
        raise ScopeError(
            f"{path} holds {size / 1e6:,.0f} MB, and the limit for an annotation file is "
            f"{MOST_TABLE_BYTES / 1e6:.0f} MB. Export the images in several parts."
        )
    return read_text(path)


def files_ending(source: DataSource, suffixes: tuple[str, ...]) -> list[Path]:
    """Return the source's tables, notes and XML or YAML files whose names have these endings."""
    files = [*source.listing.tables, *source.listing.others]
    return [
        path
        for path in (files if source.path.is_dir() else [source.path])
        if path.name.lower().endswith(suffixes)
    ]


def numbered(ids: Mapping[str, int]) -> dict[str, int]:
    """Turn a format's ids into class numbers. They move up by one if an object has the id 0."""
    shift = any(number == 0 and fold(name) != "background" for name, number in ids.items())
    return {name: number + shift for name, number in ids.items()}


def _empty(images: list[Path], beside: Mapping[Path, list[Annotated]]) -> Iterator[Annotated]:
    """Give images an empty mask, and the domain and split of the annotated ones in their folder."""
    places = {folder: {(one.domain, one.split) for one in ones} for folder, ones in beside.items()}
    for image in images:
        domains, splits = map(set, zip(*places[image.parent], strict=True))
        if len(domains) > 1:
            raise ScopeError(f"{image} has no row, so its domain is unknown. Give it an empty row.")
        drawing = Drawing(str(image), {}, orientation="upright")
        yield Annotated(image, drawing, min(splits) if len(splits) == 1 else "", min(domains))


def _names_of(file: Path) -> list[str]:
    """Return what `mask_source` may call a file. `instances` stands for those of all splits."""
    words = [word for word in re.findall(r"[^\W\d_]+", file.stem) if not split_of(word)]
    return ["_".join(words), file.stem, file.name, file.parent.name]


def _each_once(listed: list[Annotated]) -> list[Annotated]:
    """Refuse two annotations of one image, unless they are the same."""
    first: dict[Path, Drawing] = {}
    for one in listed:
        if not one.drawing or (other := first.setdefault(one.image, one.drawing)) is one.drawing:
            continue
        if other.shapes != one.drawing.shapes or other.legend:
            pairs = zip(_names_of(Path(other.file)), _names_of(Path(one.drawing.file)), strict=True)
            names = next((pair for pair in pairs if all(pair) and pair[0] != pair[1]), ())
            advice = " or ".join(as_setting("mask_source", name) for name in names)
            raise ScopeError(
                f"{one.image} is annotated twice, in {other.file} and in {one.drawing.file}. "
                + (f"Give {advice}." if advice else "Remove one of the two.")
            )
    return [replace(one, drawing=first.get(one.image)) for one in listed]


def _settle_boxes(drawings: list[Drawing], source: DataSource) -> None:
    """Fill or drop the objects that have only a box, as `mask_boxes` says, or else ask."""
    boxes = [drawing.file for drawing in drawings for shape in drawing.shapes if shape.is_box]
    if not boxes or (stated := source.options.mask_boxes) == "fill":
        return
    if stated == AUTO:
        total = sum(len(drawing.shapes) for drawing in drawings)
        message = (
            f"{len(boxes)} of {total} objects have only a box, and no outline, as in {boxes[0]}. "
            "To learn the boxes as masks, give mask_boxes=fill."
        )
        message += " To take them as background, give mask_boxes=skip." * (len(boxes) < total)
        source.problems.append(Problem("error", UNCLEAR_MASKS, message))
    for drawing in drawings if stated == "skip" else []:
        drawing.shapes = [shape for shape in drawing.shapes if not shape.is_box]
