"""A site's node config: all that says where its node reads and writes, and what it consents to."""

import dataclasses
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from scope_flwr.config.groups.machine import SITE_NAME
from scope_flwr.errors import ScopeError, suggest

_FLOWERS_KEYS = ("partition-id", "num-partitions")


@dataclasses.dataclass(frozen=True)
class NodeConfig:
    name: str
    data: str
    state: str
    device: str = "auto"
    model: str = ""
    release_private_trunk: bool = False

    @classmethod
    def of(cls, given: Mapping[str, Any], base: Path) -> "NodeConfig":
        """Relative paths start from `base`."""
        fields = {field.name: field for field in dataclasses.fields(cls)}
        values = {k.replace("-", "_"): v for k, v in given.items() if k not in _FLOWERS_KEYS}
        for key, value in values.items():
            if key not in fields:
                raise ScopeError(f"A node config has no key '{key}'. {suggest(key, fields)}")
            if type(value) is not fields[key].type:
                kind = "text in quotes" if fields[key].type is str else "true or false, unquoted"
                raise ScopeError(f"The node config's {key} must be {kind}.")
        for key in ("name", "data", "state"):
            if not values.get(key):
                raise ScopeError(f"The node config needs {key}.")
        if not SITE_NAME.fullmatch(values["name"]):
            raise ScopeError("The node config's name may hold letters, digits, - and _.")
        if values.get("device", "auto") not in ("auto", "cpu", "cuda"):
            raise ScopeError("The node config's device must be auto, cpu or cuda.")
        for key in ("data", "state", "model"):
            if values.get(key):
                values[key] = str((base / Path(values[key]).expanduser()).absolute())
        return cls(**values)

    @classmethod
    def read(cls, file: Path, overrides: Mapping[str, Any]) -> "NodeConfig":
        try:
            given = tomllib.loads(file.read_text(encoding="utf-8-sig"))
        except (OSError, ValueError) as error:
            raise ScopeError(f"Cannot read {file}: {error}") from None
        return cls.of(given | dict(overrides), file.parent)
