"""Whether a run uses its backbone's text tower."""

import logging
from typing import Any

from scope_flwr.config.groups.model import reads_text
from scope_flwr.config.settings import Settings
from scope_flwr.errors import ScopeError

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
