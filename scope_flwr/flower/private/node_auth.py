"""How a node proves who it is on Flower's fleet API: each call has its key and a signed time."""

import base64
import datetime
import time
from collections.abc import Container, Mapping
from typing import Any

from cryptography.hazmat.primitives.asymmetric import ec
from flwr.common.constant import SYSTEM_TIME_TOLERANCE, TIMESTAMP_HEADER, TIMESTAMP_TOLERANCE
from flwr.supercore.constant import (
    FLEET_HTTP_PUBLIC_KEY_HEADER,
    FLEET_HTTP_SIGNATURE_HEADER,
    FLWR_PACKAGE_NAME_METADATA_KEY,
)
from flwr.supercore.error import ApiErrorCode, FlowerError
from flwr.supercore.primitives import asymmetric

# The seconds by which Flower lets a node's clock differ from the SuperLink's.
MOST_AHEAD, MOST_BEHIND = SYSTEM_TIME_TOLERANCE, TIMESTAMP_TOLERANCE + SYSTEM_TIME_TOLERANCE


def key_bytes(key: ec.EllipticCurvePublicKey) -> bytes:
    """Return a public key in the form by which Flower knows its node."""
    return asymmetric.public_key_to_bytes(key)


def claimed_key(headers: Mapping[str, str]) -> bytes:
    """Return the public key that a call names, without checking its signature."""
    return base64.b64decode(headers[FLEET_HTTP_PUBLIC_KEY_HEADER], validate=True)


def signer(headers: Mapping[str, str], known: Container[bytes]) -> tuple[bytes, float] | None:
    """Return the key that signed a call, and the seconds by which the caller's clock is ahead.

    Return None unless the signature is right and the key is among those that are `known`.
    """
    try:
        key, stamp = claimed_key(headers), headers[TIMESTAMP_HEADER]
        signature = base64.b64decode(headers[FLEET_HTTP_SIGNATURE_HEADER], validate=True)
        if key in known and asymmetric.verify_signature(
            asymmetric.bytes_to_public_key(key), stamp.encode(), signature
        ):
            return key, datetime.datetime.fromisoformat(stamp).timestamp() - time.time()
    except (KeyError, ValueError):
        pass
    return None


def uses_flowers_client(headers: Mapping[str, str]) -> bool:
    """Whether a call was made by Flower's HTTP client, as those of every kind of node are."""
    return FLWR_PACKAGE_NAME_METADATA_KEY in headers


def as_flower_error(cause: str) -> Any:
    """Return a refusal as the only kind of JSON whose text `flower-supernode` shows."""
    error = FlowerError(ApiErrorCode.RUNTIME_VERSION_INCOMPATIBLE, cause, cause)
    return error.to_json("The coordinator refuses this node.")
