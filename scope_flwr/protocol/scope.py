"""SCOPE's exchanges."""

from scope_flwr import wire
from scope_flwr.algorithms import Arrays
from scope_flwr.protocol.common import Answer, Request, Tally, TrainRequest, Update
from scope_flwr.protocol.message import Exchange, Need, Phase, section, value


class ScopeRequest(TrainRequest):
    targets: Arrays = section()  # DRIFT's "mean" and "var", from round 2


class ScopeUpdate(Update):
    moments: Arrays = section(Need.SUM, averaged=True)  # "mean" and "var": blocks × width
    local: Tally = value(Need.EACH, required=True)  # ELMA draws its anchor by it


class ReleaseRequest(Request):
    release: bool = value(default=False)  # with ttablend_target=both


class Trunk(Answer):
    private: Arrays = section(Need.EACH)


TRAIN = Exchange(wire.TRAIN, ScopeRequest, ScopeUpdate)
FINISH = Exchange(wire.FINISH, ReleaseRequest, Trunk, Phase.CLOSING)
