"""ε from the definition of differential privacy."""

import math
from collections import Counter

import numpy as np
from scipy import stats
from scipy.optimize import brentq


def gaussian_epsilon(shift, delta):
    """Of telling N(0, 1) from N(shift, 1)."""

    def excess(epsilon):
        upper, lower = stats.norm.cdf([shift / 2 - epsilon / shift, -shift / 2 - epsilon / shift])
        return upper - math.exp(epsilon) * lower - delta

    return brentq(excess, 0, 100)


def mixture_epsilon(releases, delta):
    """Where a unit's gradient is +1 in one data set and -1 in the other, at every step.

    Each step's privacy loss is put on a grid, and the steps are added by a Fourier transform.
    """
    size, width = 2**17, 1e-3
    spectrum = 1
    for (noise, rate, steps), times in Counter(releases).items():
        x = np.linspace(-1 - 9 * noise, 1 + 9 * noise, 200_001)
        one, other = (
            (1 - rate) * stats.norm.pdf(x, 0, noise) + rate * stats.norm.pdf(x, sign, noise)
            for sign in (1, -1)
        )
        below, part = np.divmod(np.log(one / other) / width, 1)
        mass = np.bincount(below.astype(int) % size, one * (1 - part), size)
        mass += np.bincount((below.astype(int) + 1) % size, one * part, size)
        spectrum = spectrum * np.fft.rfft(mass / mass.sum()) ** (steps * times)
    mass, losses = np.fft.irfft(spectrum)[: size // 2], np.arange(size // 2) * width
    return brentq(lambda e: mass @ (1 - np.exp(e - losses)).clip(min=0) - delta, 0, 60)
