"""All that files of earlier releases need, to be opened in today's terms.

Each function takes what a file holds and returns what today's release would have stored, so the
rest of the package knows one form only. None reads a file or changes its argument. The one
migration that needs arithmetic, the true ε of release 0.2.0, is in `store/recounting.py`.
"""

from collections.abc import Collection, Mapping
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
    "raters": "auto",
    "mask_overlap": "auto",
    "mask_boxes": "auto",
    "unlisted_images": "auto",
    "run_lengths": "auto",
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
    "scan_column": "auto",
    "views": None,
    "view_planes": "auto",
    "view_pooling": "mean",
    "train_views": 6,
    "blend_margin": 0,
    "reuse_features": False,
}
ADDED_SETTINGS = _ADDED_IN_0_2_0 | _ADDED_IN_0_3_0

# These select how an earlier release read images and backbones. Stored runs get them from the
# tables above, so neither the docs nor any message offers them.
STORED_ONLY = frozenset({"backbone_reading", "data_reading", "label_checks", "pixel_rule"})


def as_stored(values: Mapping[str, Any]) -> dict[str, Any]:
    """Stored settings in today's keys. Those that did not yet exist are added as they acted."""
    values = ADDED_SETTINGS | dict(values)
    if ":" in str(values.get("agg_strategy")):  # A user's rule, which took ELMA's place.
        values |= {"aggregator": values["agg_strategy"], "agg_strategy": "fedavg"}
    return values


def given_settings(given: Mapping[str, Any], shared_keys: Collection[str]) -> dict[str, Any]:
    """What a user gave for a new run. A stored settings.yaml among it repeats its run.

    Such a file is known by having all of today's `shared_keys` that every release has had.
    """
    is_stored = set(shared_keys) - ADDED_SETTINGS.keys() <= given.keys()
    return as_stored(given) if is_stored else dict(given)


def settings_to_resume(values: Mapping[str, Any], reads: Collection[str] | None) -> dict[str, Any]:
    """The settings with which a stored run goes on as it began.

    Args:
        values: The content of its settings.yaml.
        reads: The settings that its method read at the time. Release 0.1.0 did not record them.
    """
    values = as_stored(values)
    could_centre = (values.get("protocol"), values.get("head_init")) == ("unseen", "ridge")
    if could_centre and reads is not None and "site_centring" not in reads:
        # A method that ignored the setting when the run began must not take it up midway.
        values["site_centring"] = False
    return values


def model_header(header: Mapping[str, Any]) -> dict[str, Any]:
    """A model file's header, with every field of today's version.

    Version 1 has no `method`, `privacy` or `decision`, and version 2 no `lineage`. They are None.
    """
    settings = dict(header["settings"])
    if header["format_version"] == 1 and settings.get("ttablend_target") == "none":
        settings["tta_correction"] = False  # The correction then did nothing without the blend.
    later_fields = dict.fromkeys(("method", "privacy", "decision", "lineage"))
    return later_fields | dict(header) | {"settings": settings}


def is_scored_the_old_way(result: Mapping[str, Any], adapts: bool, scoring_version: int) -> bool:
    """Whether today's `scoring_version` could give a stored result another held-out score.

    Each version so far has changed only how a model `adapts` to the held-out images.
    """
    is_current = result.get("scoring_version", 1) == scoring_version
    return adapts and "test_images" in result and not is_current
