"""Stream batches from the image cache to the device, a few steps ahead of their use."""

import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

AHEAD = 3
# A rare class is drawn about this much more often at most, or it is learnt by heart.
MOST_REPEATS = 4
_ALL = slice(None)


@dataclass(frozen=True)
class Images:
    """Some rows of an array, often memory-mapped, of N × size × size × 3 bytes.

    Attributes:
        pixels: The array, or anything else that gives the rows that it is indexed with.
        rows: The rows of `pixels` that these images are.
        labels: Each image's class, or its findings.
        file: The file of `pixels`, if they lie in the cache.
        masks: To segment, an array with the same rows as `pixels`.
        mask_table: The class of each value in `masks`, if those differ.
    """

    pixels: Any
    rows: np.ndarray
    labels: np.ndarray
    file: Path | None = None
    masks: np.ndarray | None = None
    mask_table: np.ndarray | None = None

    @classmethod
    def cached(
        cls,
        file: Path,
        rows: np.ndarray,
        labels: np.ndarray,
        masks: Path | None = None,
        mask_table: np.ndarray | None = None,
    ) -> "Images":
        """Map the cache's files of pixels and masks into memory."""
        outlines = np.load(masks, mmap_mode="r") if masks else None
        return cls(np.load(file, mmap_mode="r"), rows, labels, file, outlines, mask_table)

    def some(self, indices: np.ndarray | slice) -> "Images":
        """Return the images at these positions, without reading them."""
        return replace(self, rows=self.rows[indices], labels=self.labels[indices])

    def chunks(self, size: int) -> Iterator["Images"]:
        """Yield the images in order, `size` at a time."""
        return (self.some(slice(start, start + size)) for start in range(0, len(self), size))

    def targets(self, indices: np.ndarray | slice = _ALL) -> np.ndarray:
        """Return what training aims at for these positions: their labels, or their masks."""
        if self.masks is None:
            return self.labels[indices]
        masks = np.asarray(self.masks[self.rows[indices]])
        return masks if self.mask_table is None else self.mask_table[masks]

    def evenly(self, count: int) -> "Images":
        """Return up to `count`: each class's first image, then each class's second, and so on."""
        shuffled = np.random.default_rng(0).permutation(len(self))
        if self.labels.ndim > 1:
            return self.some(shuffled[: max(count, 0)])
        order = shuffled[np.argsort(self.labels[shuffled], kind="stable")]
        place = np.arange(len(order)) - np.searchsorted(self.labels[order], self.labels[order])
        return self.some(order[np.argsort(place, kind="stable")[: max(count, 0)]])

    def __len__(self) -> int:
        return len(self.rows)

    def read(self, indices: np.ndarray | slice = _ALL) -> np.ndarray:
        """Return the bytes of the images at these positions, as images × size × size × 3."""
        return np.asarray(self.pixels[self.rows[indices]])

    @property
    def views(self) -> int:
        """The number of each scan's views, or 0 for single images, which have no such axis."""
        shape = self.pixels[self.rows[:1]].shape
        return shape[1] if len(shape) == 5 else 0

    def drawn(self, indices: np.ndarray, most: int, rng: np.random.Generator) -> np.ndarray:
        """As `read`, with at most `most` views of a scan: one from each of that many stretches."""
        raw = self.read(indices)
        if raw.ndim < 5 or (views := raw.shape[1]) <= most:
            return raw
        edges = np.arange(most + 1) * views // most
        chosen = rng.integers(edges[:-1], edges[1:], (len(raw), most))
        return raw[np.arange(len(raw))[:, None], chosen]

    def each_view(self) -> "Images":
        """Return the views of cached scans as single images, scan by scan."""
        rows = (self.rows[:, None] * self.views + np.arange(self.views)).ravel()
        return Images(self.pixels.reshape(-1, *self.pixels.shape[2:]), rows, rows, self.file)


def epoch_batches(count: int, batch_size: int, rng: np.random.Generator) -> np.ndarray:
    """Shuffle into steps × batch indices, filling the last batch up from the first.

    One shape lets every step reuse one compiled graph, and DRIFT never takes moments from a
    leftover of one or two images.
    """
    size = min(batch_size, count)
    return np.resize(rng.permutation(count), (-(-count // size), size))


def round_batches(
    count: int, batch_size: int, epochs: int, steps: int | None, rng: np.random.Generator
) -> np.ndarray:
    """Return the indices of `steps` batches, or else of `epochs` passes, as steps × batch."""
    passes = -(-steps // -(-count // batch_size)) if steps else epochs
    return np.concatenate([epoch_batches(count, batch_size, rng) for _ in range(passes)])[:steps]


def evened_counts(counts: np.ndarray) -> np.ndarray:
    """Return the class counts that `even_batches_of` draws by. Their sum is unchanged."""
    wanted = np.minimum(counts.sum() / np.count_nonzero(counts), MOST_REPEATS * counts)
    return wanted * counts.sum() / wanted.sum()


def even_batches_of(
    labels: np.ndarray, batch_size: int, steps: int, rng: np.random.Generator
) -> np.ndarray:
    """Return steps × batch indices, in which the classes take turns by their `evened_counts`."""
    size, counts = min(batch_size, len(labels)), evened_counts(np.bincount(labels))
    indices, places = [], []
    for label in np.flatnonzero(counts):
        share = counts[label] / len(labels)
        turns = np.arange(math.ceil(share * steps * size) + 1)
        indices.append(np.resize(rng.permutation(np.flatnonzero(labels == label)), len(turns)))
        places.append((turns + rng.random(len(turns))) / share)
    order = np.argsort(np.concatenate(places))[: steps * size]
    return np.concatenate(indices)[order].reshape(steps, size)


def in_order(images: Images, batch_size: int, device: torch.device) -> Iterator[Tensor]:
    """Yield unaugmented batches of pixels in [0, 1]. Each view of a scan counts as an image."""
    indices, batch_size = np.arange(len(images)), max(1, batch_size // (images.views or 1))
    batches = (indices[start : start + batch_size] for start in range(0, len(images), batch_size))
    for (raw,) in prefetch(batches, lambda batch: [images.read(batch)], device):
        yield to_pixels(raw)


def to_pixels(raw: Tensor) -> Tensor:
    """Turn batch × size × size × 3 bytes into batch × 3 × size × size floats in [0, 1].

    An axis of views stays after that of the batch.
    """
    return raw.movedim(-1, -3).float() / 255


def prefetch(
    batches: Iterable[np.ndarray],
    read: Callable[[np.ndarray], Sequence[np.ndarray]],
    device: torch.device,
) -> Iterator[list[Tensor]]:
    """Call `read` on each batch, in order, in a thread; copy to a GPU without waiting for it."""

    def stage(batch: np.ndarray) -> list[Tensor]:
        tensors = [torch.from_numpy(array) for array in read(batch)]
        return [tensor.pin_memory() for tensor in tensors] if device.type == "cuda" else tensors

    # The host runs ahead of a GPU. Without a limit it would pin a whole epoch's images.
    copies: deque[torch.cuda.Event] = deque()

    def deliver(staged: Future[list[Tensor]]) -> list[Tensor]:
        tensors = [tensor.to(device, non_blocking=True) for tensor in staged.result()]
        if device.type == "cuda":
            copies.append(torch.cuda.current_stream().record_event())
            if len(copies) > 8 * AHEAD:
                copies.popleft().synchronize()
        return tensors

    with ThreadPoolExecutor(max_workers=1) as reader:
        pending: deque[Future[list[Tensor]]] = deque()
        for batch in batches:
            pending.append(reader.submit(stage, batch))
            if len(pending) > AHEAD:
                yield deliver(pending.popleft())
        while pending:
            yield deliver(pending.popleft())
