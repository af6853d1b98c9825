"""`init_from`: an earlier run's model as round 0."""

from pathlib import Path
from typing import Any

import numpy as np

from scope_flwr.algorithms import Arrays
from scope_flwr.algorithms.layout import HEAD_BIAS, HEAD_WEIGHT, RULE_U
from scope_flwr.config import Settings
from scope_flwr.data.names import Lookup
from scope_flwr.errors import ScopeError
from scope_flwr.store import model_file
from scope_flwr.store.model_file import Description, TrainedModel

# What gives a model's arrays their shapes and their meaning.
_SAME = (
    *("network", "network_width", "network_depth", "head_width", "backbone_projection"),
    *("adapter", "lora_alpha", "where", "num_experts", "expert_rank", "train_rule"),
    "expert_form",
)


def read_earlier(settings: Settings, fingerprint: str) -> tuple[TrainedModel, Description]:
    """Load the model that `init_from` names. Raise unless this run can start from it."""
    path = Path(str(settings.init_from), model_file.FILE_NAME)
    if not path.is_file():
        raise ScopeError(f"init_from={settings.init_from} is not a finished run's folder.")
    model, description = model_file.load_model(path)
    then = description.run_settings()
    if description.backbone["fingerprint"] != fingerprint:
        raise ScopeError(f"init_from needs the earlier run's backbone. Give model={then.model}.")
    adapters = any(name.startswith(("block", "encoder.adapters")) for name in model.shared)
    keys = [key for key in _SAME if adapters or key.startswith(("network", "head", "backbone"))]
    keys += ["adapter_blocks"] * adapters
    has_fixed_rule = RULE_U in model.shared and not then.train_rule
    keys += ["seed"] * (adapters and has_fixed_rule and then.expert_form == "kronecker")
    differing = {k: getattr(then, k) for k in keys if getattr(then, k) != getattr(settings, k)}
    if (then.traits.model, then.traits.head) != (settings.traits.model, settings.traits.head):
        differing["method"] = then.traits.name
    if differing:
        words = " ".join(f"{key}={value}" for key, value in differing.items())
        raise ScopeError(f"init_from needs the earlier run's kind of model. Give {words}.")
    if then.fixes_length != settings.fixes_length:
        raise ScopeError(
            "With dp_epsilon or head_init=text a head reads features of one length, so init_from "
            "needs both runs to have one of the two, or neither."
        )
    return model, description


def starting_model(
    earlier: tuple[TrainedModel, Description], classes: list[str], like: Arrays, means: Any
) -> Arrays:
    """Return the earlier model's arrays that `like` has too, with its head for these classes.

    `means` are the class means of site centring, or None without it.
    """
    model, description = earlier
    if means is not None and model.centre:  # training moves the features' mean to that of `means`
        model = model.shifted(
            means[means.any(axis=1)].mean(axis=0) - model.centre.means.mean(axis=0)
        )
    arrays = {name: array for name, array in model.shared.items() if name in like}
    for name in sorted(arrays.keys() - {HEAD_WEIGHT, HEAD_BIAS}):
        if arrays[name].shape != like[name].shape:  # A user's part can have sizes of its own.
            raise ScopeError(
                f"init_from has '{name}' with the shape {arrays[name].shape}, and this run needs "
                f"{like[name].shape}. Give the adapter the settings that the earlier run had."
            )
    places = list(map(Lookup(description.classes), classes))
    if places == list(range(len(description.classes))):
        return arrays
    if HEAD_WEIGHT not in arrays or max(places) < 0:
        raise ScopeError(f"init_from has other classes: {', '.join(description.classes)}.")
    for name in (HEAD_WEIGHT, HEAD_BIAS):  # a new class starts as the average of the old ones
        rows = np.concatenate([arrays[name], arrays[name].mean(axis=0, keepdims=True)])
        arrays[name] = rows[places]
    return arrays
