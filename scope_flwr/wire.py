"""The envelope in which anything goes between the server and a site.

A `NumPyClient` exchanges a bare list of arrays and a flat dictionary. The dictionary carries the
arrays' names, and the other fields as JSON.
"""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

import numpy as np

from scope_flwr.algorithms import Arrays

Item = TypeVar("Item")

# The kinds of exchange. scope_flwr/protocol says what each holds.
HELLO, COUNT, HEAD, TRAIN = "hello", "count", "head", "train"
MIX, JOIN, SCORE, FINISH = "mix", "join", "score", "finish"
ASSESS, PRIVATE_HEAD, EVALUATE = "assess", "private_head", "evaluate"
# A method may add kinds of its own, so these avoid the plain words.
CENSUS, NOTICE = "class_census", "coordinators_notice"
CLOSING = (SCORE, JOIN, ASSESS, FINISH)


class Step(NamedTuple):
    """One exchange. A round of training may take several, and set-up is round 0."""

    kind: str
    round: int
    part: int = 0


@dataclass
class Packet:
    """Named arrays in sections, such as "model" and "moments", and small JSON fields."""

    sections: dict[str, Arrays] = field(default_factory=dict)
    fields: dict[str, Any] = field(default_factory=dict)

    @property
    def values(self) -> int:
        """The number of values in all its arrays."""
        return sum(array.size for array in flatten(self.sections).values())


def flatten(sections: Mapping[str, Mapping[str, Item]]) -> dict[str, Item]:
    """Return all the sections' items in one dict, under the keys "section/name"."""
    return {
        f"{section}/{name}": array
        for section, arrays in sections.items()
        for name, array in arrays.items()
    }


def unflatten(flat: Arrays) -> dict[str, Arrays]:
    """Undo `flatten`."""
    sections: dict[str, Arrays] = {}
    for key, array in flat.items():
        section, _, name = key.rpartition("/")
        sections.setdefault(section, {})[name] = array
    return sections


def pack(packet: Packet) -> tuple[list[np.ndarray], dict[str, Any]]:
    """Return a packet as the list of arrays and the flat dictionary that Flower carries."""
    flat = flatten(packet.sections)
    return list(flat.values()), {
        "names": json.dumps(list(flat)),
        "fields": json.dumps(packet.fields),
    }


def unpack(arrays: Sequence[np.ndarray], header: Mapping[str, Any]) -> Packet:
    """Undo `pack`."""
    flat = dict(zip(json.loads(header["names"]), arrays, strict=True))
    return Packet(unflatten(flat), dict(json.loads(header["fields"])))
