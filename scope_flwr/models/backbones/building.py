"""Build the timm model that a checkpoint describes, and fill it. Every tensor must load."""

import functools
from typing import Any

import timm
import torch
from timm.layers import Attention, Mlp
from timm.models import eva, vision_transformer
from timm.models.vision_transformer import Block, VisionTransformer
from torch import nn

from scope_flwr.errors import ScopeError
from scope_flwr.models.backbones import State, rotary, shapes, timm_format, transformers_format
from scope_flwr.models.backbones.checkpoints import contents
from scope_flwr.models.backbones.facts import LoadNotes
from scope_flwr.models.backbones.image_size import check_multiple
from scope_flwr.models.weight_files import OPEN_CLIP

HEADS = ("head.", "pre_logits.", "attn_pool.")

_POOLINGS = {"class_token": "token", "mean": "avg", "attention": "map"}


class NotPlainError(ScopeError):
    """The model is not a ViT with standard blocks."""


class _Misfit(ScopeError):
    """The weights and the architecture differ."""


def filled_vit(
    config: dict[str, Any], state: State, image_size: int, notes: LoadNotes, resize_as: str | None
) -> Any:
    """Build the ViT and load `state` into it, with its positions resized to `image_size`.

    `resize_as` is Transformers' kind of model, or None to resize the positions as timm does.
    """

    def attempt(changes: dict[str, Any]) -> Any:
        vit = empty_vit(config, state, image_size, notes, changes)
        return _fill(vit, config, state, notes, resize_as)

    try:
        return attempt({})
    except _Misfit:
        plain = "architecture" in config and not timm_format.is_eva(config)
        if not (plain and (changes := _corrections(config, state, notes))):
            raise
    vit = attempt(changes)
    notes.warnings.append(
        f"Its weights are not those of a usual {config['architecture']}, so its layers are taken "
        "from their shapes."
    )
    return vit


def empty_vit(
    config: dict[str, Any],
    state: State,
    image_size: int,
    notes: LoadNotes,
    changes: dict[str, Any] | None = None,
) -> Any:
    """Build the ViT without values, on torch's meta device unless it has tables to compute."""
    facts = notes.facts
    build: Any = VisionTransformer
    try:
        if name := config.get("architecture"):
            timm_format.check_name(name)
            if not timm_format.may_be_plain(name):
                raise NotPlainError(f"{name} is not one of timm's plain ViTs.")
            build, arguments = functools.partial(timm.create_model, name), _timm(config, notes)
        elif "model_type" in config:
            arguments = transformers_format.arguments(config)
        else:
            arguments = _bare(state, notes)
    except KeyError as error:
        listing = f" {contents(state)}" if state else ""
        raise ScopeError(
            f"It is not a complete ViT: {error} is missing.{listing} If it is one of timm's, with "
            "rotary positions for instance, name that with backbone_architecture."
        ) from None
    stated = {"num_heads": facts.heads, "act_layer": facts.activation}
    arguments |= (changes or {}) | {key: value for key, value in stated.items() if value}
    arguments |= {"img_size": image_size, "num_classes": 0}
    device = torch.device("cpu" if timm_format.is_eva(config) else "meta")
    try:
        with device, torch.random.fork_rng(devices=[]):
            vit = build(**arguments)
    except (TypeError, AssertionError, ValueError) as error:
        raise ScopeError(f"timm cannot build it with these facts: {error}.") from None
    _check_structure(vit)
    for module in vit.modules():
        if facts.norm_eps and hasattr(module, "eps"):
            module.eps = facts.norm_eps
    _choose_pooling(vit, config, state, notes)
    return vit


def _timm(config: dict[str, Any], notes: LoadNotes) -> dict[str, Any]:
    arguments = timm_format.model_arguments(config)
    hinted = not notes.facts.as_first_release and "act_layer" not in arguments
    if hinted and timm_format.needs_quick_gelu(config):
        arguments["act_layer"] = notes.marks["activation"] = "quick_gelu"
    return arguments


def _bare(state: State, notes: LoadNotes) -> dict[str, Any]:
    """With no config, all that the shapes do not give is assumed."""
    if any("rope" in name or name.endswith("q_bias") for name in state):
        raise KeyError("config.json")
    options = shapes.arguments(state)
    width, facts = options["embed_dim"], notes.facts
    heads = first = max(width // 64, 1)
    if not facts.as_first_release and (heads := shapes.usual_heads(width)) != first:
        notes.marks["heads"] = heads
    if options["global_pool"] == "avg":
        notes.assume("pooling", "mean")
    eps = notes.assume("norm_eps", 1e-5 if options["pre_norm"] else 1e-6)
    return options | {
        "num_heads": notes.assume("heads", heads),
        "act_layer": notes.assume("activation", "gelu" if options["mlp_layer"] is Mlp else "silu"),
        "norm_layer": functools.partial(nn.LayerNorm, eps=eps),
    }


def _corrections(config: dict[str, Any], state: State, notes: LoadNotes) -> dict[str, Any]:
    """Some publishers name the nearest architecture, and leave the rest to their users' code."""
    try:
        options = shapes.arguments(state)
    except (KeyError, ValueError):
        return {}
    named = empty_vit(config, state, 224, LoadNotes(notes.facts))
    if options["embed_dim"] != named.embed_dim:
        options["num_heads"] = notes.assume("heads", shapes.usual_heads(options["embed_dim"]))
    elif options["depth"] < len(named.blocks) and OPEN_CLIP not in config:
        # More likely a damaged file. OpenCLIP's config has no place for the depth of timm's ViT.
        del options["depth"]
    if options["mlp_layer"] is not Mlp and type(named.blocks[0].mlp) is Mlp:
        options["act_layer"] = notes.assume("activation", "silu")
    return options


def _check_structure(vit: Any) -> None:
    plain = type(vit) is VisionTransformer and all(
        type(block) is Block
        and type(block.attn) is Attention
        and getattr(block.attn, "gate", None) is None
        for block in vit.blocks
    )
    if not plain and type(vit) is not eva.Eva:
        raise NotPlainError("It is not a ViT with standard blocks.")


def _choose_pooling(vit: Any, config: dict[str, Any], state: State, notes: LoadNotes) -> None:
    facts, has_class_token = notes.facts, vit.cls_token is not None
    # A config's own `global_pool` is that of the saved model, which timm's loader ignores.
    pooling = config.get("global_pool") or vit.global_pool
    if facts.pooling:
        pooling = _POOLINGS[facts.pooling]
    elif facts.as_first_release:
        pooling = "token"
    elif not pooling or (pooling == "map" and state and "attn_pool.latent" not in state):
        pooling = _POOLINGS[notes.assume("pooling", "class_token" if has_class_token else "mean")]
    if pooling == "token" and not has_class_token:
        raise ScopeError("It has no class token to take the feature from.")
    if pooling == "map" and vit.attn_pool is None:
        raise ScopeError("It has no attention pooling to take the feature from.")
    if pooling not in ("token", "avg", "avgmax", "max", "map", vit.global_pool):
        raise ScopeError(f"Its pooling, {pooling}, is not supported. Give backbone_pooling.")
    if pooling not in ("map", "prr"):
        vit.attn_pool = None
    vit.global_pool = pooling


def _fill(
    vit: Any, config: dict[str, Any], state: State, notes: LoadNotes, resize_as: str | None
) -> Any:
    is_eva = isinstance(vit, eva.Eva)
    if not vit.patch_embed.num_patches:  # no positions could be resized to that
        check_multiple(vit)
    try:
        state = dict(state)
        if is_eva:
            state = eva.checkpoint_filter_fn(state, vit)
        elif resize_as is None:
            state = vision_transformer.checkpoint_filter_fn(state, vit)
        elif "pos_embed" in state:
            side = vit.patch_embed.grid_size[0]
            positions = transformers_format.resize_positions(state["pos_embed"], side, resize_as)
            state["pos_embed"] = positions
        kept: tuple[str, ...] = () if vit.attn_pool is None else ("attn_pool.",)
        if _is_projected(config, state, notes, resize_as):
            rows, columns = state["head.weight"].shape
            vit.head = nn.Linear(columns, rows, "head.bias" in state, device="meta")
            kept += ("head.",)
        used = {k: v for k, v in state.items() if k.startswith(kept) or not k.startswith(HEADS)}
        vit.load_state_dict(used, assign=True)
    except (RuntimeError, KeyError, AssertionError) as error:
        cause = " ".join(str(error).split())[:400]
        raise _Misfit(f"Its weights do not fit its architecture: {cause}") from None
    check_multiple(vit)
    if not all(tensor.sum().isfinite() for tensor in used.values()):
        raise ScopeError("Its weights hold NaN or infinity.")
    if is_eva:
        rotary.prepare(vit.eval())
    return vit


def _is_projected(
    config: dict[str, Any], state: State, notes: LoadNotes, resize_as: str | None
) -> bool:
    facts = notes.facts
    if facts.projection and "head.weight" not in state:
        raise ScopeError("backbone_projection=true, but its weights hold no projection.")
    if facts.projection is not None or facts.as_first_release:
        return bool(facts.projection)
    if resize_as is not None:  # Transformers' classifiers have another name
        return "head.weight" in state
    return timm_format.has_projection(config, state, notes)
