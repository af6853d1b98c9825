"""The logs of a deployment: plain ones for people, and a site's audit of all that left it."""

import hashlib
import json
import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from scope_flwr import wire
from scope_flwr.errors import ScopeError
from scope_flwr.files import check_version

if TYPE_CHECKING:
    from flwr.common import FitRes

FORMAT_VERSION = 1
AUDIT_NAME = "audit.jsonl"


def log_line(path: Path, text: str) -> None:
    """Append `text` to a log for people, with the local time."""
    with path.open("a", encoding="utf-8", errors="replace") as log:
        log.write(f"{time.strftime('%Y-%m-%d %H:%M:%S')} {text.rstrip()}\n")


def audit(state: Path, about: dict[str, Any], result: "FitRes") -> None:
    """Append a reply to the audit log, and see that it is on the disk before the reply leaves.

    `about` names its run and exchange. Arrays are recorded by their shapes and digests.
    """
    from flwr.common import Code, parameters_to_ndarrays

    entry = {
        "format_version": FORMAT_VERSION,
        "time": time.strftime("%Y-%m-%dT%H:%M:%S%z"),
        **about,
    }
    if result.status.code == Code.OK:
        packet = wire.unpack(parameters_to_ndarrays(result.parameters), result.metrics)
        entry["arrays"] = {
            name: {
                "shape": array.shape,
                "type": array.dtype.name,
                "bytes": array.nbytes,
                "sha256": hashlib.sha256(array.tobytes()).hexdigest(),
            }
            for name, array in wire.flatten(packet.sections).items()
        }
        entry |= {"images": result.num_examples, "fields": packet.fields}
    else:
        entry["refusal"] = result.status.message
    with (state / AUDIT_NAME).open("a+b") as log:
        log.seek(max(log.tell() - 1, 0))
        torn = log.read(1) not in (b"", b"\n")  # by a crash, so that reply never left
        log.write(b"\n" * torn + json.dumps(entry).encode() + b"\n")
        log.flush()
        os.fsync(log.fileno())


def read_audit(state: Path) -> Iterator[dict[str, Any] | None]:
    """Yield the audit log's entries, with None for each line that cannot be read."""
    if not (path := state / AUDIT_NAME).is_file():
        raise ScopeError(
            f"There is no {path}: nothing has left this site, or its state is elsewhere."
        )
    with path.open("rb") as log:
        for line in log:
            try:
                check_version(path, entry := dict(json.loads(line)), FORMAT_VERSION)
                yield entry
            except (ValueError, TypeError):
                yield None
