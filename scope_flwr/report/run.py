"""Read a run folder, finished or not."""

import json
import os
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import yaml

from scope_flwr.config.library import method_on, names
from scope_flwr.config.schema import VIT
from scope_flwr.errors import ScopeError
from scope_flwr.report.scores import Predictions
from scope_flwr.runs.folder import FORMAT_VERSION, RunFolder
from scope_flwr.runs.held_out_file import HeldOut, load_held_out


@dataclass(frozen=True)
class Run:
    folder: RunFolder
    settings: dict[str, Any]
    versions: dict[str, str]
    result: dict[str, Any]  # empty unless the run finished
    events: list[dict[str, Any]]
    error: str | None

    def fact(self, key: str) -> Any:
        """What the result says, or else what the settings asked for."""
        return self.result.get(key, self.settings.get(key))

    @property
    def method(self) -> str:
        return self.fact("method") or "unknown method"

    @property
    def at_home(self) -> bool:
        """Whether the sites were scored on their own test images, and no domain was held out."""
        return self.fact("protocol") in ("per_site", "unlabelled")

    @property
    def has_experts(self) -> bool:
        """Whether SCOPE's own strategy ran, with some or none of its parts."""
        if self.method not in names("methods"):
            return True
        return method_on(self.method, self.settings.get("network", VIT))["model"] == "adapters"

    @property
    def classes(self) -> list[str]:
        return self.result.get("classes", [])

    @property
    def rounds(self) -> list[dict[str, Any]]:
        return [event for event in self.events if event["event"] == "train"]

    @property
    def shown_round(self) -> dict[str, Any]:
        """The training event of the selected round, or else of the last one."""
        selected = [e for e in self.rounds if e["round"] == self.result.get("selected_round")]
        return (selected or self.rounds or [{}])[-1]

    def curve(self, kind: str, field: str = "accuracy") -> dict[int, float]:
        return {e["round"]: e[field] for e in self.events if e["event"] == kind and field in e}

    @cached_property
    def held_out(self) -> HeldOut | None:
        """Read when first needed, for a study draws only some of its runs."""
        path = self.folder.held_out
        return load_held_out(path) if self.result and path.is_file() else None

    @property
    def predictions(self) -> Predictions | None:
        held_out = self.held_out
        if held_out is None or not np.isfinite(held_out.probabilities).all():
            return None
        return Predictions(self.classes, held_out.labels, held_out.probabilities)


def is_run(path: Path) -> bool:
    names = ("settings.yaml", "result.json", "metrics.jsonl", "error.txt")
    return any((path / name).is_file() for name in names)


def read_run(path: str | os.PathLike[str]) -> Run:
    folder = RunFolder(Path(path))
    if not is_run(folder.path):
        raise ScopeError(f"{path} is not a run folder: it has no settings.yaml or result.json.")
    try:
        events = folder.events()
    except ValueError as error:
        raise ScopeError(f"{folder.metrics} is damaged: {error}") from None
    result = read_mapping(folder.path / "result.json")
    check_version(folder.path / "result.json", result, FORMAT_VERSION)
    settings = read_mapping(folder.path / "settings.yaml")
    versions = read_mapping(folder.path / "versions.json")
    return Run(folder, settings, versions, result, events, folder.error())


def read_mapping(path: Path) -> dict[str, Any]:
    """A JSON or YAML file's keys and values, or none if there is no such file."""
    if not path.is_file():
        return {}
    try:
        parse = json.loads if path.suffix == ".json" else yaml.safe_load
        content = parse(path.read_bytes())
    except (ValueError, yaml.YAMLError) as error:
        raise ScopeError(f"{path} is damaged: {error}") from None
    if not isinstance(content, dict):
        raise ScopeError(f"{path} is damaged: it holds no keys and values.")
    return content


def check_version(path: Path, content: dict[str, Any], newest: int) -> None:
    if content.get("format_version", newest) > newest:
        raise ScopeError(
            f"{path} has format version {content['format_version']}, and this release reads up "
            f"to {newest}. Upgrade scope-flwr."
        )
