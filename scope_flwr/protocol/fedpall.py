"""FedPall's two exchanges of a round."""

import numpy as np

from scope_flwr import wire
from scope_flwr.algorithms import Arrays
from scope_flwr.protocol.checks import Refused
from scope_flwr.protocol.common import Answer, ClassCounts, Request, TrainRequest, Update
from scope_flwr.protocol.message import Exchange, Need, Sender, section, value


class FedPallRequest(TrainRequest):
    """Asks a site to train its own model against the server's head and amplifier."""

    head: Arrays = section()  # the global head's linear layers
    amplifier: Arrays = section()
    prototypes: Arrays = section()  # "means": classes × width, from round 2
    sites: int = value()  # the amplifier's outputs


class Prototypes(Update, ClassCounts):
    """A site's mean feature and number of images for each class."""

    prototypes: Arrays = section(Need.EACH)


class MixRequest(Request):
    """Asks a site to mix its features with the new global prototypes."""

    prototypes: Arrays = section()


class MixedFeatures(Answer):
    """A mixed feature and a label for each of a site's training images."""

    mixed: Arrays = section(Need.EACH, per_image=True)  # "features" and "labels"

    def check(self, sender: Sender) -> None:
        super().check(sender)
        if not np.isin(self.mixed["labels"], range(sender.classes)).all():
            raise Refused("it holds a label that is no class")


TRAIN = Exchange(wire.TRAIN, FedPallRequest, Prototypes)
MIX = Exchange(wire.MIX, MixRequest, MixedFeatures)
