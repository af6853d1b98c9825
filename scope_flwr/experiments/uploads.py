"""A client's uploads, by when they are sent and what they are."""

import dataclasses
import math
from collections import Counter
from collections.abc import Mapping

from scope_flwr import wire
from scope_flwr.algorithms.layout import Shapes
from scope_flwr.config import Settings
from scope_flwr.config.protection import why_each_upload
from scope_flwr.protocol.message import Exchange, Need, Phase

_PARTS = {"a": "experts", "b": "experts", "bias": "adapter biases"}


@dataclasses.dataclass
class Uploads:
    """The numbers of values that one client uploads, and its work.

    Attributes:
        each_round: The values of a round, by the part of the upload.
        each_image: Further values of a round, for each training image.
        setup: The values that are sent once, before round 1.
        at_end: The values that are sent once, after the last round.
        flops: The operations of one pass over one training image.
        needs: What the server needs of each part of a round's upload.
    """

    each_round: Counter[str] = dataclasses.field(default_factory=Counter)
    each_image: int = 0
    setup: int = 0
    at_end: int = 0
    flops: float = 0
    needs: dict[str, Need | None] = dataclasses.field(default_factory=dict)

    def add(
        self, exchange: Exchange, shapes: Mapping[str, Shapes], images: int, settings: Settings
    ) -> None:
        """Count one reply with these arrays, from a site with that many training images."""
        sizes = {name: math.prod(shape) for name, shape in wire.flatten(shapes).items()}
        if exchange.phase is Phase.SETUP:
            self.setup += sum(sizes.values())
        elif exchange.phase is Phase.CLOSING:
            self.at_end += sum(sizes.values())
        else:
            draws_anchor = settings.agg_strategy == "elma" and not settings.matches_at_sites
            reads_each = settings.blends or draws_anchor or why_each_upload(settings)
            for name, size in sizes.items():
                declared = exchange.reply.parts().get(name.partition("/")[0])
                if declared and declared.per_image:
                    self.each_image += size // images
                    continue
                self.each_round[part := _part(name, settings.adapter == "lora")] += size
                self.needs[part] = Need.EACH if reads_each or not declared else declared.need


def _part(name: str, is_lora: bool) -> str:
    section, _, array = name.partition("/")
    owner, _, field = array.partition(".")
    if section != "model":
        return section
    if owner.startswith("block") and is_lora:
        return "adapters"
    return _PARTS.get(field, "routers") if owner.startswith("block") else owner.replace("_", " ")
