"""The pixels that a polygon, an ellipse or run lengths cover, as each format's own tools draw them.

Each function takes the shape's numbers and the image's width and height. It returns the covered
pixels as indices into the image flattened by rows, and raises a ValueError that continues the
sentence "The mask cannot be drawn:" if the numbers are faulty.
"""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np

_LONGEST_OUTLINE = 5_000_000  # pixels. pycocotools takes 100 bytes of memory for each.


def coco_polygons(polygons: Sequence[Sequence[float]], width: int, height: int) -> np.ndarray:
    """Fill polygons of `x, y, x, y, ...` in pixels with pycocotools, as COCO and CVAT do."""
    from pycocotools import mask

    # Fewer than three points cover nothing, and pycocotools would take two for a box.
    parts = [points for part in polygons if len(points := _points(part, width, height)) > 2]
    if not parts:
        return np.zeros(0, np.int64)
    merged = mask.merge(mask.frPyObjects([part.ravel().tolist() for part in parts], height, width))
    return coco_runs(([height, width], merged["counts"].decode()), width, height)


def coco_runs(runs: tuple[Sequence[int], Any], width: int, height: int) -> np.ndarray:
    """Decode COCO's `size` and `counts`, which are a list or a compressed text."""
    size, counts = runs
    if list(size) != [height, width]:
        raise ValueError(f"its run lengths have the size {size}, and not [{height}, {width}]")
    counts = _uncompressed(counts) if isinstance(counts, str) else counts
    return _by_rows(_alternating(counts, width * height), width, height)


def yolo_polygon(fractions: Sequence[float], width: int, height: int) -> np.ndarray:
    """Fill a polygon whose points are fractions of the sides with OpenCV, as Ultralytics does."""
    import cv2

    scaled = np.array(fractions, np.float32).reshape(-1, 2) * np.array([width, height], np.float32)
    points = _points(scaled.ravel(), width, height).astype(np.int32)
    canvas = cv2.fillPoly(np.zeros((height, width), np.uint8), [points], (1,))
    # Only the polygon's own box is searched, since an image may hold thousands of cells.
    (left, top), (right, bottom) = points.min(axis=0).clip(0), points.max(axis=0).clip(0) + 1
    rows, columns = canvas[top:bottom, left:right].nonzero()
    return (rows + top) * width + columns + left


def cvat_ellipse(numbers: Sequence[float], width: int, height: int) -> np.ndarray:
    """Fill an ellipse of `cx, cy, rx, ry, degrees` with OpenCV, as CVAT's exports of masks do."""
    import cv2

    x, y, across, down = map(round, _points(numbers[:4], width, height).ravel().tolist())
    if min(across, down) < 0 or not abs(numbers[4]) <= 360:
        raise ValueError("an ellipse has a negative radius, or turns by over 360 degrees")
    canvas = np.zeros((height, width), np.uint8)
    return np.flatnonzero(cv2.ellipse(canvas, (x, y), (across, down), numbers[4], 0, 360, (1,), -1))


def cvat_brush(numbers: Sequence[int], width: int, height: int) -> np.ndarray:
    """Decode CVAT's `left, top, width, height`, and then run lengths along the rows of that box."""
    left, top, across, down, *counts = numbers
    if not (0 <= left < left + across <= width and 0 <= top < top + down <= height):
        raise ValueError("a brush mask reaches outside the image")
    rows, columns = np.divmod(_alternating(counts, across * down), across)
    return (rows + top) * width + columns + left


def table_runs(cell: tuple[str, str], width: int, height: int) -> np.ndarray:
    """Decode a text of `start length start length ...`, given with the setting `run_lengths`."""
    text, convention = cell
    starts, lengths = run_pairs(text)
    if convention.endswith("relative"):  # Each start counts from the end of the run before.
        starts = np.cumsum(starts + lengths) - lengths
    elif are_relative(text):
        raise ValueError(
            f"its runs overlap or go backwards, which run_lengths={convention} forbids"
        )
    elif convention.endswith("from_1"):
        starts = starts - 1
    if starts.min() < 0:
        raise ValueError(f"a run starts at 0, but run_lengths={convention} counts from 1")
    if (starts + lengths).max() > width * height:
        raise ValueError(
            f"with run_lengths={convention}, its runs go past the image's {width} × {height} "
            "pixels. Was the image resized?"
        )
    pixels = _covered(starts, lengths)
    return _by_rows(pixels, width, height) if convention.startswith("columns") else pixels


def run_pairs(text: str) -> tuple[np.ndarray, np.ndarray]:
    """Return the starts and the lengths in a table's cell."""
    words = re.split(r"[\s,]+", text.strip("[] \n"))
    if len(words) % 2 or not all(word.isdecimal() and len(word) < 11 for word in words):
        raise ValueError(f"'{text[:40]}' is not pairs of a start and a length")
    numbers = np.array(list(map(int, words)), np.int64)
    return numbers[::2], numbers[1::2]


def are_relative(text: str) -> bool:
    """Say whether a cell's starts can only be gaps, since as places the runs would overlap."""
    starts, lengths = run_pairs(text)
    return bool((starts[1:] < (starts + lengths)[:-1]).any())


def _points(numbers: Any, width: int, height: int) -> np.ndarray:
    flat = np.array(numbers, np.float64)
    if flat.ndim != 1 or len(flat) % 2:
        raise ValueError("a polygon is not a list of x and y")
    points = flat.reshape(-1, 2)
    if not (np.abs(points) <= 3 * max(width, height)).all():  # NaN fails this too.
        raise ValueError(f"a shape lies far outside the image's {width} × {height} pixels")
    if np.abs(np.diff(points, axis=0)).sum() > _LONGEST_OUTLINE:
        raise ValueError(f"an outline is longer than the limit of {_LONGEST_OUTLINE:,} pixels")
    return points


def _uncompressed(text: str) -> list[int]:
    """Unpack COCO's text of counts.

    pycocotools does not check that they fill the image, and leaves the rest of it undefined.
    """
    counts: list[int] = []
    count = shift = 0
    for letter in text:
        if not 0 <= (bits := ord(letter) - 48) < 64 or shift > 35:
            raise ValueError("its compressed run lengths are damaged")
        count, shift = count | (bits & 31) << shift, shift + 5
        if bits < 32:  # This is a number's last letter, which has its sign.
            count -= (bits >= 16) << shift
            counts.append(count + counts[-2] if len(counts) > 2 else count)
            count = shift = 0
    return counts


def _alternating(counts: Sequence[int], total: int) -> np.ndarray:
    """Return the pixels of every second run, where the first run is background."""
    if sum(counts) != total or min(counts) < 0:
        raise ValueError(f"its run lengths add up to {sum(counts):,} pixels, and not {total:,}")
    lengths = np.array(counts, np.int64)
    return _covered((np.cumsum(lengths) - lengths)[1::2], lengths[1::2])


def _covered(starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    return np.repeat(starts - (np.cumsum(lengths) - lengths), lengths) + np.arange(lengths.sum())


def _by_rows(by_columns: np.ndarray, width: int, height: int) -> np.ndarray:
    columns, rows = np.divmod(by_columns, height)
    return rows * width + columns
