"""How well colour alone tells a site's classes apart. The answer never leaves the site."""

import hashlib
from pathlib import Path

import numpy as np

from scope_flwr.training.batches import Images

LUMA = (0.299, 0.587, 0.114)
TO_YIQ = np.array([LUMA, (0.596, -0.274, -0.322), (0.211, -0.523, 0.312)])

MOST_IMAGES, MOST_SIDE = 400, 32
# The outer ones notice a small coloured object on a background of any colour.
PERCENTILES = (0.5, 3, 15, 50, 85, 97, 99.5)


_measured: dict[tuple[Path, bytes], float] = {}


def colour_cue(images: Images) -> float:
    """Return the balanced accuracy of a classifier on colours, with chance as 0 and perfect as 1.

    It is linear, and each image is answered by the classifier of all the others. Images from the
    cache never change, so a process measures each site's only once.
    """
    if images.file is None:
        return _measure(images)
    key = images.file, hashlib.sha256(images.rows.tobytes() + images.labels.tobytes()).digest()
    if key not in _measured:
        _measured[key] = _measure(images)
    return _measured[key]


def _measure(images: Images) -> float:
    some = images.evenly(MOST_IMAGES)
    _, labels, counts = np.unique(some.labels, return_inverse=True, return_counts=True)
    if len(counts) < 2:
        return 0.0
    features = np.concatenate([_colours(part.read()) for part in some.chunks(32)])
    # The floor of one grey level keeps the rounding of grey images from passing for colour.
    features = (features - features.mean(axis=0)) / (features.std(axis=0) + 1)
    root_weights = np.sqrt(counts.mean() / counts[labels])[:, None]
    z = np.column_stack([features, np.ones(len(some))]) * root_weights
    targets = (np.eye(len(counts))[labels] - 1 / len(counts)) * root_weights
    hat = z @ np.linalg.solve(z.T @ z + np.eye(z.shape[1]), z.T)
    leverage = hat.diagonal()[:, None]
    right = ((hat @ targets - leverage * targets) / (1 - leverage)).argmax(axis=1) == labels
    accuracy, chance = np.mean(np.bincount(labels, right) / counts), 1 / len(counts)
    return float(max(accuracy - chance, 0) / (1 - chance))


def _colours(raw: np.ndarray) -> np.ndarray:
    """The percentiles of each image's colour along four directions of the plane of hues."""
    stride = -(-raw.shape[-2] // MOST_SIDE)
    chroma = raw[..., ::stride, ::stride, :].reshape(len(raw), -1, 3) @ TO_YIQ[1:].T
    angles = np.arange(4) * np.pi / 4
    along = chroma @ np.stack([np.cos(angles), np.sin(angles)])
    return np.percentile(along, PERCENTILES, axis=1).transpose(1, 0, 2).reshape(len(raw), -1)
