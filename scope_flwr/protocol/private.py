"""The exchanges of a run with differential privacy. Its sites answer no others."""

from typing import Literal

from pydantic import FiniteFloat

from scope_flwr import wire
from scope_flwr.algorithms import Arrays
from scope_flwr.protocol.checks import Refused
from scope_flwr.protocol.common import Answer, Request
from scope_flwr.protocol.message import Exchange, Need, Phase, Sender, section, value


class PrivateRequest(Request):
    """Asks a site for a round of DP-SGD."""

    class_counts: list[float] | None = value()  # the noisy ones of all sites, for the balanced loss


class Spent(Answer):
    """What every private reply holds: the privacy that the site has spent in this run."""

    epsilon: FiniteFloat = value(Need.EACH, required=True)  # in this run so far
    delta: FiniteFloat | None = value(Need.EACH)  # a reply that release 0.2.0 stored has none
    unit: Literal["image", "group"] = value(Need.EACH, required=True)


class NoisySums(Spent):
    """A site's sums for the closed-form head, with noise added."""

    head: Arrays = section(Need.SUM)  # as `privacy.head` gives them

    def check(self, sender: Sender) -> None:
        super().check(sender)
        if (self.head["noise"] <= 0).any():
            raise Refused("it states no noise")


class NoisyUpdate(Spent):
    """The model that a site has trained by DP-SGD."""

    model: Arrays = section(Need.SUM, averaged=True)


HEAD = Exchange(wire.PRIVATE_HEAD, Request, NoisySums, Phase.SETUP)
TRAIN = Exchange(wire.TRAIN, PrivateRequest, NoisyUpdate)
FINISH = Exchange(wire.FINISH, Request, Spent, Phase.CLOSING)
