"""DualAdapt's exchange."""

from scope_flwr import wire
from scope_flwr.algorithms import Arrays, mixtures
from scope_flwr.protocol.checks import Refused
from scope_flwr.protocol.common import TrainRequest, UnsummedUpdate
from scope_flwr.protocol.message import Exchange, Need, Sender, section


class Broadcast(TrainRequest):
    """The server's model, with the density of its own features."""

    reduction: Arrays = section()  # the PCA under which both mixtures are fitted
    source_mixture: Arrays = section()


class LocalHead(UnsummedUpdate):
    """A site's local head, with the density of its features."""

    mixture: Arrays = section(Need.EACH)

    def check(self, sender: Sender) -> None:
        super().check(sender)
        if self.mixture and not mixtures.is_density(self.mixture):
            raise Refused("its mixture's weights or covariances are those of no density")


TRAIN = Exchange(wire.TRAIN, Broadcast, LocalHead)
