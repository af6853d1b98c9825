"""A run's events: written to metrics.jsonl and to TensorBoard, read back, and put into words."""

import json
import os
import shutil
import time
from collections.abc import Mapping
from typing import Any

from scope_flwr.config import Settings
from scope_flwr.metrics.scores import NAMES
from scope_flwr.migrations import STORED_ONLY
from scope_flwr.store.folder import RunFolder

MOST_SITES_DRAWN = 64


class EventWriter:
    """Writes a run's history. Use it as a context manager, which closes its files.

    Args:
        folder: The run's folder. Its TensorBoard files are written anew from metrics.jsonl.
        settings: The run's settings, which TensorBoard shows as hyperparameters.
        kept_bytes: How much of metrics.jsonl to keep. Later lines are of work that was lost.
    """

    def __init__(self, folder: RunFolder, settings: Settings, kept_bytes: int) -> None:
        # These are slow to import, and only a server needs them.
        from tensorboard.plugins.hparams.summary_v2 import hparams_pb
        from tensorboard.summary.writer.event_file_writer import EventFileWriter

        self._file = folder.metrics.open("a+b", buffering=0)
        self._file.seek(0)
        self._file.truncate(self._file.read(kept_bytes).rfind(b"\n") + 1)
        shutil.rmtree(folder.path / "tensorboard", ignore_errors=True)
        self._board = EventFileWriter(str(folder.path / "tensorboard"))
        hparams = {k: "" if v is None else v for k, v in shown_settings(settings).items()}
        # A path need not be UTF-8, which TensorBoard insists on.
        hparams = json.loads(json.dumps(hparams, ensure_ascii=False).encode(errors="replace"))
        name = folder.path.name.encode(errors="replace").decode()
        self._add_summary(hparams_pb(hparams, trial_id=name), 0)
        earlier = folder.events()
        for event in earlier:
            self._draw(scalars(event), event["round"])
        self._started = time.monotonic() - (earlier[-1]["elapsed"] if earlier else 0)

    def __enter__(self) -> None:
        pass

    def __exit__(self, *exception: object) -> None:
        self._file.close()
        self._board.close()

    def elapsed(self) -> float:
        """The seconds that the run has worked, over all its resumptions."""
        return time.monotonic() - self._started

    def record(self, event: dict[str, Any]) -> None:
        """Append an event, which has at least `event` and `round`, with its time."""
        stamped = event | {"elapsed": round(self.elapsed(), 3), "time": time.time()}
        line = (json.dumps(stamped) + "\n").encode()
        while line:  # A disk that fills up takes a part first, and only then says so.
            line = line[self._file.write(line) :]
        self._draw(scalars(event), event["round"])
        self._board.flush()

    def record_result(self, result: Mapping[str, Any]) -> None:
        """Give TensorBoard the final scores, which it shows beside the settings."""
        self._draw(final_scores(result), result["rounds"])
        self._board.flush()

    def sync(self) -> int:
        """Put the lines safely on disk, and return their size."""
        os.fsync(self._file.fileno())
        return os.fstat(self._file.fileno()).st_size

    def _draw(self, values: Mapping[str, float], step: int) -> None:
        from tensorboard.plugins.scalar.summary_v2 import scalar_pb

        for name, value in values.items():
            self._add_summary(scalar_pb(name, value), step)

    def _add_summary(self, summary: Any, step: int) -> None:
        from tensorboard.compat.proto.event_pb2 import Event

        self._board.add_event(Event(wall_time=time.time(), step=step, summary=summary))


class EventReader:
    """Follows a metrics.jsonl that another process writes, and gives each event once."""

    def __init__(self, folder: RunFolder) -> None:
        self._folder = folder
        self._size_and_time = (0, 0)
        # A resumed run takes its last lines back, so a line is known by its time, not its place.
        self._seen: set[tuple[float, str]] = set()

    def new_events(self) -> list[dict[str, Any]]:
        """The events that no earlier call has returned, in their order."""
        if not self._folder.metrics.exists():
            return []
        status = self._folder.metrics.stat()
        if self._size_and_time == (status.st_size, status.st_mtime_ns):
            return []
        events = [e for e in self._folder.events() if (e["time"], e["event"]) not in self._seen]
        self._seen.update((event["time"], event["event"]) for event in events)
        self._size_and_time = (status.st_size, status.st_mtime_ns)
        return events


def shown_settings(settings: Settings) -> dict[str, Any]:
    """A run's settings by their keys, without those that only files of earlier releases set."""
    return {key: value for key, value in settings.as_dict().items() if key not in STORED_ONLY}


def scalars(event: Mapping[str, Any]) -> dict[str, float]:
    """An event's figures for curves, under names such as `train/loss` and `train/SITE/loss`."""
    groups = {event["event"]: event}
    if len(sites := event.get("sites", {})) <= MOST_SITES_DRAWN:
        groups |= {f"{event['event']}/{site}": values for site, values in sites.items()}
    return {
        f"{group}/{name}": value
        for group, values in groups.items()
        for name, value in values.items()
        if isinstance(value, float) and name not in ("elapsed", "time")
    }


def final_scores(result: Mapping[str, Any]) -> dict[str, float]:
    """The single numbers of a result.json by which runs compare, as in `result/test_accuracy`."""
    scores = {f"validation_{name}": value for name, value in (result["validation"] or {}).items()}
    others = ("selected_round", "epsilon", "upload_values", "seconds")
    scores |= {k: v for k, v in result.items() if k.startswith("test_") or k in others}
    return {f"result/{k}": float(v) for k, v in scores.items() if isinstance(v, int | float)}


def duration(seconds: float) -> str:
    """A rough length of time in words, such as "about 3 minutes"."""
    if seconds < 50:
        return "under a minute"
    count, unit = (seconds / 60, "minute") if seconds < 5400 else (seconds / 3600, "hour")
    return f"about {round(count):,} {unit}{'s' * (round(count) != 1)}"


def describe(event: dict[str, Any]) -> str:
    """An event as one line of progress."""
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
    text = f"{NAMES[score]} {event[score]:.1%}" if score else "score unknown (no images)"
    if (alone := event.get("unadapted", event.get("accuracy_unadapted"))) is not None:
        text += f" ({alone:.1%} without adapting)"
    where = "validation" if kind == "validation" else "held-out"
    return f"round {number}: {where} {text}"
