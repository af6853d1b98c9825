"""Load a frozen ViT into timm. Every tensor must load: there is no silent random start."""

import hashlib
import logging
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import timm
import torch
from safetensors.torch import load_file
from timm import data as timm_data
from timm.layers import Attention
from timm.models.vision_transformer import Block, VisionTransformer, checkpoint_filter_fn

from scope_flwr.errors import ScopeError
from scope_flwr.models import transformers_format
from scope_flwr.models.family import ClassTokenViT
from scope_flwr.models.transformers_format import State
from scope_flwr.models.weight_files import WeightFiles, find_weights

log = logging.getLogger(__name__)

# timm's twins of common hub models, so that counting their arrays needs no download.
_SAME_ARCHITECTURE = {
    "facebook/dinov2-small": "vit_small_patch14_dinov2",
    "facebook/dinov2-base": "vit_base_patch14_dinov2",
    "google/vit-base-patch16-224": "vit_base_patch16_224",
}
_HEADS = ("head.", "pre_logits.", "attn_pool.")
_HALF = (0.5, 0.5, 0.5)


@dataclass(frozen=True, eq=False)
class Backbone:
    vit: Any  # a timm VisionTransformer, whose attributes are untyped
    mean: tuple[float, ...]
    std: tuple[float, ...]
    fingerprint: str  # of the stored weights, so the same at every image size
    family: ClassTokenViT = field(default_factory=ClassTokenViT)

    @property
    def width(self) -> int:
        return int(self.vit.embed_dim)

    @property
    def depth(self) -> int:
        return len(self.vit.blocks)

    @property
    def tokens(self) -> int:
        return int(self.vit.patch_embed.num_patches + self.vit.num_prefix_tokens)


def load_backbone(model: str, image_size: int) -> Backbone:
    """Load `model` on the CPU in float32, for square images of `image_size`."""
    checkpoint = find_weights(model)
    try:
        return _load(checkpoint, image_size)
    except ScopeError as error:
        raise ScopeError(f"model={model} cannot be used. {error}") from None


def random_backbone(model: str, image_size: int | None = None) -> Backbone:
    """The architecture of `model` with random weights, for counting and timing only.

    Without `image_size` it takes images of two patches a side.
    """
    checkpoint = find_weights(_SAME_ARCHITECTURE.get(model, model), weights=False)
    config = checkpoint.config
    state = {} if config else _timm_named(read_weights(checkpoint.weights))
    if image_size is None:
        with torch.device("meta"):
            image_size = 2 * _build(config, state, None).patch_embed.patch_size[0]
    vit = _build(config, state, image_size)
    return Backbone(vit.requires_grad_(False).eval(), _HALF, _HALF, "random")


def _load(checkpoint: WeightFiles, image_size: int) -> Backbone:
    state = read_weights(checkpoint.weights)
    from_transformers = transformers_format.is_transformers_state(state)
    state = _timm_named(state)
    fingerprint = fingerprint_of(state)
    with torch.device("meta"):  # random values would only be overwritten
        vit = _build(checkpoint.config, state, image_size)
    try:
        if not from_transformers:
            state = checkpoint_filter_fn(state, vit, adapt_layer_scale=True)
        elif "pos_embed" in state:
            side = vit.patch_embed.grid_size[0]
            state["pos_embed"] = transformers_format.resize_positions(state["pos_embed"], side)
        state = {name: tensor for name, tensor in state.items() if not name.startswith(_HEADS)}
        vit.load_state_dict(state, assign=True)
    except (RuntimeError, KeyError, AssertionError) as error:
        cause = " ".join(str(error).split())[:400]
        raise ScopeError(f"Its weights do not fit its architecture: {cause}") from None
    if not all(tensor.sum().isfinite() for tensor in state.values()):
        raise ScopeError("Its weights hold NaN or infinity.")
    mean, std = _normalisation(checkpoint, state)
    return Backbone(vit.requires_grad_(False).eval(), mean, std, fingerprint)


def _timm_named(state: State) -> State:
    if transformers_format.is_transformers_state(state):
        state = transformers_format.to_timm_names(state)
    return {name: tensor.float() for name, tensor in state.items() if not name.startswith(_HEADS)}


def read_weights(files: list[Path]) -> State:
    state: State = {}
    for file in files:
        try:
            if file.suffix == ".safetensors":
                content = load_file(file)
            else:
                content = torch.load(file, map_location="cpu", weights_only=True)
            for wrapper in ("state_dict", "model"):
                content = content.get(wrapper, content)  # type: ignore[assignment]
            state |= {
                name.removeprefix("module."): value
                for name, value in content.items()
                if torch.is_tensor(value)
            }
        except Exception as error:  # each format fails in its own way
            cause = str(error).partition("\n")[0][:200]
            raise ScopeError(f"{file} is not a readable weights file: {cause}") from None
    return state


def _build(config: dict[str, Any], state: State, image_size: int | None) -> Any:
    vit: Any
    sizes: dict[str, Any] = {"img_size": image_size or 224, "num_classes": 0}
    if "architecture" in config:
        name = config["architecture"]
        if not timm.is_model(name) or not name.startswith(("vit_", "deit", "flexivit")):
            raise ScopeError(f"{name} is not one of timm's plain ViTs.")
        vit = timm.create_model(name, **config.get("model_args", {}) | sizes)
    else:
        try:
            known = "model_type" in config
            arguments = transformers_format.arguments(config) if known else _from_shapes(state)
        except KeyError as error:
            raise ScopeError(f"It is not a complete ViT: {error} is missing.") from None
        vit = VisionTransformer(**sizes, **arguments)
    _check_structure(vit, image_size)
    vit.attn_pool = None
    return vit


def _check_structure(vit: Any, image_size: int | None) -> None:
    plain = type(vit) is VisionTransformer and all(
        type(block) is Block
        and type(block.attn) is Attention
        and getattr(block.attn, "gate", None) is None
        for block in vit.blocks
    )
    if not plain or vit.cls_token is None:
        raise ScopeError("SCOPE needs a ViT with a class token and standard blocks.")
    patch = vit.patch_embed.patch_size[0]
    if image_size and image_size % patch:
        below = max(image_size // patch, 1) * patch
        raise ScopeError(
            f"image_size={image_size} is not a multiple of its patch size, {patch}. "
            f"Try {below} or {below + patch}."
        )


def _from_shapes(state: State) -> dict[str, Any]:
    """The architecture of a bare weights file. Only the number of heads is not in its shapes."""
    width, _, patch, _ = state["patch_embed.proj.weight"].shape
    registers = state.get("reg_token", state.get("register_tokens"))
    patches_only = state["pos_embed"].shape[1] ** 0.5 % 1 == 0
    clip = "norm_pre.weight" in state
    log.warning(
        "The weights have no config.json beside them: assuming %d attention heads and the "
        "usual normalisation for such a ViT.",
        width // 64,
    )
    return {
        "patch_size": patch,
        "embed_dim": width,
        "depth": sum(name.endswith("attn.qkv.weight") for name in state),
        "num_heads": max(width // 64, 1),
        "mlp_ratio": (len(state["blocks.0.mlp.fc1.weight"]) + 0.5) / width,
        "qkv_bias": "blocks.0.attn.qkv.bias" in state,
        "init_values": 1.0 if "blocks.0.ls1.gamma" in state else None,
        "reg_tokens": 0 if registers is None else registers.shape[1],
        "no_embed_class": patches_only or registers is not None,
        "pre_norm": clip,
        "norm_layer": torch.nn.LayerNorm if clip else None,
    }


def _normalisation(
    checkpoint: WeightFiles, state: State
) -> tuple[tuple[float, ...], tuple[float, ...]]:
    config, preprocessor = checkpoint.config, checkpoint.preprocessor
    if "image_mean" in preprocessor:
        if not preprocessor.get("do_normalize", True):
            return (0.0, 0.0, 0.0), (1.0, 1.0, 1.0)
        return tuple(preprocessor["image_mean"]), tuple(preprocessor["image_std"])
    if "mean" in (stated := config.get("pretrained_cfg", config)):
        return tuple(stated["mean"]), tuple(stated["std"])
    if "norm_pre.weight" in state:
        return timm_data.OPENAI_CLIP_MEAN, timm_data.OPENAI_CLIP_STD
    if "blocks.0.ls1.gamma" in state:  # DINOv2 and DeiT III
        return timm_data.IMAGENET_DEFAULT_MEAN, timm_data.IMAGENET_DEFAULT_STD
    return _HALF, _HALF


def fingerprint_of(state: State) -> str:
    digest = hashlib.sha256()
    for name in sorted(state):
        digest.update(name.encode())
        digest.update(state[name].contiguous().numpy().data)
    return digest.hexdigest()
