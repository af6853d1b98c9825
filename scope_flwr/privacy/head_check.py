"""The check on the size of the private head's noisy sums, for a site and for the server."""

import functools
from collections.abc import Callable

from scope_flwr.algorithms import Arrays
from scope_flwr.config import Settings
from scope_flwr.privacy import accounting, head


def noisy_head_check(settings: Settings, images: list[int]) -> Callable[[Arrays], bool] | None:
    """Return a test of whether a sum over sites with these numbers of `images` is possible.

    Return None if the run has no private head.
    """
    if (release := accounting.head_release(settings)) is None:
        return None
    noise = release.noise * len(images) ** 0.5
    return functools.partial(head.is_possible, units=sum(images), noise=noise)
