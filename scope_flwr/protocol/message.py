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
    """What the server needs of one part of a reply.

    This is the only place that says whether an upload can be summed. Secure sums, the grouping of
    many sites and `scope-flwr cost` all follow it.
    """

    SUM = "the sites' sum"
    EACH = "each site's"


@dataclass
class MessagePart:
    """One attribute of a message: a section of arrays, or a JSON field.

    Attributes:
        need: In a reply, what the server needs of it. A secure sum withholds a field that is
            `Need.EACH`, and cannot take such a section.
        required: Whether a reply without this field is refused.
        averaged: Whether the sum is weighted by the sites' training images, and divided by them.
        per_image: Whether its arrays have a row for each training image.
    """

    is_section: bool
    need: Need | None = None
    default: Any = None
    required: bool = False
    averaged: bool = False
    per_image: bool = False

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


def section(need: Need | None = None, *, averaged: bool = False, per_image: bool = False) -> Any:
    """Declare named arrays. They read as {} where they were not sent."""
    return MessagePart(True, need, averaged=averaged, per_image=per_image)


def value(need: Need | None = None, *, default: Any = None, required: bool = False) -> Any:
    """Declare a JSON field. In a reply it is checked against its annotation."""
    return MessagePart(False, need, default, required)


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
    def parts(cls) -> dict[str, MessagePart]:
        return {
            name: part for name in dir(cls) if isinstance(part := getattr(cls, name), MessagePart)
        }


class Message(_Typed):
    """A packet whose sections and fields are declared as attributes."""

    @classmethod
    def of(cls, packet: Packet) -> Self:
        """Return a view of the packet with this type. The two share their content."""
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
    """The part of a run that an exchange belongs to."""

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

    @property
    def is_summable(self) -> bool:
        """Whether the reply has arrays, and the server needs only the sites' sum of each."""
        return {part.need for part in self.reply.parts().values() if part.is_section} == {Need.SUM}
