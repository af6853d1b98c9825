"""The run folder: its files' names, and who may write there."""

import json
import platform
import re
import secrets
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Any

import yaml
from filelock import FileLock, Timeout

import scope_flwr
from scope_flwr import wire
from scope_flwr.config import Settings
from scope_flwr.errors import ScopeError, suggest
from scope_flwr.files import write_atomically, write_json
from scope_flwr.runs import model_file

FORMAT_VERSION = 1
LOCK_SECONDS = 20

_LOCK = ".lock"
_LIBRARIES = ("flwr", "ray", "torch", "timm", "numpy", "scipy", "omegaconf", "pillow")


class RunIsBusy(ScopeError):
    pass


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @classmethod
    def of(cls, settings: Settings) -> "RunFolder":
        """Without `output_dir`, a new name."""
        new = Path("runs", f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}").absolute()
        return cls(Path(settings.output_dir or new))

    @property
    def model(self) -> Path:
        return self.path / model_file.FILE_NAME

    @property
    def metrics(self) -> Path:
        return self.path / "metrics.jsonl"

    @property
    def splits(self) -> Path:
        return self.path / "splits.safetensors"

    @property
    def held_out(self) -> Path:
        return self.path / "held_out.safetensors"

    @property
    def log(self) -> Path:
        return self.path / "flower.log"

    @property
    def settings(self) -> Path:
        return self.path / "settings.yaml"

    @property
    def checkpoints(self) -> Path:
        return self.path / "checkpoint"

    @property
    def result_file(self) -> Path:
        return self.path / "result.json"

    def check_unused(self) -> None:
        if self.path.exists() and (
            not self.path.is_dir()
            or any(e.name != _LOCK and e.suffix != ".partial" for e in self.path.iterdir())
        ):
            hint = " To go on with its run, use `scope-flwr resume`." * self.settings.is_file()
            raise ScopeError(
                f"{self.path} is already in use, and a run never overwrites anything. "
                f"Choose another output_dir, or remove that one.{hint}"
            )

    def begin(self, settings: Settings) -> None:
        """Of two runs that name one folder, only one gets it."""
        self.check_unused()
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            with self.locked():
                self.check_unused()
                self.write_settings(settings)
        except OSError as error:
            raise ScopeError(f"Cannot write to output_dir={self.path}: {error.strerror}.") from None

    def write_settings(self, settings: Settings) -> None:
        # Without output_dir, the file repeats the run in a new folder.
        values = settings.as_dict() | {"output_dir": None}
        text = yaml.safe_dump(values, sort_keys=False, allow_unicode=True)
        write_atomically(self.settings, text.encode())
        write_json(self.path / "versions.json", _versions())

    @contextmanager
    def locked(self) -> Iterator[None]:
        """The wait covers a killed run's last processes, which take a moment to go."""
        lock = FileLock(self.path / _LOCK, timeout=LOCK_SECONDS)
        try:
            lock.acquire()
        except Timeout:
            raise RunIsBusy(f"Another process is still doing the run in {self.path}.") from None
        try:
            for leftover in self.path.glob(".*.partial"):
                leftover.unlink(missing_ok=True)
            yield
        finally:
            lock.release()

    def finish(self, result: dict[str, Any]) -> None:
        """Written last: a folder with result.json holds a complete run."""
        write_json(self.result_file, {"format_version": FORMAT_VERSION, **result})

    def fail(self, error: Exception) -> None:
        cause = str(error) if isinstance(error, ScopeError | OSError) else repr(error)
        self.path.mkdir(parents=True, exist_ok=True)
        write_atomically(self.path / "error.txt", f"{cause}\n".encode(errors="replace"))

    def clear_error(self) -> None:
        (self.path / "error.txt").unlink(missing_ok=True)

    def result(self) -> dict[str, Any] | None:
        return json.loads(self.result_file.read_bytes()) if self.result_file.is_file() else None

    def error(self) -> str | None:
        path = self.path / "error.txt"
        return path.read_text(encoding="utf-8").strip() if path.is_file() else None

    def sites_without_model(self) -> list[str]:
        """Those that missed the closing exchange."""
        events = self.events()
        resumed = max((n for n, own in enumerate(events) if own["event"] == "resumed"), default=0)
        gaps = [event for event in events[resumed:] if event["event"] == "left_out"]
        return [site for own in gaps if own["exchange"] == wire.FINISH for site in own["causes"]]

    def site(self, name: str) -> "RunFolder":
        """Where a simulated site keeps its own model."""
        names = list((self.result() or {}).get("clients", []))
        if not (self.path / "sites").is_dir() or not names:
            raise ScopeError(
                f"{self.path} holds no site's model. Only a finished simulation does: a deployed "
                "site's is in its own state folder."
            )
        if name not in names:
            raise ScopeError(f"This run has no site '{name}'. {suggest(name, names)}")
        return RunFolder(self.site_path(names.index(name), name))

    def site_path(self, index: int, name: str) -> Path:
        return self.path / "sites" / f"{index}-{re.sub(r'[^A-Za-z0-9_-]', '_', name)[:60]}"

    def events(self) -> list[dict[str, Any]]:
        """The lines of metrics.jsonl, less one that is still being written."""
        text = self.metrics.read_bytes() if self.metrics.is_file() else b""
        return [json.loads(line) for line in text.split(b"\n")[:-1]]


def _versions() -> dict[str, str]:
    found = {"scope-flwr": scope_flwr.__version__, "python": platform.python_version()}
    return found | {name: metadata.version(name) for name in _LIBRARIES}
