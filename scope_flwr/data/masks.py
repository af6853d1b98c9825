"""Segmentation data: each image with its mask, checked once and then cached."""

import itertools
import json
import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from PIL import Image

from scope_flwr.data.cache import Cache, Hold, entry_key, file_stamp
from scope_flwr.data.catalog import Catalog, Entry, Problem, Sample, build_catalog, note
from scope_flwr.data.decode import ImageLike, map_sources, pixel_digest, size_of
from scope_flwr.data.findings import with_strata
from scope_flwr.data.form import Form
from scope_flwr.data.mask_classes import IGNORED, TABLE_NAMES, MaskClasses, understood
from scope_flwr.data.mask_files import IMAGE_FOLDERS, Paired
from scope_flwr.data.mask_values import read_values
from scope_flwr.data.names import absolute, domain_from, fold, some, split_of
from scope_flwr.errors import ScopeError
from scope_flwr.files import write_json

BAD_MASK = "bad-mask"
FILE_NAME = "masks.npy"
_RULES = 1  # raise it when masks are read differently
_MOST_VALUES = 1000  # in one mask


def masked_entries(root: Path, paired: Paired, problems: list[Problem]) -> list[Entry]:
    """From folders. The first level in which they differ, besides splits, is the domain."""
    parts = {
        folder: folder.relative_to(root).parts for folder in {path.parent for path in paired.images}
    }
    telling = {
        folder: [name for name in own if not split_of(name) and fold(name) not in IMAGE_FOLDERS]
        for folder, own in parts.items()
    }
    levels = map(set, zip(*telling.values(), strict=False))
    wrappers = [min(names) for names in itertools.takewhile(lambda own: len(own) == 1, levels)]
    only = domain_from([*absolute(root).parts[-2:], *wrappers])
    entries = []
    for path in paired.images:
        domain = next(iter(telling[path.parent][len(wrappers) :]), only)
        split = next(filter(None, map(split_of, parts[path.parent])), "")
        masks = tuple(map(str, paired.masks_of.get(path, ())))
        entries.append(Entry(str(path), str(path), domain, "", split, masks=masks))
    problems.append(
        note(f"Paired {len(paired.masks_of)} images in {root} with masks by their names.")
    )
    if spare := sorted(
        set(paired.masks) - {mask for own in paired.masks_of.values() for mask in own}
    ):
        message = f"{len(spare)} masks have no image: {some(map(str, spare), 3)}."
        problems.append(Problem("warning", "spare-mask", message))
    return entries


def class_table(tables: Sequence[Path]) -> Path | None:
    return next((path for path in tables if fold(path.stem) in TABLE_NAMES), None)


def masks_catalog(
    entries: Sequence[Entry], problems: list[Problem], form: Form, cache: Cache, table: Path | None
) -> Catalog:
    """A domain or a split without any mask is unlabelled. Elsewhere a missing one is an error."""
    catalog = build_catalog([replace(entry, label="") for entry in entries], problems, form)
    having = [sample for sample in catalog.samples if sample.masks]
    if not having:
        message = (
            "No image has a mask. Put masks/X beside images/X, or X_mask beside X, or list them "
            "in a table's mask column."
        )
        catalog.add([Problem("error", "unlabelled", message)])
        return replace(catalog, task=form.task)
    outlined = {(sample.domain, sample.split) for sample in having}
    bad = [
        f"{s.name} has no mask."
        for s in catalog.samples
        if not s.masks and (s.domain, s.split) in outlined
    ]
    histograms, by_domain = {}, defaultdict(list)
    for sample, found in zip(having, _surveyed(having, cache), strict=True):
        if isinstance(found, str):
            bad.append(found)
        else:
            histograms[sample.path] = dict(found)
            by_domain[sample.domain].append(histograms[sample.path])
    catalog.add(Problem("error", BAD_MASK, message) for message in bad)
    classes = understood(by_domain, Path(form.mask_classes) if form.mask_classes else table, form)

    def marked(sample: Sample) -> Sample:
        if (histogram := histograms.get(sample.path)) is None:
            return replace(sample, masks=())
        present = np.isin(np.arange(len(classes.names)), [classes.indices[v] for v in histogram])
        return replace(sample, present=present.astype(np.int8).tobytes() if present.any() else b"")

    catalog.add([note(classes.said)])
    catalog = replace(catalog, samples=list(map(marked, catalog.samples)), mask_classes=classes)
    return with_strata(catalog, classes.names, form)


def read_mask(sample: Sample, classes: MaskClasses) -> np.ndarray:
    """Class indices, at the mask's own size."""
    return classes.apply(read_values(sample.masks))


def cached_masks(
    samples: Sequence[Sample], classes: MaskClasses, size: int, cache: Cache
) -> tuple[Hold, list[str]]:
    """A row for each sample, resized by nearest neighbour, and each row's digest."""

    def small(sample: Sample, _: ImageLike) -> np.ndarray:
        if not sample.masks:
            return np.full((size, size), IGNORED, np.uint8)
        mask = Image.fromarray(read_mask(sample, classes))
        return np.asarray(mask.resize((size, size), Image.Resampling.NEAREST))

    def write(folder: Path) -> None:
        with (folder / FILE_NAME).open("wb") as file:
            header = {"descr": "|u1", "fortran_order": False, "shape": (len(samples), size, size)}
            np.lib.format.write_array_header_1_0(file, header)
            for mask in map_sources(samples, small):
                if isinstance(mask, ScopeError):
                    raise mask
                file.write(mask.tobytes())
            file.flush()
            os.fsync(file.fileno())

    key = entry_key("masks", [_RULES, size, sorted(classes.indices.items()), *_stamps(samples)])
    hold = cache.get(key, write, lambda: len(samples) * size * size)
    return hold, list(map(pixel_digest, np.load(hold.path / FILE_NAME, mmap_mode="r")))


def _surveyed(samples: Sequence[Sample], cache: Cache) -> list[str | list[tuple[int, int]]]:
    """For each, its mask's values with their pixels, or what is wrong with it."""

    def survey(sample: Sample, source: ImageLike) -> list[tuple[int, int]]:
        size = size_of(source)
        try:
            values = read_values(sample.masks)
        except (OSError, ValueError, SyntaxError) as error:
            cause = (
                getattr(error, "strerror", None) or "it is damaged"
                if isinstance(error, OSError)
                else error
            )
            raise ScopeError(f"The mask {sample.masks[0]} cannot be read: {cause}.") from None
        if values.shape[::-1] != size:
            raise ScopeError(
                f"The mask {sample.masks[0]} is {values.shape[1]} × {values.shape[0]}, and its "
                f"image {size[0]} × {size[1]}."
            )
        found, counts = np.unique(values, return_counts=True)
        if len(found) > _MOST_VALUES:
            raise ScopeError(
                f"The mask {sample.masks[0]} has {len(found):,} values. Is it a photograph?"
            )
        return list(zip(found.tolist(), counts.tolist(), strict=True))

    def write(folder: Path) -> None:
        found = (
            str(own) if isinstance(own, ScopeError) else own for own in map_sources(samples, survey)
        )
        write_json(folder / "values.json", list(found), flat_lists=True)

    hold = cache.get(
        entry_key("mask-values", [_RULES, *_stamps(samples)]), write, lambda: 200 * len(samples)
    )
    try:
        return list(json.loads((hold.path / "values.json").read_bytes()))
    finally:
        hold.close()


def _stamps(samples: Sequence[Sample]) -> Iterator[object]:
    for sample in samples:
        yield [(str(absolute(path)), file_stamp(path)) for path in (sample.path, *sample.masks)]
