"""What we read from Flower's and Ray's prose, where they give no code. A test pins each phrase."""

import re

_DEAD_WORKER = ("ActorDiedError", "ActorUnavailable", "OutOfMemoryError")


def started_run(output: str) -> str | None:
    """The run's id, in what `flwr run` prints."""
    found = re.search(r"started run (\d+)", output)
    return found[1] if found else None


def is_finished(status: str) -> bool:
    """Of a run in `flwr ls`, however it ended."""
    return status.startswith("finished")


def client_error(reason: str | None) -> str:
    """The text of a ClientApp's exception, without Flower's wrapping."""
    return (reason or "unknown error").rpartition("Message: ")[2].removesuffix("'>").strip()


def ray_started_too_slowly(log: str) -> bool:
    return "node timed out during startup" in log


def worker_died(reason: str | None) -> bool:
    return any(name in (reason or "") for name in _DEAD_WORKER)
