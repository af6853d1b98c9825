"""The coordinator's last step of a secure sum: remove the masks that did not cancel."""

from collections.abc import Collection, Mapping

import numpy as np

from scope_flwr.errors import ScopeError
from scope_flwr.privacy import primitives
from scope_flwr.protocol.secure import Keys, Opening


def opened(
    total: np.ndarray,
    summed: Collection[str],
    keys: Mapping[str, Keys],
    openings: Mapping[str, Opening],
    threshold: int,
) -> np.ndarray:
    """Return the sum of the sites' vectors without any mask.

    Args:
        total: The sum of the masked vectors.
        summed: The sites whose vectors are in it.
        keys: The keys that the sites were shown, also of those that then dropped out.
        openings: The shares of secrets that each remaining site has given.
        threshold: The number of shares that give a secret.
    """
    total, places = total.copy(), {site: place for place, site in enumerate(sorted(keys))}
    helpers = sorted(openings)[:threshold]
    for site in openings[helpers[0]].shares:
        shares = {places[one]: bytes.fromhex(openings[one].shares[site]) for one in helpers}
        secret = primitives.combine(shares)
        if site in summed:
            _check(site, primitives.derive(secret, "check"), keys[site].own)
            total -= primitives.mask(secret, len(total))
            continue
        _check(site, primitives.public_key(secret), keys[site].pair)
        for other in summed:  # the masks that this site would have added
            public = bytes.fromhex(keys[other].pair)
            total += primitives.pair_mask(secret, public, site < other, len(total))
    return total


def _check(site: str, derived: bytes, advertised: str) -> None:
    if derived.hex() != advertised:
        raise ScopeError(f"The shares of {site}'s mask do not fit, so the sum cannot be opened.")
