"""What decides a run's result, and so whether a study may take a run that it already has."""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from scope_flwr.config import PACE, Settings, extensions, method_of, stored_settings
from scope_flwr.config.components import user_code_digest
from scope_flwr.config.groups.model import can_solve_own_head
from scope_flwr.config.groups.run import CLASSIFICATION
from scope_flwr.config.registry import is_ours
from scope_flwr.config.user_code import code_digest, source_of
from scope_flwr.errors import ScopeError
from scope_flwr.files import read_mapping
from scope_flwr.migrations import ADDED_SETTINGS
from scope_flwr.store.checkpoint import Checkpoints
from scope_flwr.store.folder import RunFolder
from scope_flwr.store.model_file import load_model

# Raise this when a change to shared code gives other results for the same settings. For one
# method's code, raise `version:` in its file.
RESULTS_VERSION = 1
PRIVACY_VERSION = 2  # likewise, for a change to runs with dp_epsilon alone

# Fingerprints stand for the data and the model, and names for the methods' files.
_LEFT_OUT = (*PACE, "output_dir", "dataset", "data_dir", "model", "method", "recipe_of")
# The keys of release 0.1.0, in the order in which it hashed them to name a study's folder.
FIRST_KEYS = """
    method recipe recipe_of network protocol seed output_dir dataset data_dir test_domain
    source_domains source_domain num_classes clients_per_domain partition num_clients
    dirichlet_beta classes_per_client val_fraction test_fraction max_per_class max_test_images
    group_pattern skip_bad_images image_size crop_min_area flip_prob color_jitter greyscale_prob
    model private_blocks_count adapter_blocks where num_experts expert_rank pretrained
    network_width network_depth train_rule common_start head_init comm local_epochs batch_size
    local_steps client_fraction optimizer lr relative_lr head_lr_scale lr_policy momentum
    weight_decay balanced_loss aux_loss_weight private_dropout select_by validate_every
    test_every_round do_drift drift_lambda_mean drift_lambda_var drift_form moments avg_tokens
    agg_strategy elma_temp ttablend_target tta_scope tta_correction release_private_trunk
    domain_tracker normalize_features batch_agg_type inv_temp test_batch_size server_epochs
    server_optimizer server_lr server_momentum server_weight_decay kl_weight nce_weight nce_temp
    global_head head_width mix_min mask_keep mask_per pretrain_epochs client_lr
    self_training_weight mixture_weighting mixture_components mixture_covariance pca_dim
    outer_optimizer outer_lr embedding_size late_sites join_rounds prox_mu ga_step ga_centre
    device precision compile cuda_graphs parallel_clients sites quorum round_timeout join_timeout
    cache_dir cache_gb
""".split()  # noqa: SIM905


def identity(settings: Settings, data: str, backbone: list[Any]) -> str:
    """`data` is a fingerprint, and `backbone` one with its mean and deviation."""
    method = method_of(settings)
    rule = ""
    if settings.has_own_rule:
        from scope_flwr.strategies.custom_rule import load_rule

        rule = code_digest(source_of(load_rule(settings.agg_strategy)))
    code = [RESULTS_VERSION, method.versions, user_code_digest(method), rule]
    code += extensions.digests(settings.as_dict()).values()
    if settings.dp_epsilon:  # the private runs of release 0.2.0 had too little noise
        code.append(PRIVACY_VERSION)
    return _identity(settings, data, backbone, code)


def runs_of_the_first_release(study_folder: Path) -> dict[str, Path]:
    """By identity. Their folders are named after that release's source, so each is looked into."""
    found = {}
    folders = [RunFolder(path) for path in sorted(study_folder.glob("runs/*"))]
    for folder in sorted(folders, key=lambda folder: folder.result_file.is_file()):
        try:
            if folder.first_release() and (known_as := _first_identity(folder)):
                found[known_as] = folder.path
        except ScopeError:  # a damaged run is done again, beside the old one
            continue
    return found


def folder_digest(rows: list[Settings]) -> str:
    """Names a study's default folder, so that the same command finds its earlier runs."""
    unsaid = dict.fromkeys(key for key in ("test_every_round", *PACE) if key in FIRST_KEYS)
    described = [
        {k: v for k, v in _said(row).items() if k in FIRST_KEYS or k not in PACE} | unsaid
        for row in rows
    ]
    for values in described:  # a method's file may move
        values |= {key: Path(str(values[key])).name for key in ("method", "recipe_of")}
    return hashlib.sha256(json.dumps(described).encode()).hexdigest()[:8]


def _identity(settings: Settings, data: str, backbone: list[Any], code: list[Any]) -> str:
    values = {key: value for key, value in _said(settings).items() if key not in _LEFT_OUT}
    parts = json.dumps([settings.traits.name, values, data, backbone, code])
    return hashlib.sha256(parts.encode()).hexdigest()[:12]


def _said(settings: Settings) -> dict[str, Any]:
    """The settings, less those that came later and still act as if they had not."""
    values = settings.as_dict()
    # Where these change anything, the fingerprint differs.
    del values["backbone_reading"], values["backbone_projection"], values["data_reading"]
    del values["pixel_rule"], values["check_contrast"]
    del values["label_checks"], values["backbone_guesses"]
    for key in ("calibrate", "flag_unfamiliar", "estimate_new_site"):  # these change no answer
        del values[key]
    if values["window"] == "auto":
        del values["window"]
    # A default that has changed is no reason to repeat a run on which it has no effect.
    if not can_solve_own_head(settings):
        del values["own_head"]
    if not settings.centres and "elma_temp" not in settings.traits.reads:
        values["site_centring"] = False
    goes_by_classes = settings.task == CLASSIFICATION and settings.protocol != "unlabelled"
    if not goes_by_classes and values["select_by"] != "last":
        values["select_by"] = "accuracy"
    later = {
        key: value
        for key, value in sorted(values.items())
        if key not in FIRST_KEYS and (key not in ADDED_SETTINGS or value != ADDED_SETTINGS[key])
    }
    return {key: values[key] for key in FIRST_KEYS} | later


def _first_identity(folder: RunFolder) -> str | None:
    settings = stored_settings(read_mapping(folder.settings), None)
    method = method_of(settings)
    if settings.has_own_rule or not is_ours(method.files[0]):
        return None  # nothing says whether the user's code has changed since
    if settings.test_every_round and (settings.validate_every > 1 or settings.corrects):
        return None  # its held-out curve lacks rounds, or is of the earlier correction
    marks: Mapping[str, Any] | None = folder.result()
    if marks is None:
        if not (checkpoint := Checkpoints(folder.checkpoints).load()):
            return None
        marks = checkpoint.federation
    code = [1, [1] * len(method.versions), "", ""]
    backbone = [marks["backbone_fingerprint"]]
    if folder.result_file.is_file():  # until then it has stored no mean and deviation
        preprocessing = load_model(folder.model)[1].preprocessing
        backbone += [preprocessing["mean"], preprocessing["std"]]
    return _identity(settings, marks["data_fingerprint"], backbone, code)
