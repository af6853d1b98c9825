"""The error that users are meant to read."""

import difflib
import os
import sys
import traceback
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path


class ScopeError(Exception):
    """A problem that the user can fix. Commands print its text without a traceback."""


class SharedError(ScopeError):
    """A ScopeError whose text names none of a site's files, so a site may tell the server."""


WORKER_DIED = (
    "A Ray worker died, most often for lack of memory. "
    "Lower batch_size, image_size or parallel_clients."
)
MOST_CHOICES_LISTED = 25
UNREADABLE_REPLY = "Its reply was refused: it cannot be read."


@contextmanager
def reported_as(cause: str) -> Iterator[None]:
    """Put `cause` in the place of any error whose text might name a site's files."""
    try:
        yield
    except SharedError:
        raise
    except Exception as error:
        kind = os.strerror(error.errno) if isinstance(error, OSError) and error.errno else ""
        kind = kind or ("" if isinstance(error, ScopeError) else type(error).__name__)
        detail = f" ({kind})" if kind else ""
        raise SharedError(f"{cause}{detail}. The site's log has the details.") from error


def explain(error: BaseException) -> str:
    """Put an error into one line, with the place in the user's own code that it came through."""
    ours, libraries = Path(__file__).parent, (sys.prefix, sys.base_prefix, "<")
    frames = [
        frame
        for frame in traceback.extract_tb(error.__traceback__)
        if not frame.filename.startswith((str(ours), *libraries))
    ]
    where = f" ({frames[-1].filename}, line {frames[-1].lineno})" if frames else ""
    return f"{type(error).__name__}: {error}{where}"


def suggest(name: str, valid: Iterable[str]) -> str:
    """Return a sentence that names the nearest valid name.

    If none is near, it lists them all, or only the three most alike if they are many.
    """
    by_lower = {choice.lower(): choice for choice in valid}
    if near := difflib.get_close_matches(name.lower(), by_lower, n=1):
        return f"Did you mean '{by_lower[near[0]]}'?"
    if len(by_lower) <= MOST_CHOICES_LISTED:
        return f"Choose from: {', '.join(by_lower.values())}."
    alike = difflib.get_close_matches(name.lower(), by_lower, n=3, cutoff=0)
    nearest = ", ".join(by_lower[choice] for choice in alike)
    return f"The nearest of the {len(by_lower)} names are {nearest}."
