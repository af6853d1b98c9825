"""A site's reply as a strategy sees it, and the result that holds several sites' sum."""

from dataclasses import dataclass, field
from typing import Generic, Self, TypeVar

from flwr.common import Code, FitRes, Status

from scope_flwr import wire
from scope_flwr.flower.parameters import to_arrays, to_parameters
from scope_flwr.protocol.checks import Refused, decoded
from scope_flwr.wire import Packet, Step

Content = TypeVar("Content", bound=Packet)


@dataclass(frozen=True)
class Reply(Generic[Content]):
    """One site's checked answer to an exchange, or the sum of several sites' answers.

    Attributes:
        site: The site's name, or a name for all the sites of a sum.
        count: The training images behind it.
        packet: Its arrays and fields.
        summed: For a sum, the fields that each of its sites sent readably. Otherwise it is empty.
    """

    site: str
    count: int
    packet: Content
    summed: dict[str, Packet] = field(default_factory=dict)

    @property
    def by_site(self) -> dict[str, Packet]:
        """What is known of each site that stands behind this reply."""
        return self.summed or {self.site: self.packet}


@dataclass
class SummedRes(FitRes):
    """The result that `aggregate_fit` gets for a secure sum, or for one group of many sites.

    Its arrays are those of one site with all their images. They have passed their checks.
    `sites` names each site in the sum, with the fields that it sent readably.
    """

    sites: dict[str, Packet]

    @classmethod
    def of(cls, total: Packet, images: int, sites: dict[str, Packet]) -> Self:
        """Pack what `summands.pooled` gives for these sites, which have that many images."""
        arrays, header = wire.pack(total)
        return cls(Status(Code.OK, ""), to_parameters(arrays), images, header, sites)


def unpacked(result: FitRes) -> Packet:
    """Decode a result, and free its bytes: with many sites, two copies of each reply add up."""
    packet = decoded("it", lambda: wire.unpack(to_arrays(result.parameters), result.metrics))
    result.parameters.tensors.clear()
    return packet


def signed_packet(step: Step, site: str, result: FitRes) -> Packet:
    """Decode a result. Raise Refused unless it says that it is this site's answer to this step."""
    packet = unpacked(result)
    if packet.fields.get("site") != site:
        raise Refused(f"it is signed with the name {packet.fields.get('site')!r}")
    if packet.fields.get("step") != list(step):
        raise Refused("it answers another exchange")
    return packet
