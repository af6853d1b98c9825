"""Every stored tensor file: safetensors, with a kind, a format version and a JSON header."""

import hashlib
import json
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

from scope_flwr.algorithms import Arrays
from scope_flwr.errors import ScopeError
from scope_flwr.files import check_version, write_atomically

# One key, since safetensors orders several at random and equal runs should give equal files.
_KEY = "scope_flwr"
_UNCHECKED_VERSION = 1  # of every kind: it had no checksum


def write(path: Path, kind: str, version: int, arrays: Arrays, header: dict[str, Any]) -> None:
    """Write `arrays` and a JSON `header`, with the file's `kind`, `version` and checksum."""
    contiguous = {name: np.ascontiguousarray(array) for name, array in arrays.items()}
    header = {"kind": kind, "format_version": version, **header}
    text = json.dumps(header | {"sha256": _checksum(contiguous, header)})
    write_atomically(path, safetensors.numpy.save(contiguous, {_KEY: text}))


def read(path: Path, kind: str, newest_version: int) -> tuple[Arrays, dict[str, Any]]:
    """Return a file's arrays and header.

    Raises:
        ScopeError: If it is missing or damaged, of another `kind`, or later than `newest_version`.
    """
    try:
        with safetensors.safe_open(path, framework="numpy") as file:
            header = json.loads((file.metadata() or {}).get(_KEY, "{}"))
            if header.get("kind") != kind:
                raise ScopeError(f"{path} is not a scope-flwr {kind} file.")
            check_version(path, header, newest_version)
            names = file.keys()
            arrays = {name: file.get_tensor(name) for name in names}
    except (OSError, ValueError, TypeError, safetensors.SafetensorError) as error:
        raise ScopeError(f"{path} is missing or damaged: {error}") from None
    stated = header.pop("sha256", None)
    if stated or header.get("format_version") != _UNCHECKED_VERSION:
        if stated != _checksum(arrays, header):
            raise ScopeError(f"{path} is damaged: its content does not match its checksum.")
    elif kind != "held-out" and not all(np.isfinite(array).all() for array in arrays.values()):
        raise ScopeError(f"{path} is damaged: it holds NaN or infinity.")
    return arrays, header


def _checksum(arrays: Arrays, header: dict[str, Any]) -> str:
    digest = hashlib.sha256(json.dumps(header).encode())
    for name, array in sorted(arrays.items()):
        digest.update(json.dumps([name, array.dtype.name, array.shape]).encode())
        digest.update(array.reshape(-1).view(np.uint8).data)
    return digest.hexdigest()
