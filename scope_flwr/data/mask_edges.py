"""Masks that were resized or saved like photographs, so that their edges blend the classes.

A real value fills areas. A blend lies only along edges, between its neighbours' values.
"""

import itertools
from collections.abc import Collection, Mapping

import numpy as np
from scipy import ndimage

from scope_flwr.data.mask_values import COLOUR, WHITE, channels_of, described
from scope_flwr.data.names import some
from scope_flwr.errors import ScopeError

_FEWEST_BLENDS = 3  # fewer may be thin classes, such as a cell's border
_NOISY_GREYS = 20  # a JPEG that was saved again as PNG has more
_APART = 32  # between two real values, for a blend of them to be told from a third
_REACH = 5  # pixels, within which a blend's own classes are looked for


def in_areas(values: np.ndarray) -> np.ndarray:
    """Whether each pixel is in a square of 2 × 2 that has one value."""
    corner = values[:-1, :-1]
    square = (corner == values[1:, :-1]) & (corner == values[:-1, 1:]) & (corner == values[1:, 1:])
    found = np.zeros(values.shape, bool)
    for rows, columns in itertools.product((np.s_[:-1], np.s_[1:]), repeat=2):
        found[rows, columns] |= square
    return found


def on_slopes(values: np.ndarray) -> np.ndarray:
    """Whether each pixel has both a lower and a higher neighbour."""
    return (ndimage.minimum_filter(values, 3) < values) & (
        values < ndimage.maximum_filter(values, 3)
    )


def real_levels(
    pixels: Mapping[int, np.ndarray], named: Collection[int], example: str
) -> tuple[int, ...]:
    """The values to which a domain's soft masks snap, or none if its masks are sharp.

    `pixels` has three counts for each value: in all, in areas and on slopes. `named` are the values
    of a table of classes. Raise, naming the mask `example`, if the real values cannot be told.
    """
    total = {value: int(own[0]) for value, own in pixels.items()}
    filled = {value: own[1] / own[0] for value, own in pixels.items()}
    levels: list[int] = []
    for value in sorted(total, key=total.__getitem__, reverse=True):
        # Ringing and JPEG's noise leave small patches of values close to a real one.
        if filled[value] >= (0.9 if _is_near(value, levels) else 0.5):
            levels.append(value)
    rest = total.keys() - {*levels, *named}
    blends = [value for value in rest if 2 * pixels[value][2] > total[value]]
    is_noisy = len(rest) > _NOISY_GREYS and WHITE in total and {0, WHITE} >= set(levels)
    is_soft = is_noisy or len(blends) >= max(_FEWEST_BLENDS, len(levels))
    if not is_soft or 2 * sum(total[level] for level in levels) < sum(total.values()):
        return ()
    levels += [value for value in named if value in total and not _is_near(value, levels)]
    levels += _thin_extremes(levels, total)
    unnamed = set(levels).difference(named)
    is_crowded = any(_is_near(level, set(levels) - {level}) for level in unnamed)
    spread, all_channels = channels_of(np.array(levels)), channels_of(np.array(list(total)))
    is_outside = (all_channels - spread.max(axis=0)).max() > 2 * _APART
    if is_crowded or is_outside or len(levels) < 2:
        raise ScopeError(
            f"Masks such as {example} have blurred edges, with {len(total)} values in all, and the "
            f"real ones cannot be told from the blends. {some(map(described, sorted(levels)), 8)} "
            "fill areas. Save the masks again, resized by nearest neighbour, or name the real "
            "values in a table, with mask_classes=FILE. If each value is a class, give "
            "mask_values=classes."
        )
    return tuple(sorted(levels))


def snapped(values: np.ndarray, levels: tuple[int, ...]) -> np.ndarray:
    """Give each blended pixel the closest of `levels`, among those that meet at its edge.

    So an edge from 0 to 255 does not grow a seam of a third class at 128.
    """
    known = np.array(levels, np.int32)
    is_sure = in_areas(values) & np.isin(values, known)
    gaps = channels_of(values[~is_sure])[:, None] - channels_of(known)
    distances = np.square(gaps, dtype=np.float64).sum(axis=2)
    if len(levels) > 2:
        areas = (is_sure & (values == level) for level in levels)
        near = np.stack([ndimage.maximum_filter(a, 2 * _REACH + 1)[~is_sure] for a in areas], 1)
        distances[~near & (near.sum(axis=1, keepdims=True) > 1)] = np.inf
    found = values.copy()
    found[~is_sure] = known[distances.argmin(axis=1)]
    return found


def _is_near(value: int, levels: Collection[int]) -> bool:
    gaps = channels_of(np.array(list(levels), int)) - channels_of(np.array([value]))
    return bool((np.abs(gaps).max(axis=1) < _APART).any())


def _thin_extremes(levels: list[int], values: Collection[int]) -> list[int]:
    """Black or white lines, such as vessels, may be too thin to fill any area."""
    if max(values) >= COLOUR:
        return []
    margin = max(2 * _APART, (max(levels) - min(levels)) // 3)  # ringing stays within it
    found = [0] * (min(values) < min(levels) - margin)
    return found + [max(WHITE, *values)] * (max(values) > max(levels) + margin)
