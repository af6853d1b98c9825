"""What a strategy is told of its run when it is built."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from scope_flwr.config import Settings
from scope_flwr.config.groups.run import CLASSIFICATION
from scope_flwr.protocol.checks import Refused
from scope_flwr.protocol.message import Sender
from scope_flwr.protocol.sizes import Scale
from scope_flwr.wire import Packet

Record = Callable[[dict[str, Any]], None]  # It writes one event to metrics.jsonl.


@dataclass(frozen=True)
class RunContext:
    """All that a strategy knows of its run. It never sees a site's data.

    Attributes:
        settings: The run's settings.
        sites: Each site's number of training images, by its name.
        classes: The classes' names, in the order of the head's rows.
        backbone: It is untyped, so that a strategy that only reads its sizes needs no torch.
        source: The server's own training and validation images, if it has any.
        validation: Each site's number of validation images, as far as they are known.
        scale: How large the backbone's numbers usually are, for the check of an upload's size.
        holders: How many sites have named each class. If this is given, a run with secure sums
            begins with a census.
    """

    settings: Settings
    sites: dict[str, int]
    classes: list[str]
    backbone: Any
    source: tuple[Any, ...] = ()
    validation: dict[str, int] = field(default_factory=dict)
    scale: Scale | None = None
    holders: list[int] | None = None

    @property
    def sites_withhold(self) -> bool:
        """Whether the sites may leave their small classes out of what they report."""
        return bool(self.settings.sites) or self.settings.secure_aggregation

    def sender(self, site: str) -> Sender:
        """What is known of a site, to check its reply against."""
        sizes = (len(self.classes), self.sites[site], self.validation.get(site))
        return Sender(*sizes, self.settings.task == CLASSIFICATION, self.sites_withhold)

    def check_fingerprint(self, packet: Packet) -> None:
        """Raise Refused unless the reply comes from a site with the server's backbone."""
        if packet.fields.get("fingerprint") != self.backbone.fingerprint:
            raise Refused("its backbone's weights are not the server's")
