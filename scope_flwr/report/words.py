"""Put numbers and settings into the words of a report."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

NOTHING = "–"

# The folders of an absolute path. A folder's name may hold spaces, but cannot end in one.
_FOLDERS = re.compile(r"""(?<![^\s'"=(\[])/(?:[^\s/'"]+(?: [^\s/'",:;]+){0,3}/)+""")


def percent(share: float | None) -> str:
    """A share from 0 to 1 as in "12.3%", or a dash for None."""
    return NOTHING if share is None else f"{100 * share:.1f}%"


def span(interval: Sequence[float]) -> str:
    """An interval of shares as in "12.3–45.6%"."""
    return f"{100 * interval[0]:.1f}–{100 * interval[1]:.1f}%"


def area(value: float | None) -> str:
    """An area under a curve with three decimals, or a dash for None."""
    return NOTHING if value is None else f"{value:.3f}"


def area_span(interval: Sequence[float] | None) -> str:
    """An interval of areas as in "0.812–0.934", or a dash for None."""
    return f"{interval[0]:.3f}–{interval[1]:.3f}" if interval else NOTHING


def counted(number: int, noun: str) -> str:
    """A number with its noun, as in "1 site" and "1,200 images"."""
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def shortened(name: str, longest: int) -> str:
    """A long name without its middle. Names often differ only at the end, so that stays."""
    if len(name) <= longest:
        return name
    return f"{name[: longest // 2]}…{name[-(longest // 2 - 1) :]}"


def without_paths(text: str) -> str:
    """A report is handed on, so of a path it keeps only the last name."""
    return _FOLDERS.sub("…/", text)


def dataset_name(value: str) -> str:
    """A data set's name, or the last name of its path."""
    return setting(value).removeprefix("…/")


def setting(value: Any) -> str:
    """A setting's value as a report shows it. An absolute path is cut to its last name."""
    if value is None or isinstance(value, bool):
        return {None: "null", True: "true", False: "false"}[value]
    path = Path(str(value))
    return f"…/{path.name}" if path.is_absolute() else str(value)
