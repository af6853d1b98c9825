"""A method, as its YAML file describes it. docs/adding-a-method.md explains the keys."""

import dataclasses
import io
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple

import pydantic
import yaml
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from scope_flwr.config.declaration import Setting
from scope_flwr.config.groups import keys_of
from scope_flwr.config.groups.run import VIT
from scope_flwr.errors import ScopeError, suggest

LARGEST_FILE = 100_000  # bytes

_TYPES: dict[str, type] = {"int": int, "float": float, "bool": bool, "str": str}
_Networks = list[Literal["vit_adapters", "cnn", "resnet", "focalnet"]]
_Protocols = list[Literal["unseen", "per_site", "unlabelled"]]


class _Strict(pydantic.BaseModel, extra="forbid", defer_build=True):
    pass


class _Declaration(_Strict):
    default: bool | int | float | str | None
    help: str = ""
    type: Literal["int", "float", "bool", "str"] | None = None
    choices: list[str] = []
    at_least: float | None = None
    above: float | None = None
    at_most: float | None = None
    may_change: bool = False


class _Variant(_Strict):
    """The keys that `on_vit` may set."""

    strategy: str = pydantic.Field("", pattern=r"^\S.*:[\w.]+$")
    client: str = pydantic.Field("", pattern=r"^\S.*:[\w.]+$")
    model: Literal["network", "adapters"] = "network"
    reads: list[str] = []


class MethodFile(_Variant):
    """The keys of one method's YAML file, before those of the file that it extends are added."""

    extends: str | None = None
    version: int = 1
    on_vit: _Variant | None = None
    networks: _Networks = pydantic.Field([], min_length=1)
    protocols: _Protocols = pydantic.Field([], min_length=1)
    private: Literal["all", "normalisation", "last_layer", "projections", "trunk"] | None = None
    head: Literal["mlp", "paired"] | None = None
    pooled: bool = False
    graphs: bool = False
    fixed: dict[str, Any] = {}
    defaults: dict[str, Any] = {}
    settings: dict[str, _Declaration] = {}
    recipe_of: str = ""
    recipes: dict[Literal["tuned", "paper"], dict[str, Any]] = {}

    @classmethod
    def read(cls, path: Path) -> "MethodFile":
        """Read and check a method's file. A mistake in it raises a ScopeError that names it."""
        try:
            if path.stat().st_size > LARGEST_FILE:
                raise ScopeError(f"{path} is no method file: it has over {LARGEST_FILE:,} bytes.")
            content = OmegaConf.load(io.BytesIO(path.read_bytes()))
            return cls.model_validate(OmegaConf.to_container(content))
        except OSError as error:
            cause = error.strerror or "it must hold `key: value` lines"
            raise ScopeError(f"Cannot read the method file {path}: {cause}.") from None
        except yaml.reader.ReaderError:
            raise ScopeError(f"{path} cannot be read as text. Save it as UTF-8.") from None
        except (yaml.YAMLError, OmegaConfBaseException, RecursionError) as error:
            raise ScopeError(f"{path} is not valid YAML: {error}") from None
        except pydantic.ValidationError as error:
            raise ScopeError(f"{path}: {_complaint(error.errors()[0])}") from None

    def declared(self) -> dict[str, Setting]:
        """The settings that this file declares, by their names."""
        settings = {}
        for name, declaration in self.settings.items():
            if declaration.default is None and not declaration.type:
                raise ScopeError(f"{name} has no default to tell its type: add `type:`.")
            kind = _TYPES[declaration.type] if declaration.type else type(declaration.default)
            if declaration.choices and kind is not str:
                raise ScopeError(f"{name} has `choices`, which are for text.")
            rules = declaration.model_dump(exclude={"type"})
            rules["choices"] = tuple(declaration.choices)
            settings[name] = Setting(name, kind, declaration.default is None, **rules)
            settings[name].check(settings[name].convert(declaration.default))
        return settings


def _complaint(error: Mapping[str, Any]) -> str:
    place = [str(part) for part in error["loc"]]
    if not place:
        return "it must hold `key: value` lines."
    if error["type"] == "extra_forbidden":
        owner: Any = {"settings": _Declaration, "on_vit": _Variant}.get(place[0], MethodFile)
        return f"there is no key '{place[-1]}'. {suggest(place[-1], owner.model_fields)}"
    if place[0] == "settings" and error["type"] in ("model_type", "missing"):
        return f"declare a setting as `{place[1]}: {{default: 0.1, help: What it does}}`."
    if error["type"] == "string_pattern_mismatch":
        return f"{'.'.join(place)} must be written as module:Class."
    return f"{'.'.join(place)}: {error['msg']}."


class Component(NamedTuple):
    """A class, named as module:Class in the file that lies in `folder`."""

    name: str
    folder: Path


@dataclass(frozen=True)
class Traits:
    """All that prediction and reports need of a method. Runs store it, and so outlive its files."""

    name: str
    model: str  # "adapters" for SCOPE's own model and names, or else "network"
    head: str | None
    reads: frozenset[str]

    def as_dict(self) -> dict[str, Any]:
        """The traits as JSON values, for method.json and a model's header."""
        return vars(self) | {"reads": sorted(self.reads)}

    @classmethod
    def of(cls, stored: Mapping[str, Any]) -> "Traits":
        """The traits that `as_dict` stored."""
        return cls(stored["name"], stored["model"], stored["head"], frozenset(stored["reads"]))


@dataclass(frozen=True)
class Method:
    """A method's file, laid over those that it extends."""

    reference: str = ""  # what `method=` holds: a name, or a file's absolute path
    files: tuple[Path, ...] = ()  # its own first
    versions: tuple[int, ...] = ()
    strategy: Component | None = None
    client: Component | None = None
    model: str = "network"
    networks: list[str] = field(default_factory=list)
    protocols: list[str] = field(default_factory=list)
    private: str | None = None
    head: str | None = None
    pooled: bool = False
    graphs: bool = False
    fixed: dict[str, Any] = field(default_factory=dict)
    defaults: dict[str, Any] = field(default_factory=dict)
    settings: dict[str, Setting] = field(default_factory=dict)
    reads: frozenset[str] = frozenset()
    recipe_of: str = "scope"
    recipes: dict[str, dict[str, Any]] = field(default_factory=dict)
    on_vit: dict[str, Any] = field(default_factory=dict)

    @property
    def name(self) -> str:
        """What tables call the method. A file goes by its name without the ending."""
        return Path(self.reference).stem if self.is_file else self.reference

    @property
    def is_file(self) -> bool:
        """Whether it was named by a file's path, and not as one of ours or an installed one."""
        return Path(self.reference).is_absolute()

    def on(self, network: str) -> "Method":
        """The method as it runs on this network. On the ViT, its `on_vit` keys apply."""
        if network != VIT:
            return self
        reads = self.reads | self.on_vit.get("reads", frozenset())
        return dataclasses.replace(self, **self.on_vit | {"reads": reads})

    def extended(self, content: MethodFile, path: Path, reference: str) -> "Method":
        """This method with `content`, that of the file at `path`, laid over it."""
        changes, declared = _changes(content, path), content.declared()
        # A file's own classes hold on the ViT too.
        kept = {k: v for k, v in self.on_vit.items() if k == "reads" or k not in changes}
        if "on_vit" in changes:
            changes["on_vit"] = kept | _changes(content.on_vit, path) if content.on_vit else {}
        else:
            changes["on_vit"] = kept
        if content.client or (content.on_vit and content.on_vit.client):
            changes["graphs"] = (
                content.graphs
            )  # only its author knows whether a graph can replay it
        if content.recipe_of == path.stem or (content.recipes and not content.recipe_of):
            changes["recipe_of"] = reference
        changes |= {
            "reference": reference,
            "files": (path, *self.files),
            "versions": (content.version, *self.versions),
            "fixed": self.fixed | content.fixed,
            "defaults": self.defaults | content.defaults,
            "settings": self.settings | declared,
            "reads": self.reads | changes.get("reads", frozenset()) | frozenset(declared),
        }
        return dataclasses.replace(self, **changes)


def _changes(content: _Variant, path: Path) -> dict[str, Any]:
    changes = {
        key: getattr(content, key) for key in content.model_fields_set - {"extends", "version"}
    }
    for key in changes.keys() & {"strategy", "client"}:
        changes[key] = Component(changes[key], path.parent)
    return changes | ({"reads": keys_of(content.reads)} if content.reads else {})
