"""The true ε of what release 0.2.0 stored: its ledgers, results, models and checkpoints.

That release counted ε for adding or removing a unit. A site's number of units is public, so the
data sets that must look alike differ by a replacement, and that costs more.
"""

import math
from typing import Any

import scipy

from scope_flwr import wire

NEIGHBOURS = "replacement"  # marks a `privacy` entry whose ε is true

# How far a replacement moved that release's head, where an addition moved it by 1. Its mean had
# 0.15 of the precision and moves by 2. Its sums had the rest, and move by twice the root of 0.65.
HEAD_SENSITIVITY = math.sqrt(0.15 * 4 + 0.85 * 4 * 0.65)


def recounted_charge(charge: dict[str, Any]) -> dict[str, Any]:
    """A charge of a version 1 ledger, as today's accountant must read it.

    Today's noise is relative to half of what a replacement can move. For DP-SGD that is the clip,
    as it was. Nothing recorded the unit.
    """
    release = dict(charge["release"])
    if charge["step"][0] == wire.PRIVATE_HEAD:
        release["noise"] /= HEAD_SENSITIVITY / 2
    return charge | {"release": release, "unit": None, "recounted": True}


def is_recounted(spending: dict[str, Any]) -> bool:
    """Whether a site's word on its ε is for a replacement. Only such a word comes with its δ."""
    return spending.get("delta") is not None


def recounted_spending(spending: dict[str, Any], delta: float, rounds: int) -> dict[str, Any]:
    """A site's `epsilon` and `delta` for a replacement, in a run with that `delta` and `rounds`.

    The head alone is one Gaussian mechanism, so its figure is exact. DP-SGD's depends on a
    sampling rate that only the site knows. There the figure is a bound: a replacement is a
    removal and an addition, which makes (ε, δ) into (2ε, (1 + exp ε) δ).
    """
    if is_recounted(spending):
        return spending
    stated = spending["epsilon"]
    if rounds and stated:
        return spending | {"epsilon": 2 * stated, "delta": min(1, (1 + math.exp(stated)) * delta)}
    return spending | {"epsilon": stated and _of_the_head(stated, delta), "delta": delta}


def restated(privacy: dict[str, Any] | None, rounds: int) -> dict[str, Any] | None:
    """The `privacy` entry of a stored result or model, with a true ε."""
    if not (privacy and privacy.get("epsilon")) or privacy.get("neighbours") == NEIGHBOURS:
        return privacy
    stated = (privacy["epsilon"], privacy["delta"])
    sites = {
        name: recounted_spending(spending, privacy["delta"], rounds)
        for name, spending in privacy["sites"].items()
    }
    true = {key: max(site[key] for site in sites.values()) for key in ("epsilon", "delta")}
    how = "This bound follows from that" if rounds else "It has been counted again"
    covers = (
        f"The model, and all that a site sent, are ({true['epsilon']:.3g}, {true['delta']:.3g})"
        f"-differentially private for replacing one training {privacy['unit']} at that site. "
        f"Release 0.2.0 stated ({stated[0]:.3g}, {stated[1]:g}), which is too low. {how}. "
        + "".join(privacy["covers"].partition("This does not cover")[1:])
    )
    return privacy | true | {"neighbours": NEIGHBOURS, "covers": covers, "sites": sites}


def restated_result(result: dict[str, Any]) -> dict[str, Any]:
    """The content of a result.json, with a true ε."""
    if not result.get("epsilon"):
        return result
    privacy = restated(result.get("privacy"), result.get("rounds", 0))
    return result | {"epsilon": privacy and privacy["epsilon"], "privacy": privacy}


def _of_the_head(stated: float, delta: float) -> float:
    """The ε of the Gaussian mechanism that had `stated`, once its shift is `HEAD_SENSITIVITY`."""

    def excess(epsilon: float, shift: float) -> float:
        above, below = shift / 2 - epsilon / shift, -shift / 2 - epsilon / shift
        return float(
            scipy.special.ndtr(above) - math.exp(epsilon + scipy.special.log_ndtr(below)) - delta
        )

    shift = HEAD_SENSITIVITY * scipy.optimize.brentq(lambda shift: excess(stated, shift), 1e-6, 100)
    return float(scipy.optimize.brentq(lambda epsilon: excess(epsilon, shift), 0, 1e4))
