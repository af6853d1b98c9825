"""What we read from Flower's and Ray's prose, where they give no code. A test pins each phrase."""

import re

_DEAD_WORKER = ("ActorDiedError", "ActorUnavailable", "OutOfMemoryError")


def started_run(output: str) -> str | None:
    """Find the run's id in what `flwr run` has printed."""
    match = re.search(r"started run (\d+)", output)
    return match[1] if match else None


def is_finished(status: str) -> bool:
    """Whether a run with this status in `flwr ls` has ended, well or badly."""
    return status.startswith("finished")


def client_error(reason: str | None) -> str:
    """Return the text of a ClientApp's exception, without Flower's wrapping."""
    return (reason or "unknown error").rpartition("Message: ")[2].removesuffix("'>").strip()


def ray_started_too_slowly(log: str) -> bool:
    """Whether this output says that Ray gave up on its own start."""
    return "node timed out during startup" in log


def worker_died(reason: str | None) -> bool:
    """Whether this error's text says that a Ray worker died."""
    return any(name in (reason or "") for name in _DEAD_WORKER)
