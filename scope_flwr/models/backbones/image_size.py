"""The image sizes that a backbone can bear."""

import math
from typing import Any

from scope_flwr.errors import ScopeError
from scope_flwr.models.backbones import State, timm_format

# As shares of the size that it was trained at.
_WITH_TEXT, _USUAL = (0.75, 1.5), (0.5, 2.0)
_FEWEST_PATCHES = 4  # a side, for the DINO family, which is trained on small crops too


def check_multiple(vit: Any) -> None:
    """Raise unless the image size is a whole number of the ViT's patches."""
    image_size, patch = vit.patch_embed.img_size[0], vit.patch_embed.patch_size[0]
    if image_size % patch:
        below = max(image_size // patch, 1) * patch
        raise ScopeError(
            f"image_size={image_size} is not a multiple of its patch size, {patch}. "
            f"Try {below} or {below + patch}."
        )


def size_warning(vit: Any, config: dict[str, Any], stored: State) -> str | None:
    """Return a warning if the image size is far from the one that the ViT was trained at.

    `stored` has the positions as they were before they were resized.
    """
    size, patch = vit.patch_embed.img_size[0], vit.patch_embed.patch_size[0]
    if "pos_embed" in stored:
        leading = 0 if vit.no_embed_class else vit.num_prefix_tokens
        trained_at = patch * math.isqrt(stored["pos_embed"].shape[1] - leading)
    elif sizes := timm_format.stated(config).get("input_size"):
        trained_at = sizes[-1]
    else:
        return None
    name = str(config.get("architecture") or config.get("model_type") or "")
    with_text = "clip" in name or "siglip" in name or "attn_pool.latent" in stored
    with_text = with_text or "norm_pre.weight" in stored
    low, high = (math.ceil(share * trained_at) for share in (_WITH_TEXT if with_text else _USUAL))
    if "dino" in name or (not name and "blocks.0.ls1.gamma" in stored):
        low = min(low, _FEWEST_PATCHES * patch)
    if low <= size <= high:
        return None
    return (
        f"image_size={size} is far from the {trained_at} px that it was trained at, so its "
        f"features may be much worse. Keep from {low} to {high}, or choose another model."
    )
