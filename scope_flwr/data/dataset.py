"""A catalog together with its pixels, decoded once into the cache."""

import hashlib
import json
import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, Self

import numpy as np
import PIL

from scope_flwr.config.groups.reading import AUTO
from scope_flwr.data.cache import Cache, Hold, entry_key, file_stamp, write_rows
from scope_flwr.data.catalog import Catalog, Problem, Sample, raise_errors
from scope_flwr.data.checks import check_duplicates
from scope_flwr.data.contrast import check_contrast
from scope_flwr.data.images.decode import DECODE_RULES, pixel_digest
from scope_flwr.data.images.intensity import Intensity
from scope_flwr.data.masks.catalog import BAD_MASK, MASKS_FILE, cached_masks
from scope_flwr.data.names import absolute, fold, some
from scope_flwr.data.scans.views import VIEW_RULES, read_samples, shape_of
from scope_flwr.data.survey import fit_intensity
from scope_flwr.errors import ScopeError
from scope_flwr.files import write_json

_ATTEMPTS = 4
_IMAGES = "images.npy"
_DIGESTS = "digests.json"  # one for each row, empty for an image that could not be read
_VERIFIED: set[tuple[object, ...]] = set()  # a study's runs check an unchanged entry only once
_UNFITTED = Intensity()


class BlankImages(ScopeError):
    """A domain's images come out nearly constant, black or white."""


@dataclass(eq=False)
class Dataset:
    """A catalog with its decoded images, which stay in the cache until it is closed.

    Sample `i` of the catalog is `np.load(images_path, mmap_mode="r")[rows[i]]`.

    Attributes:
        images_path: a file of uint8 [images, size, size, 3], or [scans, views, size, size, 3].
        labels: each sample's `label`.
        digests: a hash of each sample's pixels.
        fingerprint: a hash of all pixels, labels, domains, splits and groups, but of no path.
        window: the setting `window`, with any ranges that were fitted to the images.
        masks_path: a file of uint8 [images, size, size] with the same rows, if there are masks.
        views: the number of each scan's views, or None for single images.
    """

    catalog: Catalog
    images_path: Path
    rows: np.ndarray
    labels: np.ndarray
    digests: list[str]
    fingerprint: str
    window: str = AUTO
    masks_path: Path | None = None
    holds: list[Hold] = field(default_factory=list, repr=False)
    views: int | None = None

    @property
    def fitted(self) -> dict[str, Any]:
        """The settings that the data has decided, and that a model must keep."""
        return {"window": self.window} | ({"views": self.views} if self.views else {})

    def group_numbers(self, indices: np.ndarray) -> np.ndarray | None:
        """Return `group_numbers` of the samples at `indices`."""
        return group_numbers([self.catalog.samples[index] for index in indices])

    def close(self) -> None:
        """Let the cache evict the images."""
        for hold in self.holds:
            hold.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def group_numbers(samples: Sequence[Sample]) -> np.ndarray | None:
    """Number the samples' groups from 0, or return None if no sample has a group.

    Each sample without a group gets a negative number that no other has.
    """
    groups = [sample.group for sample in samples]
    numbers = {group: n for n, group in enumerate(dict.fromkeys(filter(None, groups)))}
    by_sample = [numbers.get(group, -1 - place) for place, group in enumerate(groups)]
    return np.array(by_sample, np.int64) if numbers else None


def load_dataset(
    catalog: Catalog,
    size: int,
    cache: Cache,
    *,
    skip_bad_images: bool = False,
    rule: Intensity = _UNFITTED,
    unseen: Collection[str] = (),
    unused: Collection[str] = (),
    check: bool = True,
) -> Dataset:
    """Decode the images, or find them in the cache. One error names everything that is wrong.

    Args:
        size: the side of the decoded squares.
        rule: how values become brightness. If it is not yet fixed, it is fitted here.
        unseen: domains that have no say in that fit.
        unused: domains that neither train nor are scored. They have no say, and need not suit it.
        check: whether to look at the contrast of the others.

    Raises:
        BlankImages: if a domain comes out blank.
    """
    if not catalog.samples:
        raise_errors([*catalog.problems, Problem("error", "empty", "There are no images.")])
    # Rows are in file order, so shards stream and any listing of the same files shares an entry.
    by_place = {(sample.path, sample.row): sample for sample in catalog.samples}
    stored = [by_place[place] for place in sorted(by_place)]
    row_of = {(sample.path, sample.row): row for row, sample in enumerate(stored)}
    rule = rule.for_scans(catalog.has_scans)
    fitted, catalog = fit_intensity(stored, rule, [*unseen, *unused]), replace(catalog)
    blank = check_contrast(catalog.samples, fitted.applied, unused) if check else []
    catalog.add([*fitted.problems, *blank])
    if errors := [problem.message for problem in blank if problem.level == "error"]:
        raise BlankImages("\n".join(errors))
    hold, digests, failed = _decoded(stored, size, fitted.applied, cache)
    bad = [cause for sample, cause in failed if sample.domain not in unused]
    try:
        problems = [p for p in catalog.problems if p.kind != BAD_MASK]
        bad += [p.message for p in catalog.problems if p.kind == BAD_MASK]
        if bad and skip_bad_images:
            message = f"Skipped {len(bad)} bad images: {some(text.rstrip('.') for text in bad)}."
            problems.append(Problem("warning", "skipped", message))
        else:
            problems += [Problem("error", "bad-image", text) for text in bad]
        samples = [sample for sample in catalog.samples if digests[row_of[sample.path, sample.row]]]
        if not samples:
            problems.append(Problem("error", "empty", "No image can be read."))
        advice = "Repair or remove the bad images, or leave them out with skip_bad_images=true."
        raise_errors(problems, advice if bad and not skip_bad_images else "")
        holds, outlines = [hold], [""] * len(stored)
        if catalog.mask_classes:
            of_masks, outlines = cached_masks(stored, catalog.mask_classes, size, cache)
            holds.append(of_masks)
    except BaseException:
        hold.close()
        raise
    rows = [row_of[sample.path, sample.row] for sample in samples]
    digests = [digests[row] for row in rows]
    catalog = replace(catalog, samples=samples, problems=problems, holds=[])
    problems += check_duplicates(catalog, digests)
    return Dataset(
        catalog=catalog,
        images_path=hold.path / _IMAGES,
        rows=np.array(rows, dtype=np.int64),
        labels=np.array([sample.label for sample in samples], dtype=np.int64),
        digests=digests,
        fingerprint=_fingerprint(catalog, digests, [outlines[row] for row in rows]),
        window=str(fitted.saved),
        masks_path=holds[1].path / MASKS_FILE if catalog.mask_classes else None,
        holds=holds,
        views=rule.views or None,
    )


def _decoded(
    samples: list[Sample], size: int, intensity: Intensity, cache: Cache
) -> tuple[Hold, list[str], list[tuple[Sample, str]]]:
    """Return a hold on the samples' entry, each row's digest, and each bad image's error."""
    stamps = {path: file_stamp(path) for path in {sample.path for sample in samples}}
    files = [(str(absolute(s.path)), s.row, s.column, stamps[s.path]) for s in samples]
    rule = (str(intensity), intensity.channels, intensity.version)
    depends_on = [size, DECODE_RULES, *rule, PIL.__version__, files]
    if intensity.views:
        parts = [[(str(absolute(part)), file_stamp(part)) for part in s.parts] for s in samples]
        depends_on += [VIEW_RULES, intensity.views, intensity.view_planes, *parts]
    key = entry_key("images", depends_on)
    pixel_bytes = len(samples) * math.prod(shape_of(size, intensity.views))
    for _ in range(_ATTEMPTS):
        hold = cache.get(key, partial(_write, samples, size, intensity), lambda: pixel_bytes)
        if digests := _read_digests(hold.path, len(samples)):
            failed = [sample for sample, digest in zip(samples, digests, strict=True) if not digest]
            again = read_samples(failed, size, intensity)
            bad = [str(item) for item in again if isinstance(item, ScopeError)]
            if len(bad) == len(failed):
                return hold, digests, list(zip(failed, bad, strict=True))
        # The entry is damaged, or it recorded a passing fault such as a network disk's.
        hold.close()
        key = entry_key("images", [key])
    raise ScopeError(
        f"The images keep changing, or the cache in {cache.folder} is damaged. "
        "Run `scope-flwr cache --clear` and try again."
    )


def _read_digests(entry: Path, count: int) -> list[str]:
    """Return the entry's digests, or none if it is damaged."""
    try:
        images = np.load(entry / _IMAGES, mmap_mode="r")
        digests = json.loads((entry / _DIGESTS).read_text())
    except (OSError, ValueError, EOFError):
        return []
    if not (isinstance(digests, list) and len(images) == len(digests) == count):
        return []
    stamps = (entry, *file_stamp(entry / _IMAGES), *file_stamp(entry / _DIGESTS))
    if stamps not in _VERIFIED:
        # Plain reads, because the pages of a memory map would count as this process's memory.
        with (entry / _IMAGES).open("rb") as file:
            file.seek(images.offset)
            rows = (np.frombuffer(file.read(images[0].nbytes), np.uint8) for _ in digests)
            pairs = zip(rows, digests, strict=True)
            if any(digest and pixel_digest(pixels) != digest for pixels, digest in pairs):
                return []
        _VERIFIED.add(stamps)
    return digests


def _write(samples: Sequence[Sample], size: int, intensity: Intensity, folder: Path) -> None:
    digests, shape = [], shape_of(size, intensity.views)

    def rows() -> Iterator[np.ndarray]:
        blank = np.zeros(shape, np.uint8)
        for pixels in read_samples(samples, size, intensity):
            digests.append("" if isinstance(pixels, ScopeError) else pixel_digest(pixels))
            yield blank if isinstance(pixels, ScopeError) else pixels

    write_rows(folder / _IMAGES, (len(samples), *shape), rows())
    write_json(folder / _DIGESTS, digests)


def _fingerprint(catalog: Catalog, digests: Sequence[str], outlines: Sequence[str]) -> str:
    fields = sorted(
        (fold(s.domain), digest + s.present.hex() + outline, s.label, s.split, s.group)
        for s, digest, outline in zip(catalog.samples, digests, outlines, strict=True)
    )
    classes = [fold(name) for name in catalog.classes]
    return hashlib.sha256(json.dumps([classes, fields]).encode()).hexdigest()
