"""How far this process is through its present pass, for a site to tell its coordinator."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any


@dataclass
class Progress:
    """One stretch of work, such as a pass over the images, and how far it has got.

    Attributes:
        what: Its name, as the coordinator shows it.
        total: The number of its steps, or 0 if they are not counted.
        done: The steps that are finished. Whoever does the work raises this.
        is_private: Whether only its name may be told.
        started: When it began, by `time.monotonic`.
    """

    what: str
    total: int
    done: int = 0
    is_private: bool = False
    started: float = field(default_factory=time.monotonic)


_passes: list[Progress] = []


@contextmanager
def doing(what: str, total: int = 0, *, private: bool = False) -> Iterator[Progress]:
    """Mark a block as a pass of `total` steps. Raise the pass's `done` as the work goes on.

    Of a `private` pass only the name is told, and nothing of the passes inside it. Their pace would
    show how many images each step of DP-SGD drew.
    """
    _passes.append(current := Progress(what, total, is_private=private))
    try:
        yield current
    finally:
        _passes[:] = [other for other in _passes if other is not current]


def now() -> dict[str, Any]:
    """Return the present "stage", and for a counted pass its "share" done and "seconds_left"."""
    passes = list(_passes)  # another thread is at work
    for depth, current in enumerate(passes, start=1):
        if current.is_private:
            return {"stage": ": ".join(outer.what for outer in passes[:depth])}
    report: dict[str, Any] = {"stage": ": ".join(current.what for current in passes)}
    for current in passes:
        if current.total and current.done:
            share = min(current.done / current.total, 1)
            left = (time.monotonic() - current.started) * (1 - share) / share
            report |= {"share": round(share, 2), "seconds_left": round(left)}
    return report
