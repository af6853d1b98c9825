"""What timm's configs and registry say of a checkpoint, and other projects' names in timm's."""

import re
from typing import Any

import timm
from timm.models import is_model_in_modules
from timm.models.vision_transformer import _convert_openai_clip

from scope_flwr.errors import ScopeError, suggest
from scope_flwr.models.backbones import State
from scope_flwr.models.backbones.facts import LoadNotes

# What only self-supervised training reads: MAE's decoder and the like.
_TRAINING_ONLY = ("decoder_", "mask_token", "masked_embed", "dino_head.", "ibot_head.")
_PLAIN_MODULES = ("vision_transformer", "eva", "deit")
# With these arguments, timm would open whatever file the model's publisher has named.
_NAMING_FILES = {"checkpoint_path", "pretrained", "pretrained_cfg", "pretrained_cfg_overlay"}
_RENAMED = {
    r"^blocks\.\d+\.(\d+)\.": r"blocks.\1.",  # DINOv2 trains its blocks in chunks
    r"\.mlp\.w12\.": ".mlp.fc1.",
    r"\.mlp\.w3\.": ".mlp.fc2.",
    r"\.gamma_(\d)$": r".ls\1.gamma",
    r"\.ls_(\d)\.": r".ls\1.",  # OpenCLIP's layer scale
}


def may_be_plain(name: str) -> bool:
    """Whether timm's model of this name can be a plain ViT. Only building it tells for sure."""
    return timm.is_model(name) and (
        name.startswith("vit_") or is_model_in_modules(name, _PLAIN_MODULES)
    )


def check_name(name: str) -> None:
    """Raise unless timm knows the architecture."""
    if not timm.is_model(name):
        hint = suggest(name, timm.list_models())
        hint = f" {hint}" if hint.startswith("Did") else ""
        raise ScopeError(f"{name} is not one of timm's models.{hint}")


def model_arguments(config: dict[str, Any]) -> dict[str, Any]:
    """Return the config's arguments for timm, unless one would make timm open another file."""
    arguments = dict(config.get("model_args", {}))
    if unsafe := sorted(key for key in arguments.keys() & _NAMING_FILES if arguments[key]):
        raise ScopeError(f"Its config sets {unsafe[0]}, which would load another file. Remove it.")
    return arguments


def is_eva(config: dict[str, Any]) -> bool:
    """Whether timm builds it from the class Eva, as it does all ViTs with rotary positions."""
    return config.get("architecture") in timm.list_models(module="eva")


def is_clip(config: dict[str, Any]) -> bool:
    """Whether the architecture is an image tower that was trained against text."""
    return any(word in config.get("architecture", "") for word in ("clip", "pe_core"))


def stated(config: dict[str, Any]) -> dict[str, Any]:
    """Return what the config says of the weights. Older configs have those keys at the top."""
    return config.get("pretrained_cfg", config)


def registered(config: dict[str, Any]) -> dict[str, Any]:
    """Return timm's own entry for the weights that the config names by their tag."""
    name = f"{config.get('architecture')}.{stated(config).get('tag')}"
    known = name in timm.list_pretrained(str(config.get("architecture")))
    entry = timm.get_pretrained_cfg(name) if known else None
    return entry.to_dict() if entry else {}


def needs_quick_gelu(config: dict[str, Any]) -> bool:
    """Whether the weights need QuickGELU although timm lists them under a GELU model."""
    notes = [stated(config).get("notes"), registered(config).get("notes")]
    return "QuickGELU" in str(notes) and "quickgelu" not in config["architecture"]


def has_projection(config: dict[str, Any], state: State, notes: LoadNotes) -> bool:
    """Whether `head` is CLIP's projection. In any other model it is a classifier."""
    possible = is_clip(config) if "architecture" in config else "norm_pre.weight" in state
    if "head.weight" not in state or not possible or "label_names" in config:
        return False
    entry = registered(config)
    if "ft_" in entry.get("tag", ""):
        return False
    if entry.get("num_classes") == len(state["head.weight"]):
        return True
    # A trained classifier has a bias, and CLIP's projection has none.
    return notes.assume("projection", "head.bias" not in state or not state["head.bias"].any())


def to_timm_names(state: State) -> State:
    """Rename the tensors of OpenAI's CLIP, DINOv2, DeiT III and MAE for VisionTransformer."""
    if "class_embedding" in state:
        state = _convert_openai_clip(state, None, prefix="")  # type: ignore[arg-type]
    renamed = {}
    for name, tensor in state.items():
        if not name.startswith(_TRAINING_ONLY):
            for old, new in _RENAMED.items():
                name = re.sub(old, new, name)
            renamed[name] = tensor
    if "register_tokens" in renamed:  # timm gives neither them nor the class token a position
        positions = renamed["pos_embed"]
        renamed["cls_token"] = renamed["cls_token"] + positions[:, 0]
        renamed["pos_embed"] = positions[:, 1:]
        if (registers := renamed.pop("register_tokens")).numel():
            renamed["reg_token"] = registers
    return renamed
