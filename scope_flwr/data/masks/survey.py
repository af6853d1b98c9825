"""Look once at every mask, and keep in the cache what the checks need to know of it."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import astuple, dataclass
from pathlib import Path

import numpy as np
import scipy

from scope_flwr.config.groups.reading import AUTO
from scope_flwr.data.cache import Cache, entry_key, file_stamp
from scope_flwr.data.catalog import Sample
from scope_flwr.data.images.decode import ImageLike, map_sources, size_of
from scope_flwr.data.masks.edges import in_areas, on_slopes, snapped
from scope_flwr.data.masks.values import orientation_of, read_values, turned_like
from scope_flwr.data.names import absolute
from scope_flwr.errors import ScopeError
from scope_flwr.files import write_json

_RULES = 2  # raise it when masks are read differently
_MOST_VALUES = 1000  # in one mask, unless they fill areas
_TRIED_VALUES = 12  # of a mask, for whether each is one object


@dataclass(frozen=True)
class MaskReader:
    """Turns a data set's mask files into values that lie on their upright images.

    Attributes:
        orientation: the setting `mask_orientation`.
        is_strict: false only for a stored run, whose masks passed fewer checks.
        levels: the real values to snap to, for each image whose mask has soft edges.
    """

    orientation: str
    is_strict: bool
    levels: Mapping[str, tuple[int, ...]]

    def values(self, sample: Sample) -> np.ndarray:
        """Return a sample's mask as int32 [height, width], before its values become classes."""
        values = read_values(sample.masks, self.is_strict)
        if self.orientation == "stored":
            values = turned_like(values, sample.masks[0], sample.path)
        return snapped(values, levels) if (levels := self.levels.get(sample.path)) else values

    def key(self, samples: Sequence[Sample]) -> Iterator[object]:
        """Yield everything on which the values of these samples depend."""
        yield _RULES, self.orientation, self.is_strict
        for sample in samples:
            files = [(str(absolute(p)), file_stamp(p)) for p in (sample.path, *sample.masks)]
            yield files, self.levels.get(sample.path)


@dataclass(frozen=True)
class MaskSummary:
    """What the checks need to know of one mask.

    Attributes:
        rows: each value, with its number of pixels in all, in areas and on slopes.
        tried: how many values besides 0 were tested for being one connected object.
        single: how many of those were.
        may_be_unturned: whether it would also fit its image if it were turned by the EXIF tag.
    """

    rows: list[list[int]]
    tried: int = 0
    single: int = 0
    may_be_unturned: bool = False

    @property
    def histogram(self) -> dict[int, int]:
        """The number of pixels that have each value."""
        return {value: count for value, count, *_ in self.rows}


def survey_masks(
    samples: Sequence[Sample], reader: MaskReader, cache: Cache
) -> list[MaskSummary | str]:
    """Return each sample's summary of its mask, or a message that says what is wrong with it."""

    def write(folder: Path) -> None:
        summaries = map_sources(samples, lambda sample, image: _summary(sample, image, reader))
        items = [str(item) if isinstance(item, ScopeError) else astuple(item) for item in summaries]
        write_json(folder / "values.json", items, flat_lists=True)

    key = entry_key("mask-values", reader.key(samples))
    hold = cache.get(key, write, lambda: 400 * len(samples))
    try:
        items = json.loads((hold.path / "values.json").read_bytes())
    finally:
        hold.close()
    return [item if isinstance(item, str) else MaskSummary(*item) for item in items]


def _summary(sample: Sample, image: ImageLike, reader: MaskReader) -> MaskSummary:
    size, mask = size_of(image), sample.masks[0]
    try:
        values = reader.values(sample)
    except (OSError, ValueError, SyntaxError) as error:
        is_damaged = isinstance(error, OSError)
        cause = getattr(error, "strerror", None) or "it is damaged" if is_damaged else error
        raise ScopeError(f"The mask {mask} cannot be read: {cause}.") from None
    is_unclear = reader.is_strict and reader.orientation == AUTO
    is_unclear = is_unclear and _may_be_unturned(values, sample, size)
    if values.shape[::-1] != size and not is_unclear:
        raise ScopeError(
            f"The mask {mask} is {values.shape[1]} × {values.shape[0]}, and its image "
            f"{size[0]} × {size[1]}."
        )
    distinct, counts = np.unique(values, return_counts=True)
    filled = in_areas(values)
    if len(distinct) > _MOST_VALUES and not (reader.is_strict and filled.mean() > 0.5):
        raise ScopeError(f"The mask {mask} has {len(distinct):,} values. Is it a photograph?")

    def by_value(chosen: np.ndarray) -> np.ndarray:
        return np.bincount(np.searchsorted(distinct, values[chosen]), minlength=len(distinct))

    sloping = by_value(on_slopes(values) & ~filled) if len(distinct) > 2 else np.zeros_like(counts)
    rows = np.stack([distinct, counts, counts - by_value(~filled), sloping], axis=1).tolist()
    objects = distinct[distinct > 0]
    tried = objects[:: len(objects) // _TRIED_VALUES + 1]
    single = sum(scipy.ndimage.label(values == value, np.ones((3, 3)))[1] == 1 for value in tried)
    return MaskSummary(rows, len(tried), int(single), is_unclear)


def _may_be_unturned(values: np.ndarray, sample: Sample, size: tuple[int, int]) -> bool:
    """Say whether the mask would also fit, and differ, had it been drawn on the stored pixels."""
    if orientation_of(sample.path) == orientation_of(sample.masks[0]):
        return False
    other = turned_like(values, sample.masks[0], sample.path)
    return other.shape[::-1] == size and not np.array_equal(other, values)
