"""An image's values as its file means them, before any rule has made them brightness."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

INTEGER, FLOAT, HOUNSFIELD = "integer", "float", "hounsfield"
Range = tuple[float, float]  # the values that become black and white
BYTE: Range = (0, 255)
MAX_PIXELS = 250_000_000  # phone cameras reach 200 million
AIR = -1024  # in Hounsfield units. What lies below is outside the scanner's field of view
SEVERAL_FRAMES = (
    "it has several frames or slices. To train on such files as scans, give views=18. Otherwise "
    "save the one to classify as a file of its own"
)
WHOLE_SLIDE = "it is a whole slide. Cut it into tiles, and give their folder as one scan"

_OUTLIERS = 0.002  # of an image's pixels at either end, such as metal in a CT slice
_SAMPLED = 100_000  # pixels
_FAR = 8  # times the spread of an image's other values


class Unreadable(Exception):
    """Says why an image is refused, in words that follow "cannot be read:"."""


@dataclass(frozen=True)
class Raw:
    """An image's values, with all that its file says about how to show them.

    Attributes:
        values: [height, width] or [height, width, channels]. NaN is outside the picture.
        kind: INTEGER, FLOAT or HOUNSFIELD. Values of different kinds have different units.
        inverted: whether the lowest value is white.
        file_range: the values that the file itself says are black and white.
        shown: the brightness from 0 to 1, if the file states a curve over that range.
        is_plain: it has 8 bits or a palette, so `file_range` always holds.
        is_bytes: it has 8 bits, so `file_range` holds unless the user states a window.
        range_is_depth: `file_range` is only what its bits can hold, and no chosen window.
        alpha: [height, width], from 0 for clear to 1 for solid.
    """

    values: np.ndarray
    kind: str = INTEGER
    inverted: bool = False
    file_range: Range | None = None
    shown: np.ndarray | None = None
    is_plain: bool = False
    is_bytes: bool = False
    range_is_depth: bool = False
    alpha: np.ndarray | None = None

    @cached_property
    def sample(self) -> list[np.ndarray]:
        """Some values of each channel, without those that only pad the picture."""
        height, width = self.values.shape[:2]
        step = max(1, int((height * width / _SAMPLED) ** 0.5))
        planes = np.moveaxis(np.atleast_3d(self.values[::step, ::step]), 2, 0)
        channels = [
            finite for plane in planes if len(finite := plane[np.isfinite(plane)].astype(float))
        ]
        if self.kind == HOUNSFIELD:
            channels = [finite.clip(min=AIR) for finite in channels]
        elif len(channels) == 1:
            channels = [_without_filling(channels[0])]
        return channels or [np.zeros(1)]

    @cached_property
    def extent(self) -> Range:
        """The range of its values, less a few outliers."""
        ends = [_ends(channel) for channel in self.sample]
        return min(low for low, _ in ends), max(high for _, high in ends)

    def reach(self) -> Range:
        """Return the extent, widened to the bright spots of a sparse image.

        Such an image's outliers are what it shows. A spot is at least 2 × 2 pixels, which a
        sensor's hot pixel is not.
        """
        low, high = self.extent
        if self.kind == HOUNSFIELD or min(self.values.shape[:2]) < 2:
            return low, high
        rows = np.minimum(self.values[1:], self.values[:-1])
        spots = np.minimum(rows[:, 1:], rows[:, :-1])
        peak = float(spots.max(initial=spots.dtype.type(low), where=np.isfinite(spots)))
        is_sparse = peak - high > _FAR * (high - low) and not (_is_full(peak) and high > low + 255)
        return low, peak if is_sparse else high

    def misses(self, limits: Range) -> bool:
        """Say whether `limits` would hide the picture. They do not hide one that is just dark."""
        (low, high), (black, white) = self.extent, limits
        if low == high:
            return False
        if low >= white:
            return True
        overlap = min(high, white) - max(low, black)
        if high - low < (white - black) / 4 or overlap > (high - low) / _FAR:
            return False
        values = np.concatenate(self.sample)
        values = values[values > low]  # the lowest is the background, however much of it there is
        return bool(((black < values) & (values < white)).mean() < 1 / _FAR)

    def share_above(self, limit: float) -> float:
        """Return the share of the values that are above `limit`."""
        return float((np.concatenate(self.sample) > limit).mean())


def kind_of(values: np.ndarray) -> str:
    """Return INTEGER or FLOAT, by the array's type."""
    return INTEGER if values.dtype.kind in "iub" else FLOAT


def span(limits: Range) -> float:
    """Return the width of a range."""
    return limits[1] - limits[0]


def check_pixel_count(count: int) -> None:
    """Refuse an image of `count` pixels if that is over the limit."""
    if count > MAX_PIXELS:
        raise Unreadable(f"it has more pixels than the limit of {MAX_PIXELS:,}")


def _ends(values: np.ndarray) -> Range:
    low, high = np.quantile(values, [_OUTLIERS, 1 - _OUTLIERS], method="nearest").tolist()
    return low, high


def _is_full(value: float) -> bool:
    return value in (2**15 - 1, 2**16 - 1)


def _without_filling(values: np.ndarray) -> np.ndarray:
    """Leave out a value such as −32,768 that stands for "nothing here", though no header says so.

    It is one of the usual numbers for that, and lies far from all the other values.
    """
    lowest, highest = values.min(), values.max()
    for end, is_usual in ((lowest, lowest <= -999), (highest, _is_full(highest))):
        if is_usual and len(rest := values[values != end]) > len(values) / 10:
            low, high = _ends(rest)
            if high > low and max(low - end, end - high) > _FAR * (high - low):
                values = rest
    return values
