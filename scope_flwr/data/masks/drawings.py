"""What an annotation tool has stored for one image, and the mask that this makes."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from scope_flwr.config.groups.reading import AUTO
from scope_flwr.data.cache import file_stamp
from scope_flwr.data.masks.values import described, read_values
from scope_flwr.data.names import some
from scope_flwr.data.options import as_setting
from scope_flwr.tasks.segmentation import IGNORED

MOST_SHAPES = 20_000  # on one image
_MOST_COATS = 200  # times that an image's shapes may cover it, or a million pixels if it is small
_SLIVER = 0.1  # of the smaller object. Neighbours that are outlined by hand overlap by less.
_LAYER = 1 << 32  # more than any object's area

# These say how objects of different classes meet in an image.
APART, OVERLAPPING, DISPUTED = range(3)


@dataclass(frozen=True, slots=True)
class Shape:
    """One object on an image.

    Attributes:
        name: its class.
        draw: the function of `masks.shapes` that turns `numbers` into pixels.
        layer: a shape in a higher layer covers one in a lower.
        is_box: whether it is only the box around an object.
    """

    name: str
    draw: Callable[[Any, int, int], np.ndarray]
    numbers: Any
    layer: int = 0
    is_box: bool = False


@dataclass
class Drawing:
    """One image's annotation: either shapes, or a mask file whose values have names.

    Attributes:
        file: the annotation file or the mask, for messages.
        classes: the number that the format gives each class's name. Many images share this.
        size: the width and height of the image on which it was drawn, if the file states them.
        legend: the class of each value, if `file` is a mask.
        has_colours: whether the legend goes by a palette's colours, and not by its indices.
        overlap: the format's own rule for `mask_overlap`, if it has one.
        orientation: likewise, for `mask_orientation`.
    """

    file: str
    classes: Mapping[str, int]
    shapes: Sequence[Shape] = ()
    size: tuple[int, int] | None = None
    legend: Mapping[int, str] = field(default_factory=dict)
    has_colours: bool = False
    overlap: str = AUTO
    orientation: str = AUTO

    def key(self) -> list[object]:
        """Return all that the mask depends on, to name an entry in the cache."""
        shapes = [(s.name, s.draw.__name__, s.numbers, s.layer) for s in self.shapes]
        picture = (self.file, file_stamp(self.file), self.has_colours) if self.legend else None
        return [shapes, self.size, picture, list(self.legend.items()), self.overlap]

    def from_file(self, numbers: Mapping[str, int], ignored: int | None) -> np.ndarray:
        """Read the mask file as uint8 [height, width], with each class's number in `numbers`.

        `ignored` is the value that the setting `ignore_value` names, if any.
        """
        values = read_values([self.file], by_colour=self.has_colours)
        held = np.unique(values)
        known = {value: numbers[name] for value, name in self.legend.items()}
        known |= {} if ignored is None else {ignored: IGNORED}
        if unnamed := [described(value) for value in held.tolist() if value not in known]:
            advice = f". To leave it out, give {as_setting('ignore_value', unnamed[0])}"
            raise ValueError(
                f"no class has its values {some(unnamed)}{advice * (len(unnamed) == 1)}"
            )
        table = np.array([known[value] for value in held.tolist()], np.uint8)
        return table[np.searchsorted(held, values)]

    def paint(
        self, size: tuple[int, int], numbers: Mapping[str, int], overlap: str
    ) -> tuple[np.ndarray, int]:
        """Paint the shapes on a background of 0, by the rule `overlap`.

        Returns:
            The class numbers as uint8 [height, width], and APART, OVERLAPPING or DISPUTED. An
            overlap is disputed if it is more than a sliver and the later object is the larger, so
            that the two usual rules give different masks.
        """
        if len(self.shapes) > MOST_SHAPES:
            raise ValueError(f"it has more objects than the limit of {MOST_SHAPES:,}")
        width, height = size
        values, ranks = np.zeros(width * height, np.uint8), np.zeros(width * height, np.int64)
        layers = sorted({shape.layer for shape in self.shapes})
        meeting, left = APART, _MOST_COATS * max(width * height, 1_000_000)
        for shape in sorted(self.shapes, key=lambda shape: shape.layer):
            pixels, number = shape.draw(shape.numbers, width, height), numbers[shape.name]
            if (left := left - len(pixels)) < 0:
                raise ValueError(f"its objects cover it more than the limit of {_MOST_COATS} times")
            # A pixel's rank grows with its object's layer, and falls with its object's area.
            top, below = (layers.index(shape.layer) + 1) * _LAYER, ranks[pixels]
            is_rival = (below > top - _LAYER) & (values[pixels] != number)
            wins = top - len(pixels) >= below
            if is_rival.any():
                lost = below[is_rival & ~wins]
                is_disputed = len(lost) and len(lost) > _SLIVER * (top - lost.max())
                meeting = max(meeting, DISPUTED if is_disputed else OVERLAPPING)
            won = pixels if overlap in ("later", "ignore") else pixels[wins]
            values[won], ranks[won] = number, top - len(pixels)
            if overlap == "ignore":
                values[pixels[is_rival]] = IGNORED
        return values.reshape(height, width), meeting
