"""Masks that were resized or saved like photographs, so that their edges blend the classes.

A real value fills areas. A blend lies only along edges, between its neighbours' values.
"""

import itertools
from collections.abc import Collection, Mapping

import numpy as np
import scipy

from scope_flwr.data.masks.values import COLOUR, WHITE, channels_of, described
from scope_flwr.data.names import some
from scope_flwr.errors import ScopeError

_FEWEST_BLENDS = 2  # one may be a thin class, such as a cell's border
_SMOOTH = 50  # blends, from which on their counts are even enough to show a peak
_NOISY_GREYS = 20  # a JPEG that was saved again as PNG has more
_APART = 32  # between two real values, for a blend of them to be told from a third
_REACH = 5  # pixels, within which a blend's own classes are looked for


def in_areas(values: np.ndarray) -> np.ndarray:
    """Mark the pixels that are in a square of 2 × 2 with one value."""
    corner = values[:-1, :-1]
    square = (corner == values[1:, :-1]) & (corner == values[:-1, 1:]) & (corner == values[1:, 1:])
    marked = np.zeros(values.shape, bool)
    for rows, columns in itertools.product((np.s_[:-1], np.s_[1:]), repeat=2):
        marked[rows, columns] |= square
    return marked


def on_slopes(values: np.ndarray) -> np.ndarray:
    """Mark the pixels that have both a lower and a higher neighbour."""
    return (scipy.ndimage.minimum_filter(values, 3) < values) & (
        values < scipy.ndimage.maximum_filter(values, 3)
    )


def real_levels(
    pixels: Mapping[int, np.ndarray], named: Collection[int], example: str
) -> tuple[int, ...]:
    """Return the values to which a domain's soft masks snap, or () if its masks are sharp.

    Args:
        pixels: three counts for each value: its pixels in all, in areas and on slopes.
        named: the values in a table of classes.
        example: a mask to name in a refusal.

    Raises:
        ScopeError: if the real values cannot be told from the blends.
    """
    total = {value: int(counts[0]) for value, counts in pixels.items()}
    filled = {value: counts[1] / counts[0] for value, counts in pixels.items()}
    levels: list[int] = []
    for value in sorted(total, key=total.__getitem__, reverse=True):
        # Ringing and JPEG's noise leave small patches of values close to a real one.
        if filled[value] >= (0.9 if _is_near(value, levels) else 0.5):
            levels.append(value)
    rest = total.keys() - {*levels, *named}
    blends = [v for v in rest if 2 * pixels[v][2] > total[v] and filled[v] < 0.25]
    is_noisy = len(rest) > _NOISY_GREYS and WHITE in total and {0, WHITE} >= set(levels)
    is_soft = is_noisy or len(blends) >= max(_FEWEST_BLENDS, len(levels) // 2)
    if not is_soft or 2 * sum(total[level] for level in levels) < sum(total.values()):
        return ()
    levels += [value for value in named if value in total and not _is_near(value, levels)]
    levels += _thin_extremes(levels, total)
    rims = _rims({value: pixels[value] for value in rest}, levels)
    levels += rims
    is_crowded = any(_is_near(one, set(levels) - {one}) for one in set(levels).difference(named))
    brightest = channels_of(np.array(levels)).max(axis=0)
    is_outside = (channels_of(np.array(list(total))) - brightest).max() > 2 * _APART
    if is_crowded or is_outside or len(levels) < 2 or rims:
        raise ScopeError(
            f"Masks such as {example} have blurred edges, with {len(total)} values in all, and the "
            "real ones cannot be told from the blends. The likeliest are "
            f"{some(map(described, sorted(levels)), 8)}. Save the masks again, resized by nearest "
            "neighbour, or name the real values in a table, with mask_classes=FILE. If each value "
            "is a class, give mask_values=classes."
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
        near = np.stack(
            [scipy.ndimage.maximum_filter(a, 2 * _REACH + 1)[~is_sure] for a in areas], 1
        )
        distances[~near & (near.sum(axis=1, keepdims=True) > 1)] = np.inf
    sharp = values.copy()
    sharp[~is_sure] = known[distances.argmin(axis=1)]
    return sharp


def _is_near(value: int, levels: Collection[int]) -> bool:
    gaps = channels_of(np.array(list(levels), int)) - channels_of(np.array([value]))
    return bool((np.abs(gaps).max(axis=1) < _APART).any())


def _thin_extremes(levels: list[int], values: Collection[int]) -> list[int]:
    """Return black or white if they draw lines, such as vessels, too thin to fill any area."""
    if max(values) >= COLOUR:
        return []
    margin = max(2 * _APART, (max(levels) - min(levels)) // 3)  # ringing stays within it
    extremes = [0] * (min(values) < min(levels) - margin)
    return extremes + [max(WHITE, *values)] * (max(values) > max(levels) + margin)


def _rims(pixels: Mapping[int, np.ndarray], levels: list[int]) -> list[int]:
    """Return the value of a grey rim, which fills no area, but around which the blends crowd.

    The blends of lines of one width crowd in the same way, so the user must say which it is.
    """
    between = [value for value in pixels if value <= WHITE and not _is_near(value, levels)]
    if len(between) < _SMOOTH:
        return []
    counts = np.zeros(WHITE + 1)
    counts[between] = [pixels[value][1] + pixels[value][2] for value in between]
    peak = int(counts.argmax())
    near = np.abs(np.array(between) - peak) <= _APART // 4
    others = np.sort(counts[between][~near])
    # Straight edges make a few single blends common, so the commonest others must be far rarer.
    stands_out = counts[peak] > 2 * others[-1] and counts[between][near].mean() > 2 * others.mean()
    return [peak] if stands_out else []
