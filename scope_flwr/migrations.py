"""All that files of earlier releases need, to be opened in today's terms."""

from collections.abc import Mapping
from typing import Any

# For each setting that a release added, the value that acts as the releases before it did.
_ADDED_IN_0_2_0: dict[str, Any] = {
    "task": "classification",
    "init_from": None,
    "select_start": False,
    "site_centring": False,
    "calibrate": False,
    "flag_unfamiliar": False,
    "estimate_new_site": False,
    "max_train_images": None,
    "path_column": "auto",
    "label_column": "auto",
    "domain_column": "auto",
    "group_column": "auto",
    "split_column": "auto",
    "mask_column": "auto",
    "mask_classes": None,
    "ignore_value": "auto",
    "layout": None,
    "merge_spellings": True,
    "dataset_config": None,
    "dataset_revision": None,
    "window": "per_image",
    "data_reading": "first_release",
    "adapter": "experts",
    "lora_alpha": 8,
    "head_penalty": 0.3,
    "text_prior": True,
    "class_descriptions": None,
    "decoder_width": 16,
    "backbone_architecture": None,
    "backbone_key": None,
    "backbone_heads": None,
    "backbone_activation": None,
    "backbone_norm_eps": None,
    "backbone_pooling": None,
    "backbone_projection": None,
    "backbone_normalisation": None,
    "backbone_reading": "first_release",
    "even_batches": False,
    "token_keep": 1.0,
    "elma_at": "server",
    "secure_aggregation": False,
    "dp_epsilon": None,
    "dp_delta": 1e-05,
    "dp_clip": 1.0,
    "dp_head_share": 0.5,
    "server_device": None,
    "reply_groups": None,
}
_ADDED_IN_0_3_0: dict[str, Any] = {
    "select_margin": 0,
    "channels": "auto",
    "check_contrast": False,
    "pixel_rule": 2,
    "blank_means": "auto",
    "uncertain_means": "auto",
    "mask_source": "auto",
    "mask_values": "auto",
    "mask_orientation": "auto",
    "label_checks": False,
    "augment": "basic",
    "expert_form": "kronecker",
    "own_head": False,
    "decoder": "light",
    "backbone_guesses": True,
    "label_smoothing": 0,
    "check_labels": False,
    "aggregator": "mean",
    "trim_share": 0.2,
    "backbone": None,
    "adaptation": None,
}
ADDED_SETTINGS = _ADDED_IN_0_2_0 | _ADDED_IN_0_3_0


def as_stored(values: Mapping[str, Any]) -> dict[str, Any]:
    """Add the settings that did not yet exist when `values` were stored, as they then acted."""
    return ADDED_SETTINGS | dict(values)
