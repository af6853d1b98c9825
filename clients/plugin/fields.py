"""What a client reads from the plug-in's config and adds to its reply, in either API. No torch."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from safetensors import numpy as safetensors

from scope_flwr import wire
from scope_flwr.algorithms import Arrays
from scope_flwr.errors import ScopeError
from scope_flwr.protocol.plugin import ACCURACY, MOMENTS, SITE, TARGETS


def drift_targets(config: Mapping[str, Any]) -> dict[str, Arrays]:
    """Return {feature: {"mean", "var"}} from a config: empty in round 1, or without DRIFT."""
    if not isinstance(config, Mapping) or hasattr(config, "config_records"):
        raise ScopeError("drift_targets needs the config itself: message.content['config'].")
    if TARGETS not in config:
        return {}
    try:
        return wire.unflatten(safetensors.load(config[TARGETS]))
    except Exception as error:  # damaged bytes fail in many ways
        raise ScopeError(f"The config's '{TARGETS}' cannot be read: {error}") from None


def reply_fields(
    site: str, *, accuracy: float | None = None, moments: Mapping[str, Arrays] | None = None
) -> dict[str, Any]:
    """Return the fields for a ConfigRecord, or for a NumPyClient's metrics.

    ELMA needs `accuracy`, the trained model's on this site's validation data. DRIFT needs
    `moments`, {feature: {"mean", "var"}}. A reply to an evaluation needs only the name.
    """
    if not isinstance(site, str) or not site.strip():
        raise ScopeError(f"A site's name must be text that is not empty, not {site!r}.")
    fields: dict[str, Any] = {SITE: site}
    if accuracy is not None:
        if not 0 <= float(accuracy) <= 1:
            raise ScopeError(f"accuracy must be from 0 to 1, not {float(accuracy)}.")
        fields[ACCURACY] = float(accuracy)
    if moments is not None:
        for name, parts in moments.items():
            if not isinstance(parts, Mapping) or set(parts) != {"mean", "var"}:
                raise ScopeError(f"The moments of '{name}' must be a dict of 'mean' and 'var'.")
        flat = wire.flatten(moments)
        fields[MOMENTS] = safetensors.save(
            {name: np.ascontiguousarray(array, np.float32) for name, array in flat.items()}
        )
    return fields
