"""Draws from the operating system. Privacy never uses the run's seed, which the server knows."""

import math
import os

import numpy as np
import scipy


def uniform(count: int) -> np.ndarray:
    """Return `count` uniform numbers that lie strictly between 0 and 1."""
    return ((np.frombuffer(os.urandom(8 * count), np.uint64) >> 12) + 0.5) / 2.0**52


def gaussian(shape: tuple[int, ...]) -> np.ndarray:
    """Return standard normal noise in float64.

    Round the noisy value to float32 afterwards, so that its last bits show nothing.
    """
    return scipy.special.ndtri(uniform(math.prod(shape))).reshape(shape)


def poisson_sample(count: int, rate: float) -> np.ndarray:
    """Draw each index below `count` independently, with the chance `rate`."""
    return np.flatnonzero(uniform(count) < rate)


def unknown_rng() -> np.random.Generator:
    """Return a NumPy generator whose seed nobody knows, for draws that are not the noise itself."""
    return np.random.default_rng(int.from_bytes(os.urandom(32)))
