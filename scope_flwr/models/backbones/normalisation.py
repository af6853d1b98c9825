"""The mean and deviation that a backbone's images were normalised with."""

import timm
from timm import data as timm_data

from scope_flwr.errors import ScopeError
from scope_flwr.models.backbones import State, timm_format
from scope_flwr.models.backbones.facts import LoadNotes
from scope_flwr.models.weight_files import OPEN_CLIP, WeightFiles

Normalisation = tuple[tuple[float, ...], tuple[float, ...]]

NAMED: dict[str, Normalisation] = {
    "imagenet": (timm_data.IMAGENET_DEFAULT_MEAN, timm_data.IMAGENET_DEFAULT_STD),
    "clip": (timm_data.OPENAI_CLIP_MEAN, timm_data.OPENAI_CLIP_STD),
    "half": ((0.5, 0.5, 0.5), (0.5, 0.5, 0.5)),
}


def normalisation(
    files: WeightFiles, state: State, self_supervised: bool, notes: LoadNotes
) -> Normalisation:
    """Return the mean and deviation that the user or the files state, or else a noted guess."""
    stated = _stated(files)
    if stated and notes.facts.normalisation is None and not files.is_config_borrowed:
        return stated
    likely = stated or _usual(files, state, self_supervised)
    text = notes.assume("normalisation", as_text(likely))
    if text in NAMED:
        return NAMED[text]
    mean, std = (tuple(map(float, part.split("+"))) for part in text.split("/"))
    if not all(std):
        raise ScopeError(f"backbone_normalisation={text} has a deviation of 0.")
    return mean, std


def as_text(values: Normalisation) -> str:
    """Write a mean and a deviation as `backbone_normalisation` takes them."""
    return "/".join("+".join(map(str, part)) for part in values)


def _stated(files: WeightFiles) -> Normalisation | None:
    if not files.preprocessor.get("do_normalize", True) and "image_mean" in files.preprocessor:
        return (0.0, 0.0, 0.0), (1.0, 1.0, 1.0)
    for config, keys in (
        (files.preprocessor, ("image_mean", "image_std")),
        (timm_format.stated(files.config), ("mean", "std")),
    ):
        if all(key in config for key in keys):
            mean, std = (
                config[k] if isinstance(config[k], list | tuple) else [config[k]] for k in keys
            )
            return tuple(mean) * (3 // len(mean)), tuple(std) * (3 // len(std))
    return None


def _usual(files: WeightFiles, state: State, self_supervised: bool) -> Normalisation:
    name = files.config.get("architecture", "")
    is_other = timm.is_model(name) and not timm_format.may_be_plain(name)
    if (is_other or timm_format.is_eva(files.config)) and (entry := timm.get_pretrained_cfg(name)):
        return entry.mean, entry.std
    if "norm_pre.weight" in state or (OPEN_CLIP in files.config and "cls_token" in state):
        return NAMED["clip"]
    layer_scale = "blocks.0.ls1.gamma" in state  # DINOv2 and DeiT III
    return NAMED["imagenet" if layer_scale or self_supervised else "half"]
