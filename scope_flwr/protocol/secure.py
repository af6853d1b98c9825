"""The four stages of a secure sum (Bonawitz et al., CCS 2017), as both sides know them."""

import hashlib
import json
from typing import Annotated, Literal

import pydantic

from scope_flwr import wire
from scope_flwr.config.protection import FEWEST_SITES
from scope_flwr.protocol.common import Request
from scope_flwr.wire import Step

KEY = "secure"  # of an `Order` in a request's config, and of a site's part in its reply's fields
SETUP, EVALUATION = "set-up", "the evaluation"

Hex = Annotated[str, pydantic.Field(pattern=r"^([0-9a-f]{2})+$")]
Bytes32 = Annotated[str, pydantic.Field(pattern=r"^[0-9a-f]{64}$")]


class _Model(pydantic.BaseModel, extra="forbid", strict=True, defer_build=True):
    pass


class Keys(_Model):
    """What a site makes up for one sum."""

    post: Bytes32  # the public key to which the others seal their shares
    pair: Bytes32  # the public key from which each pair's mask comes
    own: Bytes32  # a hash of the seed of its own mask
    signed: dict[Literal["node", "signature"], str] = pydantic.Field(min_length=2)


class Order(_Model):
    """What the coordinator says with a request."""

    stage: Literal["keys", "share", "mask", "open"]
    attempt: Hex
    invited: list[str] = []  # keys: all the sites of the exchange
    topics: list[str] = []  # keys
    keys: dict[str, Keys] = {}  # share: of the sites that answered
    sealed: dict[str, Hex] = {}  # mask: by sender, this site's shares of the others' secrets
    summed: list[str] = []  # open: the sites whose masked vectors came


class Advertised(_Model):
    """A site's reply to the stage "keys"."""

    keys: Keys
    opened: dict[str, list[str]]  # for each topic, the sites whose sum it has helped to open


class Shared(_Model):
    """A site's reply to the stage "share": shares of its secrets, sealed for each other site."""

    sealed: dict[str, Hex]  # by receiver


class Masked(_Model):
    """What a site sends beside its masked vector at the stage "mask"."""

    shapes: dict[str, list[pydantic.NonNegativeInt]]  # of the vector's parts, in order


class Opening(_Model):
    """A site's reply to the stage "open", with which the masks come off the sum."""

    shares: dict[str, Bytes32]  # of a summed site's own seed, or else of its pair secret


def majority(invited: int) -> int:
    """Return the number of shares that give a secret. Any two such groups overlap."""
    return invited // 2 + 1


def fewest_summed(invited: int) -> int:
    """Return the fewest sites whose sum may be opened, when that many were invited."""
    return max(FEWEST_SITES, majority(invited))


def topics(step: Step, request: Request) -> list[str]:
    """What a sum tells of. Sums of one topic must have the same sites, or they could be subtracted.

    The set-up's exchanges share one, since each holds the class counts in some form.
    """
    if step.kind in (wire.CENSUS, wire.COUNT, wire.HEAD, wire.PRIVATE_HEAD):
        return [SETUP]
    if step.kind == wire.EVALUATE:  # Every model of a run is scored on the same images.
        return [EVALUATION]
    if step.kind == wire.ASSESS:
        model = b"".join(array.tobytes() for _, array in sorted(request.model.items()))
        return [f"model {hashlib.sha256(model).hexdigest()[:16]}"]
    if step.kind == wire.SCORE:
        return [f"score of round {step.round}"]
    return [f"round {step.round}", *[f"score of round {step.round - 1}"] * request.score]


def signed_content(run: str, step: Step, order: Order, site: str, *keys: str) -> bytes:
    """Return the bytes that a site signs with its keys. `order` is the one that asked."""
    return json.dumps([run, step, order.attempt, order.invited, site, *keys]).encode()
