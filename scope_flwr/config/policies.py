"""What `augment=` names: one of the policies in conf/augment.yaml, or a user's function."""

import dataclasses
from collections.abc import Container, Mapping
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Any

from scope_flwr.config.groups import AugmentationSettings
from scope_flwr.config.library import conf
from scope_flwr.errors import ScopeError, suggest

ENTRY_POINTS = "scope_flwr.augmentations"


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


def is_ours(name: str) -> bool:
    return name in conf("augment")


def file_of(name: str) -> Path | None:
    """The file in `FILE.py:function`."""
    file = name.rpartition(":")[0]
    return Path(file) if file.endswith(".py") else None


def policy_values(values: Mapping[str, Any], given: Container[str]) -> dict[str, Any]:
    """What to lay over a run's `values` for its policy. What was `given` stays."""
    name = str(values["augment"])
    if ":" in name and values["sites"]:
        # Importing what a coordinator names would let it run any code at a site.
        raise ScopeError(
            f"augment={name} names code, and a deployed site runs only what it has installed. "
            f"Install it on every machine as an entry point in {ENTRY_POINTS}, and give that name."
        )
    if not is_ours(name) and ":" not in name:
        installed = metadata.entry_points(group=ENTRY_POINTS).names
        if name not in installed:
            raise ScopeError(
                f"augment={name} is not known. {suggest(name, [*conf('augment'), *installed])} "
                "One of your own is named as FILE.py:function."
            )
    settings = conf("augment")[name if is_ours(name) else "none"].get("settings", {})
    changes = {key: value for key, value in settings.items() if key not in given}
    if file := file_of(name):  # Flower runs the clients in another working directory.
        changes["augment"] = f"{file.expanduser().absolute()}:{name.rpartition(':')[2]}"
    return changes
