"""Write a run's events to metrics.jsonl and to TensorBoard, and put them into words."""

import json
import os
import shutil
import time
from typing import Any

from scope_flwr.metrics.scores import NAMES
from scope_flwr.store.folder import RunFolder

MOST_SITES_DRAWN = 64


class Metrics:
    """Goes on after the first `kept_bytes` of the file. Later lines are of work that was lost."""

    def __init__(self, folder: RunFolder, kept_bytes: int) -> None:
        from tensorboard.summary import Writer  # slow to import, and only a server needs it

        self._file = folder.metrics.open("a+b", buffering=0)
        self._file.seek(0)
        self._file.truncate(self._file.read(kept_bytes).rfind(b"\n") + 1)
        shutil.rmtree(folder.path / "tensorboard", ignore_errors=True)
        self._curves = Writer(str(folder.path / "tensorboard"))
        earlier = folder.events()
        for event in earlier:
            self._draw(event)
        self._started = time.monotonic() - (earlier[-1]["elapsed"] if earlier else 0)

    def __enter__(self) -> None:
        pass

    def __exit__(self, *exception: object) -> None:
        self._file.close()
        self._curves.close()

    def elapsed(self) -> float:
        """The seconds that the run has worked, over all its resumptions."""
        return time.monotonic() - self._started

    def record(self, event: dict[str, Any]) -> None:
        stamped = event | {"elapsed": round(self.elapsed(), 3), "time": time.time()}
        line = (json.dumps(stamped) + "\n").encode()
        while line:  # a disk that fills up takes a part first, and only then says so
            line = line[self._file.write(line) :]
        self._draw(event)
        self._curves.flush()

    def sync(self) -> int:
        """Put the lines safely on disk, and return their size."""
        os.fsync(self._file.fileno())
        return os.fstat(self._file.fileno()).st_size

    def _draw(self, event: dict[str, Any]) -> None:
        groups = {event["event"]: event}
        if len(sites := event.get("sites", {})) <= MOST_SITES_DRAWN:
            groups |= {f"{event['event']}/{site}": own for site, own in sites.items()}
        for group, values in groups.items():
            for name, value in values.items():
                if isinstance(value, float) and name not in ("elapsed", "time"):
                    self._curves.add_scalar(f"{group}/{name}", value, event["round"])


def duration(seconds: float) -> str:
    """For an estimate, so with no more digits than it deserves."""
    if seconds < 50:
        return "under a minute"
    count, unit = (seconds / 60, "minute") if seconds < 5400 else (seconds / 3600, "hour")
    return f"about {round(count):,} {unit}{'s' * (round(count) != 1)}"


def describe(event: dict[str, Any]) -> str:
    """One line of progress."""
    kind, number = event["event"], event["round"]
    if kind == "setup":
        return "set-up: solved the closed-form head"
    if kind == "resumed":
        return f"going on after round {number}"
    if kind == "note":
        return str(event["text"])
    if kind == "warning":
        return f"Warning: {event['text']}"
    if kind == "left_out":
        causes = (f"{site} was left out. {cause}" for site, cause in event["causes"].items())
        return f"round {number}: {' '.join(causes)}"
    if kind == "train" and "loss" not in event:
        spent = max(site.get("epsilon", 0) for site in event["sites"].values())
        return f"round {number}: trained" + (f"; ε spent so far {spent:.2f}" if spent else "")
    if kind == "train":
        return f"round {number}: training loss {event['loss']:.3f}"
    score = next((key for key in ("accuracy", *NAMES) if key in event), None)
    said = f"{NAMES[score]} {event[score]:.1%}" if score else "score unknown (no images)"
    if (alone := event.get("unadapted", event.get("accuracy_unadapted"))) is not None:
        said += f" ({alone:.1%} without adapting)"
    where = "validation" if kind == "validation" else "held-out"
    return f"round {number}: {where} {said}"
