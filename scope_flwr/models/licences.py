"""The licence that a backbone's own files, or its maker's model page, state."""

from pathlib import Path

import timm
from huggingface_hub.repocard import metadata_load

from scope_flwr.models.weight_files import ALIASES, is_timm_name

# As on their model pages, so that an export needs no network.
_KNOWN = dict.fromkeys(
    (
        *("facebook/dinov2-small", "facebook/dinov2-base", "google/vit-base-patch16-224"),
        *("google/siglip-base-patch16-224", "google/siglip2-base-patch16-224"),
    ),
    "apache-2.0",
)


def licence_of(model: str) -> str | None:
    """Return the name of the model's licence, or None if nothing on this machine states it."""
    name = model.removeprefix("hf-hub:")
    name = ALIASES.get(name, name)
    if (readme := Path(name, "README.md")).is_file():
        try:
            return str((metadata_load(readme) or {}).get("license") or "") or None
        except Exception:  # a README need not be a model page
            return None
    if is_timm_name(short := name.removeprefix("timm/")):
        return getattr(timm.get_pretrained_cfg(short), "license", None)
    return _KNOWN.get(name)
