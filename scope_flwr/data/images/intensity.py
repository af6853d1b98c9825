"""One rule for a data set that turns values of more than 8 bits into brightness.

The rule is fitted once, to the images that train, and is saved with the model. What it makes of an
image depends on that image alone.
"""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from scope_flwr.config import Settings
from scope_flwr.config.groups.data import PIXEL_RULE
from scope_flwr.config.groups.reading import AUTO
from scope_flwr.config.groups.scans import USUAL_VIEWS
from scope_flwr.data.images.channels import mixed
from scope_flwr.data.images.raw import (
    BYTE,
    FLOAT,
    HOUNSFIELD,
    INTEGER,
    Range,
    Raw,
    Unreadable,
    span,
)
from scope_flwr.errors import ScopeError

PER_IMAGE = "per_image"
CT_VALUES = "ct_values"  # the range of CT images that state no window. Any real window replaces it
FAR_WIDER = 3.9  # a header's window with two bits to spare says nothing about the values
_ALIKE = 4  # ranges that differ by no more than this factor are taken to be of one scale


@dataclass(frozen=True)
class Intensity:
    """The rule that turns an image's values into brightness. It is saved with the model.

    As text, it is the value of the setting `window`.

    Attributes:
        ranges: for each kind of value, such as "hounsfield", those that become black and white.
        stated: one range that the user has given for every kind. It overrules a file's window.
        per_image: whether each image is scaled by its own depth.
        channels: the setting `channels`.
        version: the setting `pixel_rule`.
        views: the number of views of each scan, or 0 for single images.
        view_planes: the setting of that name.
    """

    ranges: Mapping[str, Range] = field(default_factory=dict)
    stated: Range | None = None
    per_image: bool = False
    channels: str = AUTO
    version: int = PIXEL_RULE
    views: int = 0
    view_planes: str = AUTO

    @classmethod
    def of(cls, window: str, channels: str = AUTO, version: int = PIXEL_RULE) -> "Intensity":
        """Make the rule from a value of `window`, such as `auto`, `0..4095` or `float:0..1`."""
        rule = cls(channels=channels, version=version)
        if window in (AUTO, PER_IMAGE):
            return replace(rule, per_image=window == PER_IMAGE)
        if ":" not in window:
            return replace(rule, stated=_parsed(window))
        parts = (part.partition(":") for part in window.replace("e+", "e").split("+"))
        return replace(rule, ranges={kind: _parsed(text) for kind, _, text in parts})

    @classmethod
    def from_settings(cls, settings: Settings) -> "Intensity":
        """Make the rule of a run or a model."""
        rule = cls.of(settings.window, settings.channels, settings.pixel_rule)
        return replace(rule, views=settings.views or 0, view_planes=settings.view_planes)

    def for_scans(self, has_scans: bool) -> "Intensity":
        """Return the rule with the usual number of views, if there are scans and it has none."""
        return replace(self, views=self.views or USUAL_VIEWS * has_scans)

    def __str__(self) -> str:
        if self.per_image or self.stated:
            return written(self.stated) if self.stated else PER_IMAGE
        parts = (f"{kind}:{written(limits)}" for kind, limits in sorted(self.ranges.items()))
        return "+".join(parts) or AUTO

    @property
    def is_fixed(self) -> bool:
        """Whether it has been stated or fitted, so that no image can add to it."""
        return self.per_image or self.stated is not None or bool(self.ranges)

    @property
    def is_earlier(self) -> bool:
        """Whether it belongs to a run or model of an earlier release.

        `earlier_pixels` applies it.
        """
        return self.version < PIXEL_RULE

    def range_for(self, raw: Raw) -> Range | None:
        """Return the values that become black and white, or None if the image's depth decides.

        Raises:
            Unreadable: if the rule has no range that shows this image.
        """
        if raw.is_plain:
            return raw.file_range
        if self.stated:
            return self.stated
        if raw.is_bytes:
            return raw.file_range
        if self.per_image:
            return raw.file_range if raw.file_range and not raw.misses(raw.file_range) else None
        if raw.kind == HOUNSFIELD:  # these units mean the same in every file, whatever its window
            if not (units := self.ranges.get(HOUNSFIELD) or self.ranges.get(CT_VALUES)):
                raise Unreadable(
                    "it is a CT image, and the model was trained on none. Say which Hounsfield "
                    "units become black and white, as in window=-160..240"
                )
            return units
        shared = self._shared(raw)
        if raw.file_range and not raw.misses(raw.file_range):
            return (
                shared if shared and _is_too_wide(raw, raw.file_range, shared) else raw.file_range
            )
        if shared and not raw.misses(shared):
            return shared
        if not shared and not raw.file_range and (evident := _evident_range(raw)):
            return evident
        cause = (
            "the window in its header misses its values"
            if raw.file_range
            else f"its values lie outside the model's window={self}"
            if shared
            else "it has more than 8 bits, and the model has no range for such values"
        )
        raise Unreadable(f"{cause}. Say which values become black and white, with window=LOW..HIGH")

    def to_bytes(self, raw: Raw) -> np.ndarray:
        """Return uint8 of shape [height, width] or [height, width, 3]."""
        limits = self.range_for(raw)
        if limits is None:
            shares = by_own_depth(raw.values) / np.float32(255)
        elif limits == raw.file_range and raw.shown is not None:
            shares = raw.shown
        else:
            shares = (raw.values.astype(np.float32) - limits[0]) / span(limits)
        shares = (1 - shares if raw.inverted else shares).clip(0, 1)
        shares[np.isnan(raw.values)] = 0
        shares = mixed(shares)
        if raw.alpha is not None:
            alpha = raw.alpha if shares.ndim == 2 else raw.alpha[..., None]
            shares = shares * alpha + (1 - alpha)
        return np.rint(255 * shares).astype(np.uint8)

    def _shared(self, raw: Raw) -> Range | None:
        """Return the rule's range for this kind of value.

        Whole numbers and floats of one scale share a range, so that 900 is as bright as 900.0.
        """
        same = self.ranges.get(raw.kind)
        other = self.ranges.get(FLOAT if raw.kind == INTEGER else INTEGER)
        if same and other:
            both = covering([same, other])
            return both if span(both) <= _ALIKE * min(span(same), span(other)) + _ALIKE else same
        if other and span(other) > 2 and not (raw.kind == FLOAT and raw.extent[1] <= 1):
            return other
        return same


def joined(extents: Iterable[Mapping[str, Range]]) -> dict[str, Range]:
    """Merge several domains' ranges into one that covers them all, for each kind of value."""
    ranges: dict[str, Range] = {}
    for kind, limits in (item for each in extents for item in each.items()):
        ranges[kind] = covering([limits, ranges.get(kind, limits)])
    if HOUNSFIELD in ranges:
        ranges.pop(CT_VALUES, None)
    return ranges


def covering(ranges: Iterable[Range]) -> Range:
    """Return the narrowest range that holds all of `ranges`."""
    lows, highs = zip(*ranges, strict=True)
    return min(lows), max(highs)


def rounded(kind: str, low: float, high: float) -> Range:
    """Widen a range to round numbers that follow powers of two.

    Folds and sites then mostly arrive at the same range, and it tells next to nothing about any one
    image.
    """
    unit = 0 if kind == FLOAT else 1
    if kind == FLOAT and 0 <= low <= high <= 255 and (high > 64 or 0.25 < high <= 1):
        return 0, 1 if high <= 1 else 255
    width = max(2.0 ** math.ceil(math.log2(high - low + unit or 1)), 256 * unit)
    if 0 <= low <= 0.75 * high or (unit and 0 <= low <= high < 256):  # as from a sensor
        return 0, max(2.0 ** math.ceil(math.log2(high + unit or 1)), 256 * unit) - unit
    step = width / 4
    top = math.ceil((high + unit) / step) * step - unit + step * (low == high)
    return math.floor(low / step) * step, top


def by_own_depth(values: np.ndarray) -> np.ndarray:
    """Scale an image to uint8 by the fewest bits that hold it, as `window=per_image` asks."""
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


def written(limits: Range) -> str:
    """Write a range as `window` takes it, as in `-160..240`."""
    return "..".join(f"{limit:.12g}".replace("e+", "e") for limit in limits)


def _is_too_wide(raw: Raw, file_range: Range, shared: Range) -> bool:
    """Say whether a header's range must give way to the narrower one of the training images."""
    slack = span(shared) / 4
    low, high = raw.extent
    fits = shared[0] - slack <= low and high <= shared[1] + slack
    return fits and span(file_range) > (1 if raw.range_is_depth else FAR_WIDER) * span(shared)


def _evident_range(raw: Raw) -> Range | None:
    """Return the usual range that an image plainly fills, for values that training never met.

    Values up to 900 could be a bright image of 10 bits or a dark one of 12, so they give None.
    """
    low, high = raw.reach()
    if low < 0:
        return None
    if high == 0 or (raw.kind == FLOAT and high <= 1):
        return 0, 1
    if raw.values.itemsize > 2 and high <= 255 and (raw.kind == INTEGER or high > 64):
        return BYTE  # bytes in one of NumPy's default types
    return next(((0, top - 1) for top in (2**12, 2**16) if top / 4 <= high < top), None)


def _parsed(text: str) -> Range:
    low, high = map(float, text.split(".."))
    if not -math.inf < low < high < math.inf:
        raise ScopeError(f"window={text} must go from a lower value to a higher one.")
    return low, high
