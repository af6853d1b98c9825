"""The head that a backbone's text tower makes of the class names. Only the server needs it."""

import logging
import math
from typing import Any

import numpy as np

from scope_flwr.algorithms import Arrays
from scope_flwr.algorithms.layout import HEAD_BIAS, HEAD_WEIGHT
from scope_flwr.config import Settings
from scope_flwr.config.descriptions import sentences
from scope_flwr.config.groups.model import reads_text
from scope_flwr.errors import ScopeError
from scope_flwr.strategies.base import Task

log = logging.getLogger(__name__)


def used_tower(settings: Settings, tower: Any) -> Any:
    """The backbone's text tower, checked, if this run uses it. Otherwise None."""
    if not reads_text(settings):
        return None
    needed = settings.head_init == "text" or settings.class_descriptions
    if needed and tower is None:
        raise ScopeError(
            f"model={settings.model} has no text tower to read the classes' names or descriptions. "
            "Use a whole SigLIP or CLIP in Transformers' format, with its own pooling and "
            "projection, such as model=google/siglip-base-patch16-224."
        )
    if tower is None:
        return None
    if not needed and not tower.has_tokenizer():
        log.warning(
            "Warning: model=%s has no tokenizer.json, so the head does without the class names. "
            "Add that file, or give text_prior=false.",
            settings.model,
        )
        return None
    tower.check()
    return tower


def class_weights(task: Task) -> np.ndarray | None:
    tower = used_tower(task.settings, task.backbone.text)
    return tower and tower.class_weights(sentences(task.settings.class_descriptions, task.classes))


def zero_shot_head(task: Task) -> Arrays:
    """With `head_init=text` a feature has the length √width, so this gives the model's logits."""
    weight = class_weights(task)
    assert weight is not None
    first: dict[bytes, str] = {}
    for name, row in zip(task.classes, weight, strict=True):
        if (twin := first.setdefault(row.tobytes(), name)) != name:
            raise ScopeError(
                f"The text tower reads the classes '{twin}' and '{name}' as the same words. "
                "Tell them apart with class_descriptions."
            )
    bias = np.zeros(len(weight), np.float32)
    return {HEAD_WEIGHT: weight / math.sqrt(weight.shape[1]), HEAD_BIAS: bias}
