"""The head that a backbone's text tower makes of the class names. Only the server needs it."""

import math

import numpy as np

from scope_flwr.algorithms import Arrays
from scope_flwr.algorithms.layout import HEAD_BIAS, HEAD_WEIGHT
from scope_flwr.config.descriptions import sentences
from scope_flwr.config.text_use import used_tower
from scope_flwr.errors import ScopeError
from scope_flwr.strategies.context import RunContext


def class_weights(context: RunContext) -> np.ndarray | None:
    """Return the text tower's vector for each class, or None if the run does not use one."""
    tower = used_tower(context.settings, context.backbone.text)
    return tower and tower.class_weights(
        sentences(context.settings.class_descriptions, context.classes)
    )


def zero_shot_head(context: RunContext) -> Arrays:
    """Return the head that gives the backbone's own zero-shot logits.

    With `head_init=text` a feature has the length √width, which the weights divide out.
    """
    weight = class_weights(context)
    assert weight is not None
    first: dict[bytes, str] = {}
    for name, row in zip(context.classes, weight, strict=True):
        if (twin := first.setdefault(row.tobytes(), name)) != name:
            raise ScopeError(
                f"The text tower reads the classes '{twin}' and '{name}' as the same words. "
                "Tell them apart with class_descriptions."
            )
    bias = np.zeros(len(weight), np.float32)
    return {HEAD_WEIGHT: weight / math.sqrt(weight.shape[1]), HEAD_BIAS: bias}
