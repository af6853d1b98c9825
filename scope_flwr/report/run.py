"""Read a run folder, finished or not."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from scope_flwr.config import Settings, stored_settings
from scope_flwr.config.unread import unread_settings
from scope_flwr.errors import ScopeError
from scope_flwr.files import PathLike, read_mapping
from scope_flwr.metrics.predictions import Predictions
from scope_flwr.migrations import STORED_ONLY
from scope_flwr.store.folder import RunFolder
from scope_flwr.store.held_out_file import HeldOut, load_held_out
from scope_flwr.tasks import TASKS


@dataclass(frozen=True)
class StoredRun:
    """What a run's folder holds, finished or not. `read_run` gives one."""

    folder: RunFolder
    settings: dict[str, Any]
    versions: dict[str, str]
    result: dict[str, Any]  # empty unless the run finished
    events: list[dict[str, Any]]
    error: str | None
    row: str = ""  # the name of its row, if it was read as part of a study

    def fact(self, key: str) -> Any:
        """The value of `key` in the result, or else in the settings."""
        return self.result.get(key, self.settings.get(key))

    @property
    def method(self) -> str:
        """The method's name."""
        name = self.fact("method") or "unknown method"
        return Path(name).stem if Path(name).is_absolute() else name

    @property
    def at_home(self) -> bool:
        """Whether the sites were scored on their own test images, and no domain was held out."""
        return self.fact("protocol") in ("per_site", "unlabelled")

    @property
    def test_images(self) -> str:
        """Which images its test scores are of, in words that can be a figure's title."""
        if self.at_home:
            return "The sites' own test images"
        return f"Held-out domain: {self.fact('test_domain')}"

    @property
    def validation_images(self) -> str:
        """Which images chose its round, in words."""
        return "validation at the sites" if self.at_home else "source validation"

    @property
    def has_experts(self) -> bool:
        """Whether it has SCOPE's model, with some or none of SCOPE's parts."""
        stored = self._stored
        return stored is None or (stored.traits.model, stored.adapter) == ("adapters", "experts")

    @property
    def adapts(self) -> bool:
        """Whether its model adapts to a whole site's images."""
        return self._stored is not None and self._stored.adapts

    @property
    def settings_read(self) -> dict[str, Any]:
        """Its settings, less those that nothing in it read."""
        unread = unread_settings(self.settings, self._stored) if self._stored else []
        return {k: v for k, v in self.settings.items() if k not in (*unread, *STORED_ONLY)}

    @cached_property
    def _stored(self) -> Settings | None:
        try:
            return stored_settings(self.settings, self.folder.traits())
        except ScopeError:  # of the first release, by a method that is no longer there
            return None

    @property
    def classes(self) -> list[str]:
        """The class names, or none if the run has not finished."""
        return self.result.get("classes", [])

    @property
    def rounds(self) -> list[dict[str, Any]]:
        """The `train` event of each round."""
        return [event for event in self.events if event["event"] == "train"]

    @property
    def shown_round(self) -> dict[str, Any]:
        """The training event of the selected round, or else of the last one."""
        selected = [e for e in self.rounds if e["round"] == self.result.get("selected_round")]
        return (selected or self.rounds or [{}])[-1]

    @property
    def validated_by(self) -> str:
        """The name of the score by which the run's task is validated."""
        return TASKS[self.fact("task") or "classification"].validated_by

    def curve(self, kind: str, field: str = "") -> dict[int, float]:
        """By round, a `field` of the events of this `kind`. The default is the validation score."""
        field = field or self.validated_by
        return {e["round"]: e[field] for e in self.events if e["event"] == kind and field in e}

    @cached_property
    def held_out(self) -> HeldOut | None:
        """The stored test answers and features, if any. They are read when first needed."""
        path = self.folder.held_out
        return load_held_out(path) if self.result and path.is_file() else None

    @property
    def predictions(self) -> Predictions | None:
        """The test predictions, or None if there are none or they are not finite."""
        held_out = self.held_out
        if held_out is None or not np.isfinite(held_out.probabilities).all():
            return None
        return Predictions(self.classes, held_out.labels, held_out.probabilities)


def is_run(path: Path) -> bool:
    """Whether this folder holds any of a run's files."""
    names = ("settings.yaml", "result.json", "metrics.jsonl", "error.txt")
    return any((path / name).is_file() for name in names)


def read_run(path: PathLike) -> StoredRun:
    """Read a run's folder, for the functions in `figures`. No code that it names is run."""
    folder = RunFolder(Path(path))
    if not is_run(folder.path):
        raise ScopeError(f"{path} is not a run folder: it has no settings.yaml or result.json.")
    result, events = folder.result() or {}, folder.events()
    folder.check_history()
    settings = read_mapping(folder.path / "settings.yaml")
    versions = read_mapping(folder.path / "versions.json")
    return StoredRun(folder, settings, versions, result, events, folder.error())
