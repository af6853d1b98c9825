"""Segmentation data from an annotation tool, whose classes are known by their names."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from scope_flwr.config.groups.reading import AUTO
from scope_flwr.data.cache import Cache, entry_key, file_stamp
from scope_flwr.data.catalog import Catalog, Masks, Problem, Sample, note
from scope_flwr.data.images.decode import map_sources, size_of
from scope_flwr.data.images.raw import check_pixel_count
from scope_flwr.data.masks.classes import ignored_value, numbers_by_name
from scope_flwr.data.masks.drawings import APART, DISPUTED, Drawing
from scope_flwr.data.masks.values import orientation_of, turned
from scope_flwr.data.names import absolute, some
from scope_flwr.data.options import ReadingOptions
from scope_flwr.data.tables.findings import with_split_labels
from scope_flwr.errors import ScopeError
from scope_flwr.files import write_json
from scope_flwr.tasks.segmentation import IGNORED

_RULES = 1  # Raise it when masks are drawn differently.
_OUTCOMES = {"later": "the later one lies on top", "ignore": "the shared pixels are ignored"}


@dataclass(frozen=True)
class DrawnMasks(Masks):
    """Masks that are made from annotations whenever they are asked for.

    Attributes:
        drawings: each image's annotation, under the image's path.
        numbers: each class's number under its name, or IGNORED.
        used: the numbers of the catalog's classes, in their order.
    """

    drawings: Mapping[str, Drawing]
    numbers: Mapping[str, int]
    options: ReadingOptions
    used: Sequence[int] = ()

    def key(self, samples: Sequence[Sample]) -> list[object]:
        options = self.options
        rules = (_RULES, options.mask_overlap, options.mask_orientation, options.ignore_value)
        images = [
            (str(absolute(s.path)), file_stamp(s.path), s.masks and self.drawings[s.path].key())
            for s in samples
        ]
        return [rules, sorted(self.numbers.items()), self.used, *images]

    def read(self, sample: Sample) -> np.ndarray:
        indices = np.full(IGNORED + 1, IGNORED, np.uint8)
        indices[list(self.used)] = range(len(self.used))
        return indices[self.draw(sample)[0]]

    def draw(self, sample: Sample) -> tuple[np.ndarray, int]:
        """Return the class numbers on the upright image, and how its objects meet."""
        drawing, size = self.drawings[sample.path], size_of(sample.path)
        check_pixel_count(size[0] * size[1])
        try:
            ignored = ignored_value(self.options)
            picture = drawing.from_file(self.numbers, ignored) if drawing.legend else None
            stated = drawing.size if picture is None else (picture.shape[1], picture.shape[0])
            turn = self._turn(sample, size, stated)
            if picture is not None:
                return turned(picture, turn), APART
            canvas = (size[1], size[0]) if turn > 4 else size
            values, meeting = drawing.paint(canvas, self.numbers, self.overlap(sample))
        except (OSError, ValueError, TypeError, SyntaxError, OverflowError) as error:
            cause = f"{error}".rstrip(".")
            raise ScopeError(
                f"The mask of {sample.name} cannot be drawn from {drawing.file}: {cause}"
                + "." * (not cause.endswith("?"))
            ) from None
        return turned(values, turn), meeting

    def overlap(self, sample: Sample) -> str:
        """Return the user's rule for overlapping objects, or else the format's, or "auto"."""
        stated = self.options.mask_overlap
        return self.drawings[sample.path].overlap if stated == AUTO else stated

    def _turn(self, sample: Sample, size: tuple[int, int], stated: tuple[int, int] | None) -> int:
        """Return the EXIF orientation that lays a drawing of the `stated` size on its image."""
        tag, given = orientation_of(sample.path), self.options.mask_orientation
        given = self.drawings[sample.path].orientation if given == AUTO else given
        turns = {"upright": {1}, "stored": {tag}, AUTO: {1, tag}}[given]
        fitting = [turn for turn in turns if stated in (None, size[::-1] if turn > 4 else size)]
        if stated and not fitting:
            raise ValueError(
                f"it is for {stated[0]} × {stated[1]} pixels, and the image has "
                f"{size[0]} × {size[1]}"
            )
        if len(fitting) > 1:
            raise ValueError(
                "an EXIF tag turns the image. Give mask_orientation=stored if it was annotated as "
                "its pixels are stored, or mask_orientation=upright if as a viewer shows it"
            )
        return fitting[0]


def drawn_catalog(
    catalog: Catalog,
    drawings: Mapping[str, Drawing],
    options: ReadingOptions,
    cache: Cache,
    bad: list[str],
) -> Catalog:
    """Give a catalog its masks and their classes. This draws every mask once, to check it.

    A message for each mask that cannot be drawn is added to `bad`.
    """
    having = [sample for sample in catalog.samples if sample.masks]
    if files := [sample.name for sample in having if sample.path not in drawings]:
        raise ScopeError(
            f"Images such as {files[0]} have plain mask files, and others an annotation tool's. "
            "Export all in one format."
        )
    legends = {id(drawing.classes): drawing.classes for drawing in drawings.values()}
    numbers, shown = numbers_by_name(list(legends.values()), options)
    masks = DrawnMasks(drawings, numbers, options)
    held: dict[str, list[int]] = {}
    meetings: dict[Sample, int] = {}
    for sample, outcome in zip(having, _survey(having, masks, cache), strict=True):
        if isinstance(outcome, str):
            bad.append(outcome)
        else:
            held[sample.path], meetings[sample] = outcome
    catalog.add(_overlaps(meetings, masks))
    used = sorted({0}.union(*held.values()) - {IGNORED})

    def marked(sample: Sample) -> Sample:
        if sample.path not in held:
            return replace(sample, masks=())
        present = np.isin(used, held[sample.path])
        return replace(sample, present=present.astype(np.int8).tobytes() if present.any() else b"")

    if ignored := sorted(name for name, number in numbers.items() if number == IGNORED):
        catalog.add([note(f"Pixels of {some(ignored)} are ignored.")])
    samples = list(map(marked, catalog.samples))
    catalog = replace(catalog, samples=samples, mask_classes=replace(masks, used=used))
    return with_split_labels(catalog, [shown[number] for number in used], options)


def _survey(
    samples: Sequence[Sample], masks: DrawnMasks, cache: Cache
) -> list[tuple[list[int], int] | str]:
    """Return the numbers in each mask and how its objects meet, or a message of what is wrong."""

    def summary(sample: Sample, _: object) -> tuple[list[int], int]:
        values, meeting = masks.draw(sample)
        return np.unique(values).tolist(), meeting

    def write(folder: Path) -> None:
        items = [str(s) if isinstance(s, ScopeError) else s for s in map_sources(samples, summary)]
        write_json(folder / "values.json", items, flat_lists=True)

    hold = cache.get(entry_key("drawn", masks.key(samples)), write, lambda: 100 * len(samples))
    try:
        return list(json.loads((hold.path / "values.json").read_bytes()))
    finally:
        hold.close()


def _overlaps(meetings: Mapping[Sample, int], masks: DrawnMasks) -> list[Problem]:
    disputed = [
        s.name for s, how in meetings.items() if (how, masks.overlap(s)) == (DISPUTED, AUTO)
    ]
    if disputed:
        message = (
            f"Objects of different classes overlap in {len(disputed)} images, and a pixel can have "
            f"only one class: {some(disputed, 3)}. Give mask_overlap=smaller to lay the smaller "
            "object on top, mask_overlap=later for the one that comes later in the file, or "
            "mask_overlap=ignore to leave the shared pixels out."
        )
        return [Problem("error", "overlap", message)]
    if not (met := [sample for sample, how in meetings.items() if how != APART]):
        return []
    outcome = _OUTCOMES.get(masks.overlap(met[0]), "the smaller one lies on top")
    return [
        note(
            f"Objects of different classes overlap in {len(met)} images, where {outcome}. "
            "mask_overlap chooses the rule."
        )
    ]
