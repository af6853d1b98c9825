"""The exchange of `deploy evaluate`. Its first part only asks each node for its name."""

from typing import Annotated

from pydantic import Field

from scope_flwr.algorithms import Arrays
from scope_flwr.protocol.message import Message, Need, section, value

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
