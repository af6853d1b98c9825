"""The exchange of `deploy evaluate`. Its first part only asks each node for its name."""

from typing import Annotated

import numpy as np
from pydantic import Field

from scope_flwr.algorithms import Arrays
from scope_flwr.protocol.checks import Refused
from scope_flwr.protocol.message import Message, Need, Sender, section, value

Count = Annotated[int, Field(ge=0, lt=2**40)]


class EvaluationRequest(Message):
    """Its sections are the model's, without the library."""

    fingerprint: str = value()
    took_part: bool = value(default=False)
    sensitivity: float | None = value()
    positive: int = value(default=1)


class SiteCounts(Message):
    by_image: Arrays = section(Need.EACH)
    by_group: Arrays = section(Need.EACH)
    on: str = value(Need.EACH, required=True)
    left_out: Count = value(Need.EACH, required=True)  # images of no class that it reports on
    unfamiliar: Annotated[list[Count], Field(min_length=2, max_length=2)] | None = value(Need.EACH)

    def check(self, sender: Sender) -> None:
        super().check(sender)
        for counts in filter(None, (self.by_image, self.by_group)):
            images, right, _ = counts["calibration"]
            totals = (counts["ranks"].sum(axis=(1, 2)), images.sum())
            agree = all(np.all(total == counts["confusion"].sum()) for total in totals)
            negative = any((array < 0).any() for array in counts.values())
            if negative or not agree or not images.any() or (right > images).any():
                raise Refused("its counts are impossible")
