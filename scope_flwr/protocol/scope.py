"""SCOPE's exchanges."""

from scope_flwr import wire
from scope_flwr.algorithms import Arrays
from scope_flwr.protocol.common import Answer, Request, Tally, TrainRequest, Update
from scope_flwr.protocol.message import Exchange, Need, Phase, section, value


class ScopeRequest(TrainRequest):
    """Asks a site to train the shared arrays, with a pull towards the targets."""

    targets: Arrays = section()  # DRIFT's "mean" and "var", from round 2
    skips_own_score: bool = value(default=False)  # Only the draw of ELMA's anchor reads that.


class ScopeUpdate(Update):
    """A site's shared arrays, the moments of its features, and its own score."""

    moments: Arrays = section(Need.SUM, averaged=True)  # "mean" and "var": blocks × width
    local: Tally = value(Need.EACH)  # ELMA draws its anchor by it


class ReleaseRequest(Request):
    """The closing request, which may also ask for the site's private trunk."""

    release: bool = value(default=False)  # with ttablend_target=both


class Trunk(Answer):
    """The closing reply, with the private trunk if the site has released it."""

    private: Arrays = section(Need.EACH)


TRAIN = Exchange(wire.TRAIN, ScopeRequest, ScopeUpdate)
FINISH = Exchange(wire.FINISH, ReleaseRequest, Trunk, Phase.CLOSING)
