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
from scope_flwr.config import Settings, stored_settings
from scope_flwr.config.method import Traits
from scope_flwr.errors import ScopeError, explain, suggest
from scope_flwr.files import check_version, read_mapping, write_atomically, write_json
from scope_flwr.store import model_file
from scope_flwr.store.recounting import restated_result

FORMAT_VERSION = 1
LOCK_SECONDS = 20

_LOCK = ".lock"
_BEGAN_WITH = "scope-flwr at the start"
_LIBRARIES = ("flwr", "ray", "torch", "timm", "numpy", "scipy", "omegaconf", "pillow")


class RunIsBusy(ScopeError):
    """Another process holds the run's folder."""


@dataclass(frozen=True)
class RunFolder:
    """The folder of one run. It names the files there, and reads the small ones."""

    path: Path

    @classmethod
    def of(cls, settings: Settings) -> "RunFolder":
        """The folder that `output_dir` names, or else a new name under runs/. Nothing is made."""
        new = Path("runs", f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}").absolute()
        return cls(Path(settings.output_dir or new))

    @property
    def model(self) -> Path:
        """The file of the round that was kept."""
        return self.path / model_file.FILE_NAME

    @property
    def metrics(self) -> Path:
        """The file of the run's events, with one on each line."""
        return self.path / "metrics.jsonl"

    @property
    def splits(self) -> Path:
        """The file that says which images each simulated site has."""
        return self.path / "splits.safetensors"

    @property
    def held_out(self) -> Path:
        """The file of the test predictions, and of a sample of features."""
        return self.path / "held_out.safetensors"

    @property
    def log(self) -> Path:
        """The file of Flower's output."""
        return self.path / "flower.log"

    @property
    def settings(self) -> Path:
        """The file of the resolved settings. It is the first that a run writes."""
        return self.path / "settings.yaml"

    @property
    def checkpoints(self) -> Path:
        """The folder of the server's checkpoint."""
        return self.path / "checkpoint"

    @property
    def result_file(self) -> Path:
        """The file of the scores. It is the last that a run writes."""
        return self.path / "result.json"

    @property
    def traits_file(self) -> Path:
        """The file of what reports need to know of the method."""
        return self.path / "method.json"

    def check_unused(self) -> None:
        """Raise a ScopeError unless the folder is new or empty."""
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
        """Claim the folder for a new run. Of two runs that name one folder, only one gets it."""
        self.check_unused()
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            with self.locked():
                self.check_unused()
                self.write_settings(settings)
        except OSError as error:
            raise ScopeError(f"Cannot write to output_dir={self.path}: {error.strerror}.") from None

    def write_settings(self, settings: Settings) -> None:
        """Store the settings, the method's traits and the libraries' versions."""
        # Without output_dir, the file repeats the run in a new folder.
        values = settings.as_dict() | {"output_dir": None}
        text = yaml.safe_dump(values, sort_keys=False, allow_unicode=True)
        write_atomically(self.settings, text.encode())
        traits = {"format_version": FORMAT_VERSION, **settings.traits.as_dict()}
        write_json(self.traits_file, traits)
        first = self.begun_by() or scope_flwr.__version__
        upgraded = {} if first == scope_flwr.__version__ else {_BEGAN_WITH: first}
        write_json(self.path / "versions.json", _versions() | upgraded)

    def traits(self) -> Traits | None:
        """The method's stored traits. Release 0.1.0 has none, nor a run cut short as it began."""
        stored = read_mapping(self.traits_file)
        check_version(self.traits_file, stored, FORMAT_VERSION)
        try:
            return Traits.of(stored) if stored else None
        except (KeyError, TypeError) as error:
            raise ScopeError(f"{self.traits_file} is damaged: {error!r}") from None

    def stored_settings(self) -> Settings:
        """The settings that the run was done with."""
        return stored_settings(read_mapping(self.settings), self.traits())

    def begun_by(self) -> str | None:
        """The release that began this run, such as "0.2.0", or None for a new folder."""
        versions = read_mapping(self.path / "versions.json")
        return versions.get(_BEGAN_WITH, versions.get("scope-flwr"))

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Hold the folder against other processes, or raise `RunIsBusy`.

        It waits a little first, since a killed run's last processes take a moment to go.
        """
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
        """Write result.json, which marks the run as complete, and so must come last."""
        stamp = {"format_version": FORMAT_VERSION, "events": len(self.events())}
        write_json(self.result_file, stamp | result)

    def fail(self, error: Exception) -> None:
        """Note in error.txt why the run failed."""
        cause = str(error) if isinstance(error, ScopeError | OSError) else explain(error)
        self.path.mkdir(parents=True, exist_ok=True)
        write_atomically(self.path / "error.txt", f"{cause}\n".encode(errors="replace"))

    def clear_error(self) -> None:
        """Forget why the run failed, before it is tried again."""
        (self.path / "error.txt").unlink(missing_ok=True)

    def result(self) -> dict[str, Any] | None:
        """The content of result.json, or None if the run has not finished."""
        if not self.result_file.is_file():
            return None
        try:
            result = read_mapping(self.result_file)
        except ScopeError as error:
            raise self.damaged_result(str(error).partition("is damaged: ")[2].rstrip(".")) from None
        check_version(self.result_file, result, FORMAT_VERSION)
        return restated_result(result)

    def damaged_result(self, cause: str) -> ScopeError:
        """The error to raise for a result.json that is damaged for this `cause`."""
        advice = f"Remove it, and `scope-flwr resume {self.path}` writes it again."
        return ScopeError(f"{self.result_file} is damaged: {cause}. {advice}")

    def has_whole_models(self) -> bool:
        """Whether its model, and that of each simulated site, can be read."""
        sites = map(RunFolder, self.path.glob("sites/*/"))
        return all(folder.has_whole_model() for folder in (self, *sites))

    def has_whole_model(self) -> bool:
        """Whether its model's file is there and matches its checksum."""
        try:
            return bool(model_file.load_model(self.model))
        except ScopeError:
            return False

    def error(self) -> str | None:
        """Why the run failed, or None if it has not."""
        path = self.path / "error.txt"
        return path.read_text(encoding="utf-8").strip() if path.is_file() else None

    def sites_without_model(self) -> list[str]:
        """The sites that missed the closing exchange, which gives each its model."""
        events = self.events()
        resumed = max((n for n, one in enumerate(events) if one["event"] == "resumed"), default=0)
        gaps = [event for event in events[resumed:] if event["event"] == "left_out"]
        return [site for gap in gaps if gap["exchange"] == wire.FINISH for site in gap["causes"]]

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
        """The folder of the simulated site that has this place among the run's sites."""
        return self.path / "sites" / f"{index}-{re.sub(r'[^A-Za-z0-9_-]', '_', name)[:60]}"

    def events(self) -> list[dict[str, Any]]:
        """The lines of metrics.jsonl, less one that is still being written."""
        text = self.metrics.read_bytes() if self.metrics.is_file() else b""
        try:
            events = [json.loads(line) for line in text.split(b"\n")[:-1]]
            if all({"event", "round"} <= event.keys() for event in events):
                return events
        except (ValueError, AttributeError):
            pass
        raise self._damaged_history("a line of it is no event")

    def check_history(self, least_bytes: int = 0) -> None:
        """Refuse a metrics.jsonl that is shorter than the result, or a checkpoint, says."""
        if not self.metrics.is_file():
            return
        events, result, text = self.events(), self.result(), self.metrics.read_bytes()
        cut = result and (len(events) < result.get("events", 0) or text[-1:] not in b"\n")
        if cut or len(text) < least_bytes:
            raise self._damaged_history("it has been cut short")

    def _damaged_history(self, cause: str) -> ScopeError:
        advice = "Restore it, or remove it to do without the run's history."
        return ScopeError(f"{self.metrics} is damaged: {cause}. {advice}")


def _versions() -> dict[str, str]:
    ours = {"scope-flwr": scope_flwr.__version__, "python": platform.python_version()}
    return ours | {name: metadata.version(name) for name in _LIBRARIES}
