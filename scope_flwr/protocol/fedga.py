"""The exchange of Generalization Adjustment."""

from scope_flwr import wire
from scope_flwr.protocol.checks import Refused
from scope_flwr.protocol.common import Numbers, TrainRequest, UnsummedUpdate
from scope_flwr.protocol.message import Exchange, Need, Sender, value


class GapUpdate(UnsummedUpdate):
    """An update with the validation losses of the "incoming" and the "local" model."""

    validation_losses: Numbers = value(Need.EACH, required=True)

    def check(self, sender: Sender) -> None:
        super().check(sender)
        if self.validation_losses.keys() != {"incoming", "local"}:
            raise Refused("the field 'validation_losses' must hold 'incoming' and 'local'")


TRAIN = Exchange(wire.TRAIN, TrainRequest, GapUpdate)
