"""Segmentation data: each image with its mask, checked once and then cached."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from PIL import Image

from scope_flwr.config.groups.reading import AUTO
from scope_flwr.data.cache import Cache, Hold, entry_key, write_rows
from scope_flwr.data.catalog import Catalog, Entry, Masks, Problem, Sample, build_catalog, note
from scope_flwr.data.images.decode import ImageLike, map_sources, pixel_digest
from scope_flwr.data.masks.checks import check_instances, check_meanings
from scope_flwr.data.masks.classes import (
    IGNORED,
    interpret_values,
    named_values,
)
from scope_flwr.data.masks.drawings import Drawing
from scope_flwr.data.masks.drawn import drawn_catalog
from scope_flwr.data.masks.edges import real_levels
from scope_flwr.data.masks.sets import UNCLEAR_MASKS
from scope_flwr.data.masks.survey import MaskReader, MaskSummary, survey_masks
from scope_flwr.data.masks.values import described
from scope_flwr.data.names import some
from scope_flwr.data.options import ReadingOptions
from scope_flwr.data.tables.findings import with_split_labels
from scope_flwr.errors import ScopeError

BAD_MASK = "bad-mask"
MASKS_FILE = "masks.npy"


def masks_catalog(
    entries: Sequence[Entry],
    problems: list[Problem],
    options: ReadingOptions,
    cache: Cache,
    table: Path | None,
    drawings: Mapping[str, Drawing],
) -> Catalog:
    """Build a catalog for segmentation. This reads every mask once, to learn what its values mean.

    A domain or a split without any mask is unlabelled. Elsewhere a missing mask is an error.
    `table` is a table of classes that lay among the files, which `mask_classes` overrules.
    `drawings` has the images' annotations, if the masks come from an annotation tool.
    """
    catalog = build_catalog([replace(entry, label="") for entry in entries], problems, options)
    having = [sample for sample in catalog.samples if sample.masks]
    if any(problem.kind == UNCLEAR_MASKS for problem in problems):
        return replace(catalog, task=options.task)
    if not having:
        message = (
            "No image has a mask. Put masks/X beside images/X, or X_mask beside X, or list them "
            "in a table's mask column. Exports as COCO, YOLO or CVAT are read too."
        )
        catalog.add([Problem("error", "unlabelled", message)])
        return replace(catalog, task=options.task)
    outlined = {(sample.domain, sample.split) for sample in having}
    bad = [
        f"{s.name} has no mask."
        for s in catalog.samples
        if not s.masks and (s.domain, s.split) in outlined
    ]
    if drawings:
        catalog = drawn_catalog(catalog, drawings, options, cache, bad)
        catalog.add(Problem("error", BAD_MASK, message) for message in bad)
        return catalog
    reader = MaskReader(options.mask_orientation, options.rules.doubts_masks, {})
    outcomes = dict(zip(having, survey_masks(having, reader, cache), strict=True))
    bad += [outcome for outcome in outcomes.values() if isinstance(outcome, str)]
    catalog.add(Problem("error", BAD_MASK, message) for message in bad)
    summaries = {
        sample: outcome for sample, outcome in outcomes.items() if isinstance(outcome, MaskSummary)
    }
    _check_turned([sample for sample, outcome in summaries.items() if outcome.may_be_unturned])
    table = Path(options.mask_classes) if options.mask_classes else table
    if options.rules.doubts_masks and options.mask_values != "classes":
        reader = replace(reader, levels=_soft_levels(summaries, table, catalog))
        soft = [sample for sample in summaries if sample.path in reader.levels]
        for sample, outcome in zip(
            soft, survey_masks(soft, reader, cache) if soft else [], strict=True
        ):
            if isinstance(outcome, str):  # it has changed since it was first read
                raise ScopeError(outcome)
            summaries[sample] = outcome
    if options.rules.doubts_masks and options.mask_values == AUTO and not table:
        check_instances({sample.masks[0]: outcome for sample, outcome in summaries.items()})
    histograms, by_domain = {}, defaultdict(list)
    for sample, summary in summaries.items():
        histograms[sample.path] = summary.histogram
        by_domain[sample.domain].append(summary.histogram)
    classes = interpret_values(by_domain, table, options, reader)
    if options.rules.doubts_masks:
        check_meanings(by_domain, classes, options, is_named=table is not None)

    def marked(sample: Sample) -> Sample:
        if (histogram := histograms.get(sample.path)) is None:
            return replace(sample, masks=())
        present = np.isin(np.arange(len(classes.names)), [classes.indices[v] for v in histogram])
        return replace(sample, present=present.astype(np.int8).tobytes() if present.any() else b"")

    catalog.add([note(classes.explanation)])
    catalog = replace(catalog, samples=list(map(marked, catalog.samples)), mask_classes=classes)
    return with_split_labels(catalog, classes.names, options)


def _check_turned(unclear: Sequence[Sample]) -> None:
    if unclear:
        raise ScopeError(
            f"{len(unclear)} images and their masks differ in their EXIF orientation, such as "
            f"{unclear[0].name} and {unclear[0].masks[0]}. If the masks were drawn on the pixels "
            "as they are stored, give mask_orientation=stored. If they were drawn on the images "
            "as a viewer shows them, give mask_orientation=upright."
        )


def _soft_levels(
    summaries: Mapping[Sample, MaskSummary], table: Path | None, catalog: Catalog
) -> dict[str, tuple[int, ...]]:
    """Return the real values to snap to, for each image of a domain whose masks have soft edges."""
    by_image: dict[str, tuple[int, ...]] = {}
    named = named_values(table)
    by_domain = defaultdict(list)
    for sample in summaries:
        by_domain[sample.domain].append(sample)
    for domain, samples in by_domain.items():
        pixels: dict[int, np.ndarray] = defaultdict(lambda: np.zeros(3, np.int64))
        for value, *counts in (row for sample in samples for row in summaries[sample].rows):
            pixels[value] += counts
        example = max(samples, key=lambda sample: len(summaries[sample].rows)).masks[0]
        if levels := real_levels(pixels, named, example):
            by_image |= {sample.path: levels for sample in samples}
            listed = some(map(described, levels), 20)
            catalog.add(
                [note(f"The masks of {domain} have blurred edges, which snap to {listed}.")]
            )
    return by_image


def cached_masks(
    samples: Sequence[Sample], masks: Masks, size: int, cache: Cache
) -> tuple[Hold, list[str]]:
    """Resize the masks into the cache, as uint8 [samples, size, size], by nearest neighbour.

    Returns:
        A hold on the entry, whose array is in MASKS_FILE, and a hash of each row.
    """

    def small(sample: Sample, _: ImageLike) -> np.ndarray:
        if not sample.masks:
            return np.full((size, size), IGNORED, np.uint8)
        mask = Image.fromarray(masks.read(sample))
        return np.asarray(mask.resize((size, size), Image.Resampling.NEAREST))

    def rows() -> Iterator[np.ndarray]:
        for mask in map_sources(samples, small):
            if isinstance(mask, ScopeError):
                raise mask
            yield mask

    shape = (len(samples), size, size)
    key = entry_key("masks", [size, *masks.key(samples)])
    hold = cache.get(
        key, lambda entry: write_rows(entry / MASKS_FILE, shape, rows()), lambda: math.prod(shape)
    )
    return hold, list(map(pixel_digest, np.load(hold.path / MASKS_FILE, mmap_mode="r")))
