"""Typed views of a `Packet`, and the exchange that pairs a request with its reply."""

import enum
import functools
import typing
from dataclasses import dataclass
from typing import Any, Self, dataclass_transform

import pydantic

from scope_flwr.protocol.checks import Refused
from scope_flwr.wire import Packet


class Need(enum.Enum):
    """What the server needs of an upload."""

    SUM = "the sites' sum"
    EACH = "each site's"


@dataclass
class Part:
    """One attribute of a message: a section of arrays, or a JSON field."""

    is_section: bool
    need: Need | None = None  # of an upload
    default: Any = None
    required: bool = False
    per_image: bool = False  # it has a row for each training image

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def __get__(self, message: Packet | None, owner: type) -> Any:
        if message is None:
            return self
        if self.is_section:
            return message.sections.get(self.name, {})
        return message.fields.get(self.name, self.default)

    def __set__(self, message: Packet, value: Any) -> None:
        parts: dict[str, Any] = message.sections if self.is_section else message.fields
        if value is None or (self.is_section and not value):
            parts.pop(self.name, None)
        else:
            parts[self.name] = value


def section(need: Need | None = None, *, per_image: bool = False) -> Any:
    """Declare named arrays. They read as {} where they were not sent."""
    return Part(True, need, per_image=per_image)


def value(need: Need | None = None, *, default: Any = None, required: bool = False) -> Any:
    """Declare a JSON field. In a reply it is checked against its annotation."""
    return Part(False, need, default, required)


@dataclass(frozen=True)
class Sender:
    """What the server knows of a site, to check its reply against."""

    classes: int
    training_images: int
    validation_images: int | None
    counts_images: bool = True  # whether its counts by class add up to its images
    withholds: bool = False  # whether it may leave small classes out of those counts


@dataclass_transform(kw_only_default=True, eq_default=False)
class _Typed(Packet):
    def __init__(self, **parts: Any) -> None:
        super().__init__()
        for name, content in parts.items():
            if name not in self.parts():
                raise TypeError(f"{type(self).__name__} has no part '{name}'.")
            setattr(self, name, content)

    @classmethod
    def parts(cls) -> dict[str, Part]:
        return {name: part for name in dir(cls) if isinstance(part := getattr(cls, name), Part)}


class Message(_Typed):
    """A packet whose sections and fields are declared as attributes."""

    @classmethod
    def of(cls, packet: Packet) -> Self:
        """A view: it shares the packet's content."""
        message = cls()
        message.sections, message.fields = packet.sections, packet.fields
        return message

    def check(self, sender: Sender) -> None:
        """Raise Refused unless the content can be true. The arrays' shapes are known to fit."""
        kind: Any = type(self)
        for name, part in self.parts().items():
            if part.is_section:
                continue
            if name in self.fields:
                try:
                    _adapter(kind, name).validate_python(self.fields[name], strict=True)
                except pydantic.ValidationError as error:
                    cause = error.errors()[0]["msg"]
                    raise Refused(f"the field '{name}' is malformed ({cause})") from None
            elif part.required:
                raise Refused(f"the field '{name}' is missing")


@functools.cache
def _adapter(message: Any, name: str) -> pydantic.TypeAdapter:
    return pydantic.TypeAdapter(typing.get_type_hints(message, include_extras=True)[name])


class Phase(enum.Enum):
    SETUP = "setup"
    ROUND = "round"
    CLOSING = "closing"  # these can be repeated at will, so a longer run resumes before them


@dataclass(frozen=True)
class Exchange:
    """One kind of request, with its reply. A `Step` names it by `kind`."""

    kind: str
    request: type[Message]
    reply: type[Message]
    phase: Phase = Phase.ROUND
