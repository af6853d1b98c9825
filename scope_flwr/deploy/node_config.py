"""A site's node config: where its node reads and writes, and its policy. No run changes either."""

import re
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

import pydantic
from pydantic import Field

from scope_flwr.config import find_method
from scope_flwr.config.groups.machine import SITE_NAME
from scope_flwr.data.options import KEYS as FORM_KEYS
from scope_flwr.data.options import ReadingOptions
from scope_flwr.errors import ScopeError, suggest

_FLOWERS_KEYS = ("partition-id", "num-partitions")
_TEXT = "text in quotes"
_SWITCH = "true or false, unquoted"
_NAMES = 'a list of names, as in ["a", "b"]'


class NodeConfig(
    pydantic.BaseModel,
    frozen=True,
    strict=True,
    extra="forbid",
    allow_inf_nan=False,
    defer_build=True,
):
    """The keys of node.toml, which docs/deployment.md and docs/security.md explain.

    Each field's description is what an error message says that the key must be.
    """

    name: str = Field(pattern=f"^{SITE_NAME.pattern}$", description="letters, digits, - and _")
    data: str = Field(description=_TEXT)
    state: str = Field(description=_TEXT)
    device: Literal["auto", "cpu", "cuda"] = Field("auto", description="auto, cpu or cuda")
    model: str = Field("", description=_TEXT)
    group_pattern: str = Field("", description=_TEXT)
    path_column: str = Field("", description=_TEXT)
    label_column: str = Field("", description=_TEXT)
    domain_column: str = Field("", description=_TEXT)
    group_column: str = Field("", description=_TEXT)
    split_column: str = Field("", description=_TEXT)
    scan_column: str = Field("", description=_TEXT)
    mask_column: str = Field("", description=_TEXT)
    blank_means: str = Field("", description=_TEXT)
    uncertain_means: str = Field("", description=_TEXT)
    mask_source: str = Field("", description=_TEXT)
    mask_values: str = Field("", description=_TEXT)
    mask_orientation: str = Field("", description=_TEXT)
    raters: str = Field("", description=_TEXT)
    mask_overlap: str = Field("", description=_TEXT)
    mask_boxes: str = Field("", description=_TEXT)
    unlisted_images: str = Field("", description=_TEXT)
    run_lengths: str = Field("", description=_TEXT)
    mask_classes: str = Field("", description=_TEXT)
    ignore_value: int | str = Field("", description="a number, or text in quotes")
    layout: str = Field("", description=_TEXT)
    merge_spellings: bool = Field(True, description=_SWITCH)
    data_dir: str = Field("", description=_TEXT)
    test_data: str = Field("", description=_TEXT)

    allow_methods: list[str] | None = Field(None, description=_NAMES)
    allow_models: list[str] | None = Field(None, description=_NAMES)
    require_secure_aggregation: bool = Field(True, description=_SWITCH)
    privacy_budget: float | None = Field(None, gt=0, description="a number above 0")
    privacy_delta: float = Field(1e-5, ge=1e-10, le=0.01, description="from 1e-10 to 0.01")
    min_class_images: int = Field(1, ge=1, description="a whole number from 1")
    report_small_classes: bool = Field(False, description=_SWITCH)
    release_private_trunk: bool = Field(False, description=_SWITCH)
    allow_evaluation: bool | None = Field(None, description=_SWITCH)
    share_scores: bool | None = Field(None, description=_SWITCH)

    @classmethod
    def of(cls, given: Mapping[str, Any], base: Path) -> "NodeConfig":
        """Check `given`, whose relative paths start from `base`.

        An error names keys and never values, because it may reach the coordinator.
        """
        values = {k.replace("-", "_"): v for k, v in given.items() if k not in _FLOWERS_KEYS}
        for key in values.keys() - cls.model_fields.keys():
            raise ScopeError(f"A node config has no key '{key}'. {suggest(key, cls.model_fields)}")
        for key in ("name", "data", "state"):
            if not values.get(key):
                raise ScopeError(f"The node config needs {key}.")
        try:
            config = cls.model_validate(values)
        except pydantic.ValidationError as error:
            key = str(error.errors()[0]["loc"][0])
            raise ScopeError(
                f"The node config's {key} must be {cls.model_fields[key].description}."
            ) from None
        places = {
            key: getattr(config, key)
            for key in ("data", "data_dir", "test_data", "mask_classes", "state", "model")
        }
        absolute = {
            k: str((base / Path(v).expanduser()).absolute()) for k, v in places.items() if v
        }
        return config.model_copy(update=absolute)

    @classmethod
    def read(cls, file: Path, overrides: Mapping[str, Any]) -> "NodeConfig":
        """Read a node.toml, with `overrides` from the command line laid over it."""
        try:
            given = tomllib.loads(file.read_text(encoding="utf-8-sig"))
        except (OSError, ValueError) as error:
            raise ScopeError(f"Cannot read {file}: {error}") from None
        return cls.of(given | dict(overrides), file.parent)

    @property
    def evaluates(self) -> bool:
        """Whether it answers `deploy evaluate`. With a budget it must opt in: scores lack noise."""
        stated = self.allow_evaluation
        return self.privacy_budget is None if stated is None else stated

    @property
    def shares_scores(self) -> bool:
        """Whether its own counts from an evaluation may leave outside a secure sum."""
        stated = self.share_scores
        return not self.require_secure_aggregation if stated is None else stated

    @property
    def form(self) -> ReadingOptions:
        """The options with which its images are read."""
        stated = {key: getattr(self, key) for key in FORM_KEYS if key in type(self).model_fields}
        return ReadingOptions.given({key: value for key, value in stated.items() if value != ""})

    def check_names(self) -> None:
        """Raise a ScopeError now for mistakes that would otherwise show only when a run begins."""
        try:
            _ = self.form
        except ScopeError as error:
            raise ScopeError(f"In the node config: {error}") from None
        if self.model and not Path(self.model).exists():
            raise ScopeError(f"The node config's model, {self.model}, does not exist.")
        try:
            re.compile(self.group_pattern)
        except re.error as error:
            raise ScopeError(f"The node config's group_pattern is faulty: {error}.") from None
        for name in self.allow_methods or ():
            try:
                find_method(name)
            except ScopeError as error:
                raise ScopeError(f"In the node config's allow_methods: {error}") from None
