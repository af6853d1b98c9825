"""FedPall's two exchanges of a round."""

import numpy as np

from scope_flwr import wire
from scope_flwr.algorithms import Arrays
from scope_flwr.protocol.checks import Refused
from scope_flwr.protocol.common import Answer, ClassCounts, Request, TrainRequest, Update
from scope_flwr.protocol.message import Exchange, Need, Sender, section, value


class FedPallRequest(TrainRequest):
    head: Arrays = section()  # the global head's linear layers
    amplifier: Arrays = section()
    prototypes: Arrays = section()  # "means": classes × width, from round 2
    sites: int = value()  # the amplifier's outputs


class Prototypes(Update, ClassCounts):
    prototypes: Arrays = section(Need.EACH)


class MixRequest(Request):
    prototypes: Arrays = section()


class MixedFeatures(Answer):
    mixed: Arrays = section(Need.EACH, per_image=True)  # "features" and "labels"

    def check(self, sender: Sender) -> None:
        super().check(sender)
        if not np.isin(self.mixed["labels"], range(sender.classes)).all():
            raise Refused("it holds a label that is no class")


TRAIN = Exchange(wire.TRAIN, FedPallRequest, Prototypes)
MIX = Exchange(wire.MIX, MixRequest, MixedFeatures)
