"""Every stored tensor file: safetensors, with a kind, a format version and a JSON header."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

from scope_flwr.algorithms import Arrays
from scope_flwr.errors import ScopeError
from scope_flwr.files import write_atomically

# One key, since safetensors orders several at random and equal runs should give equal files.
_KEY = "scope_flwr"


def write(path: Path, kind: str, version: int, arrays: Arrays, header: dict[str, Any]) -> None:
    text = json.dumps({"kind": kind, "format_version": version, **header})
    contiguous = {name: np.ascontiguousarray(array) for name, array in arrays.items()}
    write_atomically(path, safetensors.numpy.save(contiguous, {_KEY: text}))


def read(path: Path, kind: str, newest_version: int) -> tuple[Arrays, dict[str, Any]]:
    try:
        with safetensors.safe_open(path, framework="numpy") as file:
            header = json.loads((file.metadata() or {}).get(_KEY, "{}"))
            if header.get("kind") != kind:
                raise ScopeError(f"{path} is not a scope-flwr {kind} file.")
            if header["format_version"] > newest_version:
                raise ScopeError(
                    f"{path} has format version {header['format_version']}, and this release "
                    f"reads up to {newest_version}. Upgrade scope-flwr."
                )
            names = file.keys()
            return {name: file.get_tensor(name) for name in names}, header
    except (OSError, ValueError, safetensors.SafetensorError) as error:
        raise ScopeError(f"{path} is missing or damaged: {error}") from None
