"""What `augment=` names: one of the policies in conf/augment.yaml, or a user's function."""

import dataclasses
from collections.abc import Container, Mapping
from dataclasses import dataclass
from typing import Any

from scope_flwr.config.groups import AugmentationSettings
from scope_flwr.config.library import conf


@dataclass(frozen=True)
class Policy:
    """What a policy adds to the crop, the flip and the colour matrix.

    Attributes:
        tilt: The largest small turn, in degrees.
        any_turn: Whether the images have no up, and are turned by any angle.
        overhang: How far a crop may reach past the image's edge, as a share of its side.
        stain: The strength of `Stain`.
        texture: The chance of `Texture`.
        shading: The strength of `Shading`.
        optics: The strength of `Optics`.
        spares_colour: Whether a site at which colour tells the classes apart keeps its hues.
        adds_colour: Whether a grey image may be given a tint.
    """

    tilt: float = 0
    any_turn: bool = False
    overhang: float = 0
    stain: float = 0
    texture: float = 0
    shading: float = 0
    optics: float = 0
    spares_colour: bool = False
    adds_colour: bool = True

    @classmethod
    def of(cls, settings: AugmentationSettings) -> "Policy":
        """A user who turns the crop or the jitter down turns what goes with it down as far."""
        entry = dict(conf("augment").get(settings.augment, {}))
        usual, policy = entry.pop("settings", {}), cls(**entry)
        if not entry:
            return policy
        moving = min((1 - settings.crop_min_area) / (1 - usual["crop_min_area"]), 1)
        colouring = min(settings.color_jitter / usual["color_jitter"], 1)
        factors = dict.fromkeys(("tilt", "overhang"), moving)
        factors |= dict.fromkeys(("stain", "texture", "shading", "optics"), colouring)
        return dataclasses.replace(policy, **{k: getattr(policy, k) * factors[k] for k in factors})


def policy_values(values: Mapping[str, Any], given: Container[str]) -> dict[str, Any]:
    """What to lay over a run's `values` for its policy. What was `given` stays."""
    policies = conf("augment")
    settings = policies.get(values["augment"], policies["none"]).get("settings", {})
    return {key: value for key, value in settings.items() if key not in given}
