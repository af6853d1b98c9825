"""A client's uploads, by when they are sent and what they are."""

import dataclasses
from collections import Counter
from collections.abc import Mapping

from scope_flwr.protocol.message import Exchange, Need, Phase

_PARTS = {"a": "experts", "b": "experts", "bias": "adapter biases"}


@dataclasses.dataclass
class Uploads:
    each_round: Counter[str] = dataclasses.field(default_factory=Counter)
    each_image: int = 0  # further values a round, for each training image
    setup: int = 0
    at_end: int = 0
    flops: float = 0  # of one pass over one training image
    needs: dict[str, Need | None] = dataclasses.field(default_factory=dict)  # by part

    def add(
        self, exchange: Exchange, values: Mapping[str, int], images: int, is_lora: bool
    ) -> None:
        """`values` gives the size of each array of one reply."""
        if exchange.phase is Phase.SETUP:
            self.setup += sum(values.values())
        elif exchange.phase is Phase.CLOSING:
            self.at_end += sum(values.values())
        else:
            for name, size in values.items():
                declared = exchange.reply.parts().get(name.partition("/")[0])
                if declared and declared.per_image:
                    self.each_image += size // images
                else:
                    self.each_round[_part(name, is_lora)] += size
                    self.needs[_part(name, is_lora)] = declared.need if declared else None


def _part(name: str, is_lora: bool) -> str:
    section, _, array = name.partition("/")
    owner, _, field = array.partition(".")
    if section != "model":
        return section
    if owner.startswith("block") and is_lora:
        return "adapters"
    return _PARTS.get(field, "routers") if owner.startswith("block") else owner.replace("_", " ")
