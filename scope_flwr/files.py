"""Paths and files: write a file whole or not at all, and read one that may be damaged."""

import json
import os
import re
import uuid
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from scope_flwr.errors import ScopeError

PathLike = str | os.PathLike[str]


def as_paths(given: PathLike | Iterable[PathLike] | None) -> list[PathLike]:
    """A list, for an argument that takes no path, one, or several."""
    return [given] if isinstance(given, str | os.PathLike) else list(given or ())


def is_in_use(folder: Path) -> bool:
    """Whether anything but an empty folder is at this path."""
    return folder.exists() and (not folder.is_dir() or any(folder.iterdir()))


def default_cache_dir() -> Path:
    """The image cache's folder: $SCOPE_FLWR_CACHE, or else scope-flwr in the user's cache."""
    if chosen := os.environ.get("SCOPE_FLWR_CACHE"):
        return Path(chosen).expanduser().absolute()
    base = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache")
    return base.expanduser().absolute() / "scope-flwr"


def write_atomically(path: Path, content: bytes | Iterable[bytes]) -> None:
    """Replace the file at `path` in one step, so that a crash leaves the old or the new content."""
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex}.partial")
    try:
        with partial.open("wb") as file:
            file.writelines([content] if isinstance(content, bytes) else content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:  # a full disk's error names no file
        raise OSError(error.errno, error.strerror, str(path)) from None
    finally:
        partial.unlink(missing_ok=True)
    # Without this, a power cut could keep a later removal and lose this file's new name.
    with suppress(OSError):
        folder = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


def write_json(path: Path, value: Any, flat_lists: bool = False) -> None:
    """Write `value` as JSON, whole or not at all. `flat_lists` is as for `as_json`."""
    write_atomically(path, (as_json(value, flat_lists) + "\n").encode())


def as_json(value: Any, flat_lists: bool = False) -> str:
    """Return indented JSON. With `flat_lists`, a list of numbers takes one line."""
    text = json.dumps(value, indent=2)
    # A line's end cannot be inside a string, where it is escaped.
    return (
        re.sub(r"\[\n[-+.\de,\s]+\]", lambda m: json.dumps(json.loads(m[0])), text)
        if flat_lists
        else text
    )


def read_mapping(path: Path) -> dict[str, Any]:
    """A JSON or YAML file's keys and values, or none if there is no such file."""
    if not path.is_file():
        return {}
    try:
        parse = json.loads if path.suffix == ".json" else yaml.safe_load
        content = parse(path.read_bytes())
    except (ValueError, yaml.YAMLError) as error:
        raise ScopeError(f"{path} is damaged: {error}") from None
    if not isinstance(content, dict):
        raise ScopeError(f"{path} is damaged: it holds no keys and values.")
    return content


def check_version(path: Path, content: dict[str, Any], newest: int) -> None:
    """Refuse the `content` of a file whose `format_version` is later than `newest`."""
    version = content.get("format_version", newest)
    if not isinstance(version, int) or version > newest:
        raise ScopeError(
            f"{path} has format version {content['format_version']}, and this release reads up "
            f"to {newest}. Upgrade scope-flwr."
        )


def spreadsheet_text(name: str) -> str:
    """Put a quote before a CSV cell that a spreadsheet would otherwise run as a formula."""
    return f"'{name}" if name.startswith(("=", "+", "-", "@", "\t", "\r")) else name
