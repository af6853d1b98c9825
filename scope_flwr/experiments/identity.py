"""What decides a run's result, and so whether a study may take a run that it already has."""

import hashlib
import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from scope_flwr.config import PACE, Settings, extensions, method_of
from scope_flwr.config.components import user_code_digest
from scope_flwr.config.groups.model import can_solve_own_head
from scope_flwr.config.groups.run import CLASSIFICATION
from scope_flwr.errors import ScopeError
from scope_flwr.migrations import ADDED_SETTINGS, STORED_ONLY
from scope_flwr.store.checkpoint import Checkpoints
from scope_flwr.store.folder import RunFolder
from scope_flwr.store.model_file import load_model

# Raise this when a change to shared code gives other results for the same settings. For one
# method's code, raise `version:` in its file.
RESULTS_VERSION = 1
PRIVACY_VERSION = 2  # likewise, for a change to runs with dp_epsilon alone

# Fingerprints stand for the data and the model, and names for the methods' files.
_LEFT_OUT = (*PACE, "output_dir", "dataset", "data_dir", "model", "method", "recipe_of")
# Where these change anything, the fingerprint of the data or of the backbone differs.
_IN_FINGERPRINTS = (*STORED_ONLY, "backbone_projection", "backbone_guesses", "check_contrast")
_CHANGE_NO_ANSWER = ("calibrate", "flag_unfamiliar", "estimate_new_site", "reuse_features")


def identity(settings: Settings, data: str, backbone: list[Any]) -> str:
    """A digest that two runs share only if they would give the same result.

    Args:
        settings: The run's settings.
        data: The images' fingerprint.
        backbone: The weights' fingerprint, and the mean and deviation that normalise the pixels.
    """
    method = method_of(settings)
    raised = [version for version in method.versions if version > 1]
    code = [RESULTS_VERSION, raised, user_code_digest(method)]
    code += extensions.digests(settings.as_dict()).values()
    if settings.dp_epsilon:  # the private runs of release 0.2.0 had too little noise
        code.append(PRIVACY_VERSION)
    return _identity(settings, data, backbone, code)


def runs_of_release_0_2_0(study_folder: Path) -> dict[str, Path]:
    """That release's runs in a study, by today's identity, which their folders' names lack.

    An unfinished one has stored no mean and deviation, so its identity leaves those out.
    """
    runs = {}
    folders = [RunFolder(path) for path in sorted(study_folder.glob("runs/*"))]
    for folder in sorted(folders, key=lambda folder: folder.result_file.is_file()):
        with suppress(ScopeError):  # A damaged run is done again, beside the old one.
            if folder.begun_by() == "0.2.0" and (digest := _stored_identity(folder)):
                runs[digest] = folder.path
    return runs


def folder_digest(rows: list[Settings]) -> str:
    """Names a study's default folder, so that the same command finds its earlier runs."""
    described = [
        {k: v for k, v in _deciding(row).items() if k not in (*PACE, "test_every_round")}
        | {key: Path(getattr(row, key)).name for key in ("method", "recipe_of")}
        for row in rows
    ]
    return _digest(described)[:8]


def _stored_identity(folder: RunFolder) -> str | None:
    if fingerprints := folder.result():
        preprocessing = load_model(folder.model)[1].preprocessing
        normalisation = [preprocessing["mean"], preprocessing["std"]]
    elif checkpoint := Checkpoints(folder.checkpoints).load():
        fingerprints, normalisation = checkpoint.federation, []
    else:
        return None
    settings = folder.stored_settings()
    backbone = [fingerprints["backbone_fingerprint"], *normalisation]
    # Every version was 1 then. A user's code has a digest here, so its runs never match.
    return _identity(settings, fingerprints["data_fingerprint"], backbone, [1, [], ""])


def _identity(settings: Settings, data: str, backbone: list[Any], code: list[Any]) -> str:
    values = {key: value for key, value in _deciding(settings).items() if key not in _LEFT_OUT}
    return _digest([settings.traits.name, values, data, backbone, code])[:12]


def _digest(content: Any) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()


def _deciding(settings: Settings) -> dict[str, Any]:
    """The settings that can decide a result, in a form that a later release's new ones keep."""
    ignored = (*_IN_FINGERPRINTS, *_CHANGE_NO_ANSWER)
    values = {key: value for key, value in settings.as_dict().items() if key not in ignored}
    for key in extensions.code_named_by(values):  # A file may move. Its code has a digest.
        values[key] = Path(values[key]).name
    if values["window"] == "auto":
        del values["window"]
    # A default that has changed is no reason to repeat a run on which it has no effect.
    if not can_solve_own_head(settings):
        del values["own_head"]
    if settings.adapter != "lora":
        del values["lora_alpha"]
    if not settings.may_skip_blend:
        del values["blend_margin"]
    if not settings.centres and "elma_temp" not in settings.traits.reads:
        values["site_centring"] = False
    goes_by_classes = settings.task == CLASSIFICATION and settings.protocol != "unlabelled"
    if not goes_by_classes and values["select_by"] != "last":
        values["select_by"] = "accuracy"
    return {
        key: value for key, value in values.items() if (key, value) not in ADDED_SETTINGS.items()
    }
