"""What the user has said about a data set's files."""

import dataclasses
import difflib
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from scope_flwr.config import Settings
from scope_flwr.config.groups import SHARED
from scope_flwr.config.groups.data import PIXEL_RULE
from scope_flwr.config.groups.reading import AUTO
from scope_flwr.config.groups.run import CLASSIFICATION
from scope_flwr.data.earlier_reading import Rules, rules_for
from scope_flwr.errors import ScopeError
from scope_flwr.migrations import STORED_ONLY


@dataclass(frozen=True)
class ReadingOptions:
    """The settings that say how to read a data set. Each field is the setting of that name."""

    task: str = CLASSIFICATION
    data_dir: str | None = None
    group_pattern: str | None = None
    path_column: str = AUTO
    label_column: str = AUTO
    domain_column: str = AUTO
    group_column: str = AUTO
    split_column: str = AUTO
    scan_column: str = AUTO
    blank_means: str = AUTO
    uncertain_means: str = AUTO
    mask_source: str = AUTO
    mask_values: str = AUTO
    mask_orientation: str = AUTO
    raters: str = AUTO
    mask_overlap: str = AUTO
    mask_boxes: str = AUTO
    unlisted_images: str = AUTO
    run_lengths: str = AUTO
    mask_column: str = AUTO
    mask_classes: str | None = None
    ignore_value: str = AUTO
    layout: str | None = None
    merge_spellings: bool = True
    dataset_config: str | None = None
    dataset_revision: str | None = None
    label_checks: bool = True
    data_reading: str = "own"
    window: str = AUTO
    channels: str = AUTO
    check_contrast: bool = True
    pixel_rule: int = PIXEL_RULE
    views: int | None = None

    @classmethod
    def of(cls, settings: Settings) -> "ReadingOptions":
        """Take the options from a run's settings."""
        return cls(**{key: getattr(settings, key) for key in _ALL_KEYS})

    @classmethod
    def given(cls, values: Mapping[str, Any]) -> "ReadingOptions":
        """Convert and check options that a user has typed, for a command that has no run."""
        for key in values.keys() - _ALL_KEYS:
            near = difflib.get_close_matches(key.lower(), set(_ALL_KEYS) - STORED_ONLY, n=1)
            advice = f"Did you mean '{near[0]}'?" if near else "docs/data.md describes them."
            raise ScopeError(f"There is no setting '{key}' for reading. {advice}")
        converted = {key: SHARED[key].convert(value) for key, value in values.items()}
        for key, value in converted.items():
            SHARED[key].check(value)
        return cls(**converted)

    def column(self, role: str) -> str:
        """Return the setting for a role's column, such as `label_column` for "label"."""
        return str(getattr(self, f"{role}_column"))

    @property
    def levels(self) -> list[str]:
        """The levels of `layout`, such as ["class", "group"]. It is empty without that setting."""
        return self.layout.rstrip("/").split("/") if self.layout else []

    @property
    def reads_scans(self) -> bool:
        """Whether files may be read as scans. A stored run of an earlier release has none."""
        return self.pixel_rule == PIXEL_RULE and self.views != 0

    @property
    def states_scans(self) -> bool:
        """Whether the user has said that the data holds scans."""
        return bool(self.views) or "scan" in self.levels or self.scan_column not in (AUTO, "none")

    @property
    def data_folder(self) -> Path | None:
        """The setting `data_dir` as a path."""
        return Path(self.data_dir).expanduser() if self.data_dir else None

    @property
    def rules(self) -> Rules:
        """Today's rules for reading, or those of the release that stored this run."""
        return rules_for(self.data_reading, self.label_checks, self.pixel_rule)


_ALL_KEYS = tuple(field.name for field in dataclasses.fields(ReadingOptions))
# A model keeps the settings about pixels, and a study may sweep them.
_PIXEL_KEYS = ("window", "channels", "check_contrast", "pixel_rule", "views")
KEYS = tuple(key for key in _ALL_KEYS if key not in _PIXEL_KEYS)
DEFAULT_OPTIONS = ReadingOptions()


def paths_and_options(words: Sequence[str | Path]) -> tuple[list[Path], ReadingOptions]:
    """Sort a command's arguments into paths and options.

    A word such as `layout=class/group` is an option, unless a file has that name.
    """
    paths, values = [], {}
    for word in map(str, words):
        key, equals, value = word.partition("=")
        if equals and key.isidentifier() and not Path(word[:255]).exists():
            values[key] = value
        else:
            paths.append(Path(word))
    return paths, ReadingOptions.given(values)


def as_setting(key: str, value: str) -> str:
    """Return `key=value`, quoted so that it can be typed into a shell."""
    return f"{key}={shlex.quote(value)}"
