"""What is said once about a setting: its type, default, allowed values and meaning."""

import dataclasses
import functools
import os
import re
import typing
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Literal

import pydantic
from omegaconf import BooleanNode, FloatNode, IntegerNode, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from scope_flwr.errors import ScopeError, suggest

BY_RECIPE = object()  # in place of a default: each file in conf/recipes gives one

_EMPTY = ("", "none", "null", "~")
_NODES: dict[type, Any] = {int: IntegerNode, float: FloatNode, bool: BooleanNode}
_TYPE_NAMES = {int: "a whole number", float: "a number", bool: "true or false", str: "text"}


@dataclass(frozen=True, eq=False)
class Setting:
    """One setting: its name, type, default and help, and the values that it allows.

    Attributes:
        kind: `int`, `float`, `bool` or `str`.
        optional: Whether it may be None.
        default: A value, or `BY_RECIPE`.
        choices: The only texts that it takes, apart from those that match `pattern`.
    """

    name: str
    kind: type
    optional: bool
    default: Any
    help: str
    choices: tuple[str, ...] = ()
    at_least: float | None = None
    above: float | None = None
    at_most: float | None = None
    pattern: tuple[str, str] | None = None  # a regular expression, and the same in words
    free_text: bool = False  # a comma in it is a character, not a sweep
    names_domain: bool = False  # likewise, but a study tries it as a sweep too
    # A place names files, and the pace changes how a run goes but never what comes of it.
    role: Literal["place", "pace", None] = None
    may_change: bool = False  # when a run goes on; places and the pace always may
    read_if: Callable[[Any], object] | None = None  # given all the settings

    def convert(self, value: Any) -> Any:
        """Give a value, perhaps written as text, this setting's type."""
        has_commas = self.free_text or self.names_domain
        if isinstance(value, list | tuple) or (not has_commas and "," in str(value)):
            raise ScopeError(
                f"{self.name}={value} gives several values, which means a sweep; one run takes "
                "one, or chooses with choose_by=source_site. Write a list with +, as in "
                "adapter_blocks=1+3+6, and decimals with a point."
            )
        if self.optional and (value is None or str(value).lower() in _EMPTY):
            return None
        wrong = ScopeError(f"{self.name} must be {_TYPE_NAMES[self.kind]}, not '{value}'.")
        if value is None or value == "" or isinstance(value, dict):
            raise wrong
        if isinstance(value, os.PathLike):
            value = os.fspath(value)
        if self.kind is str:
            return str(value)  # as written: a pattern or a path may hold OmegaConf's own syntax
        if type(value) is self.kind:
            return value
        try:
            return OmegaConf.create({"value": _NODES[self.kind](str(value))}).value
        except OmegaConfBaseException:
            raise wrong from None

    def check(self, value: Any) -> None:
        """Raise a ScopeError unless a converted value is among the choices or within the limits."""
        if value is None:
            return
        if self.pattern and re.fullmatch(self.pattern[0], value, re.ASCII):
            return
        if self.choices and value not in self.choices:
            named = self.choices + ((self.pattern[1],) if self.pattern else ())
            raise ScopeError(f"{self.name}={value} is not known. {suggest(value, named)}")
        if (self.pattern and not self.choices) or not self._in_range(value):
            raise ScopeError(f"{self.name}={value} is not allowed: it must be {self.allowed}.")

    @property
    def allowed(self) -> str:
        """The pattern or the range that a value must keep to, in words."""
        if self.pattern:
            return self.pattern[1]
        if self.at_least is not None and self.at_most is not None:
            return f"from {self.at_least:.10g} to {self.at_most:.10g}"
        limits = {"at least": self.at_least, "above": self.above, "at most": self.at_most}
        parts = [f"{words} {limit:.10g}" for words, limit in limits.items() if limit is not None]
        return " and ".join(parts) or "finite"

    def _in_range(self, value: Any) -> bool:
        if self.kind in (int, float):
            try:
                _range(self.at_least, self.above, self.at_most).validate_python(value)
            except pydantic.ValidationError:
                return False
        return True


@functools.cache
def _range(at_least: float | None, above: float | None, at_most: float | None) -> Any:
    limits = pydantic.Field(ge=at_least, gt=above, le=at_most, allow_inf_nan=False)
    return pydantic.TypeAdapter(Annotated[float, limits])


def setting(default: Any, help: str, **rules: Any) -> Any:
    """Declare a field of a `Group`. `rules` are the optional fields of `Setting`."""
    return dataclasses.field(metadata={"default": default, "help": help, **rules})


class Group:
    """Settings that one part of the product reads. The docstring introduces them in the docs."""

    title: ClassVar[str]
    # If it has this name, only the methods and networks whose `reads` list it read the group.
    listed_as: ClassVar[str | None] = None

    @classmethod
    def declared(cls) -> dict[str, Setting]:
        """The group's settings by their names, in the order of its fields."""
        settings = {}
        for field in dataclasses.fields(cls):  # type: ignore[arg-type]
            kind, *optional = typing.get_args(field.type) or (field.type,)
            settings[field.name] = Setting(field.name, kind, bool(optional), **field.metadata)
        return settings
