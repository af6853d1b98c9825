"""How much noise a run's ε needs, by the privacy loss distributions of Google's dp-accounting.

A site's number of images or groups is public. So neighbouring data sets are of one size, and differ
in that one unit is replaced by any other.
"""

import functools
import math
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

import scipy

from scope_flwr.config import Settings
from scope_flwr.errors import SharedError

_GRID = 1e-3  # of the privacy loss. A coarser one only overstates ε
_MARGIN = 1.002  # on the noise, for the tolerance of the search


class Release(NamedTuple):
    """`steps` sums of clipped parts, each with Gaussian noise of `noise` times the clip.

    A replacement can turn a part round, and so move a sum by twice the clip. Where it cannot move
    one as far, as in the head, half of the furthest move stands for the clip.
    """

    noise: float
    rate: float = 1.0  # the chance that an image or a group is in a step
    steps: int = 1


class ReleasePlan(NamedTuple):
    """All that one site releases in one run: the `head`'s sums once, and `round` in each round."""

    head: Release | None
    round: Release | None
    rounds: int

    @property
    def releases(self) -> list[Release]:
        """The releases in the order in which they are made."""
        return [one for one in (self.head, *[self.round] * self.rounds) if one]


def epsilon(releases: Iterable[Release], delta: float) -> float:
    """Return the ε of all the `releases` together at `delta`, for replacing one image or group."""
    steps: Counter[tuple[float, float]] = Counter()
    for release in releases:
        steps[release.noise, release.rate] += release.steps
    return _epsilon(tuple(sorted(steps.items())), delta)


@functools.lru_cache(maxsize=256)
def _epsilon(steps: tuple[tuple[tuple[float, float], int], ...], delta: float) -> float:
    import dp_accounting as dp  # a second's import, which only private runs need

    # It compares (1 - rate) N(0) + rate N(-1) with (1 - rate) N(0) + rate N(1), at each noise.
    accountant = dp.pld.PLDAccountant(dp.NeighboringRelation.REPLACE_ONE, _GRID)
    for (noise, rate), count in steps:
        event = dp.GaussianDpEvent(noise)
        accountant.compose(event if rate == 1 else dp.PoissonSampledDpEvent(rate, event), count)
    return float(accountant.get_epsilon(delta))


def head_release(settings: Settings) -> Release | None:
    """Return the release for the closed-form head, or None if the run has no private head."""
    if not (settings.dp_epsilon and settings.solves_head):
        return None
    whole = _calibrated(None, 1.0, 1, settings.dp_epsilon, settings.dp_delta)
    return Release(whole / math.sqrt(settings.dp_head_share if settings.comm else 1))


def plan(settings: Settings, units: int) -> ReleasePlan:
    """Return the releases with which a site of `units` images or groups spends dp_epsilon."""
    assert settings.dp_epsilon
    head = head_release(settings)
    if not settings.comm:
        return ReleasePlan(head, None, 0)
    rate = min(1.0, settings.batch_size / units)
    steps = settings.local_steps or (settings.local_epochs or 1) * -(-units // settings.batch_size)
    noise = _calibrated(head, rate, steps * settings.comm, settings.dp_epsilon, settings.dp_delta)
    return ReleasePlan(head, Release(noise, rate, steps), settings.comm)


@functools.lru_cache(maxsize=256)
def _calibrated(
    before: Release | None, rate: float, steps: int, most: float, delta: float
) -> float:
    """The least noise with which `steps` more releases keep ε at `most`."""

    def excess(log_noise: float) -> float:
        releases = [*filter(None, [before]), Release(math.exp(log_noise), rate, steps)]
        return epsilon(releases, delta) - most

    # From above, for little noise takes the accountant long.
    high = math.log(max(4, 100 * rate * math.sqrt(steps) / most))
    if excess(high) > 0:
        raise SharedError(f"dp_epsilon={most:g} is too small for {steps} steps. Raise it.")
    while excess(low := high - 0.5) < 0:
        high = low
    return _MARGIN * math.exp(scipy.optimize.brentq(excess, low, high, xtol=1e-3))
