"""The settings that can name a user's own code, and how that code is found and built.

Such a setting holds one of our names, `FILE.py:name`, `module:name`, or the name of an installed
entry point. If it names a dataclass, each field becomes a setting of the run.
"""

import dataclasses
import functools
import pkgutil
import runpy
import sys
import typing
from collections.abc import Container, Mapping
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Any

from scope_flwr.config.declaration import Setting
from scope_flwr.config.library import conf, is_method_file
from scope_flwr.config.user_code import code_digest, source_of
from scope_flwr.errors import ScopeError, SharedError, explain, suggest

_RULES = ("help", "choices", "at_least", "above", "at_most")


@dataclass(frozen=True)
class Seam:
    """One kind of component that a user can supply.

    Attributes:
        key: The setting that names it.
        entry_points: The group in which a package installs one.
        ours: The names of those that come with the package.
    """

    key: str
    entry_points: str
    ours: tuple[str, ...] = ()

    def is_outside(self, reference: str | None) -> bool:
        """Whether this value of the setting names a user's code."""
        return reference is not None and reference not in self.ours

    def built(self, settings: Any) -> Any:
        """The user's component for these settings, or None if they name one of ours.

        A class is called with its own settings. Anything else, such as a function, is as it is.
        """
        if not self.is_outside(reference := getattr(settings, self.key)):
            return None
        component = self.imported(reference)
        if not isinstance(component, type):
            return component
        try:
            return component(**{key: getattr(settings, key) for key in _own_settings(component)})
        except Exception as error:  # A user's class can raise anything.
            raise SharedError(
                f"{self.key}={reference} cannot be built. {explain(error)}"
            ) from error

    def imported(self, reference: str) -> Any:
        """The object that `reference` names. A file is run again once it has been edited."""
        if ":" not in reference:
            installed = metadata.entry_points(group=self.entry_points).names
            if reference not in installed:
                hint = suggest(reference, known) if (known := [*self.ours, *installed]) else ""
                raise SharedError(
                    f"{self.key}={reference} is not known. {hint}".rstrip()
                    + " One of your own is named as FILE.py:name."
                )
        try:
            return _imported(self.entry_points, reference, code_digest(file_of(reference)))
        except Exception as error:  # A user's module can raise anything as it is imported.
            raise SharedError(
                f"{self.key}={reference} cannot be imported. {explain(error)}"
            ) from error


AUGMENTATIONS = Seam("augment", "scope_flwr.augmentations", tuple(conf("augment")))
PARTS = Seam("adapter", "scope_flwr.parts", ("experts", "lora", "norms"))
BACKBONES = Seam("backbone", "scope_flwr.backbones")
AGGREGATORS = Seam("aggregator", "scope_flwr.aggregators", ("mean", "median", "trimmed_mean"))
ADAPTATIONS = Seam("adaptation", "scope_flwr.adaptations")
SEAMS = (AUGMENTATIONS, PARTS, BACKBONES, AGGREGATORS, ADAPTATIONS)


def file_of(reference: str) -> Path | None:
    """The file in `FILE.py:name`, or None for any other kind of reference."""
    file = reference.rpartition(":")[0]
    return Path(file).expanduser().absolute() if file.endswith(".py") else None


def declared_by(given: Mapping[str, Any], taken: Container[str]) -> dict[str, Setting]:
    """The settings of the user's components that `given` names. None may have a `taken` name."""
    declared: dict[str, Setting] = {}
    for seam, reference in _outside(given):
        if ":" in reference and str(given.get("sites") or "").lower() not in ("", "none", "null"):
            # Importing what a coordinator names would let it run any code at a site.
            raise ScopeError(
                f"{seam.key}={reference} names code, and a deployed site runs only what it has "
                f"installed. Install it on every machine as an entry point in {seam.entry_points}, "
                "and give that name."
            )
        for key, setting in _own_settings(seam.imported(reference)).items():
            if key in taken or key in declared:
                raise ScopeError(
                    f"{seam.key}={reference} has a field '{key}', and a setting has that name "
                    "already. Give the field another."
                )
            declared[key] = setting
    return declared


def with_absolute_files(values: Mapping[str, Any]) -> dict[str, str]:
    """Each `FILE.py:name` with its whole path, since Flower's apps work in another folder."""
    files = ((seam, reference, file_of(reference)) for seam, reference in _outside(values))
    return {seam.key: f"{file}:{name.rpartition(':')[2]}" for seam, name, file in files if file}


def code_named_by(values: Mapping[str, Any]) -> list[str]:
    """The settings in `values` that name code by its file or module. Nothing is imported."""
    methods = [key for key in ("method", "recipe_of") if is_method_file(str(values.get(key)))]
    return methods + [seam.key for seam, reference in _outside(values) if ":" in reference]


def digests(values: Mapping[str, Any]) -> dict[str, str]:
    """A digest of each user's component's code, by its setting, so that a study notices an edit."""
    return {
        seam.key: code_digest(file_of(reference) or source_of(seam.imported(reference)))
        for seam, reference in _outside(values)
    }


def _outside(values: Mapping[str, Any]) -> list[tuple[Seam, str]]:
    named = ((seam, values.get(seam.key)) for seam in SEAMS)
    return [
        (seam, reference)
        for seam, reference in named
        if isinstance(reference, str)
        and seam.is_outside(reference)
        and reference.lower() not in ("", "none", "null", "~")
    ]


def _own_settings(component: Any) -> dict[str, Setting]:
    """A dataclass's fields. Their `metadata` may give help and limits, as a method's file does."""
    if not (isinstance(component, type) and dataclasses.is_dataclass(component)):
        return {}
    declared = {}
    for field in dataclasses.fields(component):
        if not field.init:
            continue
        # An annotation is text under `from __future__ import annotations`.
        stated = (typing.get_args(field.type) or (field.type,))[0]
        kind = stated if stated in (int, float, bool, str) else type(field.default)
        if kind not in (int, float, bool, str) or field.default is dataclasses.MISSING:
            raise ScopeError(
                f"{component.__name__}.{field.name} is a setting, so it needs a default, and must "
                "be an int, a float, a bool or a str."
            )
        rules: dict[str, Any] = {"help": ""}
        rules |= {key: field.metadata[key] for key in _RULES if key in field.metadata}
        is_optional = field.default is None
        declared[field.name] = Setting(field.name, kind, is_optional, field.default, **rules)
    return declared


@functools.lru_cache(maxsize=16)
def _imported(entry_points: str, reference: str, digest: str) -> Any:
    if file := file_of(reference):
        if str(file.parent) not in sys.path:  # The file may import those beside it.
            sys.path.append(str(file.parent))
        names, name = runpy.run_path(str(file)), reference.rpartition(":")[2]
        if name not in names:
            raise AttributeError(f"{file.name} has no '{name}'")
        return names[name]
    if ":" in reference:
        return pkgutil.resolve_name(reference)
    return metadata.entry_points(group=entry_points)[reference].load()
