"""One rule for a data set that turns values of more than 8 bits into brightness."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from scope_flwr.config.groups.reading import AUTO
from scope_flwr.errors import ScopeError

INTEGER, FLOAT, HOUNSFIELD = "integer", "float", "hounsfield"
PER_IMAGE = "per_image"
Range = tuple[float, float]  # the values that become black and white

_OUTLIERS = 0.002  # of an image's pixels at either end, such as metal in a CT slice
_PADDING = -1024  # below air: what a CT scanner writes outside its field of view


@dataclass(frozen=True)
class Raw:
    """An image's values as its file means them."""

    values: np.ndarray
    kind: str = INTEGER  # values of different kinds have different units
    inverted: bool = False  # its lowest value is white
    own: Range | None = None  # the range that the file itself states
    shown: np.ndarray | None = None  # from 0 to 1, if it states a curve over that range
    is_plain: bool = False  # in colour, so no window applies

    def extent(self) -> Range:
        finite = self.values[np.isfinite(self.values)].ravel()
        some = finite[:: max(1, len(finite) // 100_000)] if len(finite) else np.zeros(1)
        low, high = np.quantile(some, [_OUTLIERS, 1 - _OUTLIERS], method="nearest").tolist()
        return max(low, _PADDING) if self.kind == HOUNSFIELD else low, high


@dataclass(frozen=True)
class Intensity:
    """`window=`, which is saved with the model."""

    ranges: Mapping[str, Range] = field(default_factory=dict)  # by kind
    stated: Range | None = None  # for every kind, and in the place of a file's own
    per_image: bool = False

    @classmethod
    def of(cls, window: str) -> "Intensity":
        if window in (AUTO, PER_IMAGE):
            return cls(per_image=window == PER_IMAGE)
        if ":" not in window:
            return cls(stated=_parsed(window))
        parts = (part.partition(":") for part in window.replace("e+", "e").split("+"))
        return cls({kind: _parsed(text) for kind, _, text in parts})

    def __str__(self) -> str:
        if self.per_image or self.stated:
            return _written(self.stated) if self.stated else PER_IMAGE
        parts = (f"{kind}:{_written(own)}" for kind, own in sorted(self.ranges.items()))
        return "+".join(parts) or AUTO

    @property
    def is_fixed(self) -> bool:
        """Whether no survey of the images could add to it."""
        return self.per_image or self.stated is not None

    def completed(self, extents: Mapping[str, Range]) -> "Intensity":
        """With a round range for each kind that it has none for."""
        fitted = {kind: _rounded(kind, *extent) for kind, extent in extents.items()}
        return self if self.is_fixed else replace(self, ranges=fitted | dict(self.ranges))

    def range_for(self, raw: Raw) -> Range | None:
        if raw.is_plain:
            return raw.own
        # Hounsfield units mean the same in every file, so files that disagree are overruled.
        overruled = self.ranges.get(HOUNSFIELD) if raw.kind == HOUNSFIELD else None
        return self.stated or overruled or raw.own or self.ranges.get(raw.kind)

    def to_bytes(self, raw: Raw) -> np.ndarray:
        if (limits := self.range_for(raw)) is None:
            bright = _by_own_depth(raw.values)
            # Release 0.1.0 ignored a 16-bit TIFF's polarity, and its models have learnt that.
            is_inverted = raw.inverted and not (self.per_image and raw.values.dtype.kind == "u")
            return 255 - bright if is_inverted else bright
        if limits == raw.own and raw.shown is not None:
            shares = raw.shown
        else:
            values = np.nan_to_num(
                raw.values.astype(np.float32), posinf=limits[1], neginf=limits[0]
            )
            shares = (values - limits[0]) / (limits[1] - limits[0])
        bright = np.rint(255 * shares.clip(0, 1)).astype(np.uint8)
        return 255 - bright if raw.inverted else bright


def kind_of(values: np.ndarray) -> str:
    return INTEGER if values.dtype.kind in "iub" else FLOAT


def joined(extents: Iterable[Mapping[str, Range]]) -> dict[str, Range]:
    """For each kind, the range that covers them all."""
    found: dict[str, Range] = {}
    for kind, (low, high) in (item for own in extents for item in own.items()):
        before = found.get(kind, (low, high))
        found[kind] = (min(low, before[0]), max(high, before[1]))
    return found


def _rounded(kind: str, low: float, high: float) -> Range:
    """Powers of two, so that folds and sites mostly arrive at the same range."""
    unit = 0 if kind == FLOAT else 1
    if kind == FLOAT and 0 <= low <= high <= 255 and (high > 64 or 0.25 < high <= 1):
        return 0, 1 if high <= 1 else 255
    span = max(2.0 ** math.ceil(math.log2(high - low + unit or 1)), 256 * unit)
    if 0 <= low <= 0.75 * high or (unit and 0 <= low <= high < 256):  # as from a sensor
        return 0, max(2.0 ** math.ceil(math.log2(high + unit or 1)), 256 * unit) - unit
    step = span / 4
    return math.floor(low / step) * step, math.ceil((high + unit) / step) * step - unit + step * (
        low == high
    )


def _by_own_depth(values: np.ndarray) -> np.ndarray:
    """Release 0.1.0's rule: the fewest bits that hold this one image."""
    is_integer = values.dtype.kind in "iu"
    if not is_integer:
        values = np.nan_to_num(values.astype(np.float32), posinf=0, neginf=0)
    low, high = float(values.min()), float(values.max())
    if low < 0 or high >= 2**16:
        return np.rint((values - low) * (255 / ((high - low) or 1))).astype(np.uint8)
    if not is_integer and high <= 1:
        return np.rint(values * 255).astype(np.uint8)
    bits = next(bits for bits in (8, 10, 12, 14, 16) if high < 2**bits)
    return (values.astype(np.uint16) >> (bits - 8)).astype(np.uint8)


def _parsed(text: str) -> Range:
    low, high = map(float, text.split(".."))
    if not -math.inf < low < high < math.inf:
        raise ScopeError(f"window={text} must go from a lower value to a higher one.")
    return low, high


def _written(limits: Range) -> str:
    return "..".join(f"{limit:.12g}".replace("e+", "e") for limit in limits)
