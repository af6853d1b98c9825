"""Which methods and settings go with each task."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from scope_flwr.config.groups.run import CLASSIFICATION, VIT
from scope_flwr.config.library import conf
from scope_flwr.config.method import Method
from scope_flwr.config.registry import is_ours
from scope_flwr.config.settings import Settings
from scope_flwr.errors import ScopeError


def for_task(method: Method, task: str) -> Method:
    """The method with the networks and protocols that it has for `task`, which must allow it.

    A user's method counts as the one of ours that it extends.
    """
    if task == CLASSIFICATION:
        return method
    allowed = conf("tasks")[task]["methods"]
    if next((path.stem for path in method.files if is_ours(path)), "") not in allowed:
        raise ScopeError(f"task={task} takes method={', '.join(allowed)}, not {method.name}.")
    networks = [*method.networks, *["deeplab"] * ("resnet" in method.networks)]
    changes: dict[str, Any] = {
        "networks": [n for n in networks if n in conf("tasks")[task]["networks"]]
    }
    if "unlabelled" not in method.protocols:
        changes["protocols"] = ["unseen", "per_site"]
        changes["recipe_of"] = "scope" if method.recipe_of == "fedpall" else method.recipe_of
    return dataclasses.replace(method, **changes)


def task_values(values: Mapping[str, Any], user: Mapping[str, Any]) -> dict[str, Any]:
    """The defaults and fixed values that the task lays over a run's `values`."""
    entry = conf("tasks").get(task := values["task"], {"defaults": {}, "needs": {}})
    is_tuned = values["recipe"] == "tuned" and values["network"] == VIT
    defaults = entry["defaults"] | (entry.get("tuned", {}) if is_tuned else {})
    if "augment" in user:  # A policy that was asked for keeps its own crop.
        defaults.pop("crop_min_area", None)
    changes = {key: value for key, value in defaults.items() if key not in user}
    for key, (needed, reason) in entry["needs"].items():
        if user.get(key, needed) != needed:
            raise ScopeError(
                f"task={task} does not go with {key}={user[key]}: {reason}. Leave {key} out."
            )
        changes[key] = needed
    return changes


def check_task(settings: Settings) -> None:
    """Raise a ScopeError if the run's kind of head does not go with its task."""
    if settings.task == CLASSIFICATION:
        return
    if settings.head_init == "text":
        raise ScopeError(f"task={settings.task} does not go with head_init=text.")
    if settings.traits.head == "mlp" and settings.network == VIT:
        raise ScopeError(f"task={settings.task} needs a linear head on the ViT, and not an mlp.")
