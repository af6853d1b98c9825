"""How far this process is through its present pass, for a site to tell its coordinator."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any


@dataclass
class Pass:
    what: str
    total: int
    done: int = 0
    is_private: bool = False
    started: float = field(default_factory=time.monotonic)


_passes: list[Pass] = []


@contextmanager
def doing(what: str, total: int = 0, *, private: bool = False) -> Iterator[Pass]:
    """Raise the pass's `done` as the work goes on.

    Of a `private` pass only the name is told, and nothing of the passes inside it. Their pace
    would show how many images each step of DP-SGD drew.
    """
    _passes.append(current := Pass(what, total, is_private=private))
    try:
        yield current
    finally:
        _passes[:] = [other for other in _passes if other is not current]


def now() -> dict[str, Any]:
    """The stage, and of its innermost counted pass the share done and the seconds left."""
    passes = list(_passes)  # another thread is at work
    for depth, one in enumerate(passes, start=1):
        if one.is_private:
            return {"stage": ": ".join(outer.what for outer in passes[:depth])}
    found: dict[str, Any] = {"stage": ": ".join(one.what for one in passes)}
    for one in passes:
        if one.total and one.done:
            share = min(one.done / one.total, 1)
            left = (time.monotonic() - one.started) * (1 - share) / share
            found |= {"share": round(share, 2), "seconds_left": round(left)}
    return found
