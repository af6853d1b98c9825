"""Load the frozen backbone that `model=` names. Every tensor must load."""

import contextlib
import dataclasses
import json
import logging
from typing import Any

import timm
import torch
from torch import nn

from scope_flwr.errors import ScopeError
from scope_flwr.models.backbones import (
    State,
    building,
    fingerprint_of,
    open_clip_format,
    pooled,
    rotary,
    timm_format,
    transformers_format,
)
from scope_flwr.models.backbones.checkpoints import Stored, find_vit
from scope_flwr.models.backbones.facts import LoadNotes, StatedFacts
from scope_flwr.models.backbones.image_size import size_warning
from scope_flwr.models.backbones.kinds import Backbone, ViTBackbone
from scope_flwr.models.backbones.normalisation import NAMED, normalisation
from scope_flwr.models.backbones.text_tower import TOKEN_TABLE, TextTower
from scope_flwr.models.weight_files import OPEN_CLIP, WeightFiles, find_weights, timm_config

log = logging.getLogger(__name__)

# timm's twins of common hub models, so that counting their arrays needs no download.
_SAME_ARCHITECTURE = {
    "facebook/dinov2-small": "vit_small_patch14_dinov2",
    "facebook/dinov2-base": "vit_base_patch14_dinov2",
    "google/vit-base-patch16-224": "vit_base_patch16_224",
    "google/siglip-base-patch16-224": "vit_base_patch16_siglip_224",
}
NO_FACTS = StatedFacts()


def load_backbone(model: str, image_size: int, facts: StatedFacts = NO_FACTS) -> Backbone:
    """Load `model` on the CPU in float32, for square images of `image_size`.

    A fact that changes the features must be in its files or in `facts`. A ScopeError names all
    that are in neither.
    """
    files, notes = find_weights(model), LoadNotes(facts)
    try:
        backbone = _vit_or_pooled(files, image_size, notes)
        notes.require_stated()
    except ScopeError as error:
        raise ScopeError(f"model={model} cannot be used. {error}") from None
    for message in notes.messages():
        log.warning("Warning: model=%s. %s", model, message)
    return backbone


def random_backbone(
    model: str, image_size: int | None = None, facts: StatedFacts = NO_FACTS, smallest: bool = False
) -> Backbone:
    """Build the architecture of `model` with random weights, for counting and timing only.

    With `smallest`, or without `image_size`, a ViT takes images of two patches a side.
    """
    files = find_weights(_SAME_ARCHITECTURE.get(model, model), weights=False)
    try:
        return _random_vit(files, None if smallest else image_size, facts)
    except building.NotPlainError:
        return pooled.random_timm(_with_architecture(files, facts).config, image_size or 224)


def _random_vit(files: WeightFiles, image_size: int | None, facts: StatedFacts) -> Backbone:
    notes, stored = LoadNotes(facts), None
    if files.weights:
        files, stored = _opened(files, notes)
    else:
        files = _with_architecture(files, facts)
    config = files.config
    state = _timm_named(stored, config)[0] if stored else {}
    if image_size is None:
        image_size = 2 * building.empty_vit(config, state, 224, notes).patch_embed.patch_size[0]
    if stored:
        return dataclasses.replace(_load(files, stored, image_size, notes), text=None)
    vit = building.empty_vit(config, state, image_size, notes)
    if (width := _projected_width(config)) and facts.projection is not False:
        vit.head = nn.Linear(vit.embed_dim, width)
    if timm_format.is_eva(config):
        rotary.prepare(vit.eval())
    else:
        for tensor in vit.to_empty(device="cpu").parameters():
            nn.init.normal_(tensor, std=0.02)
    return ViTBackbone.of(vit.requires_grad_(False).eval(), NAMED["half"], "random")


def _vit_or_pooled(files: WeightFiles, image_size: int, notes: LoadNotes) -> Backbone:
    """Any of timm's models that is not a plain ViT is used for its pooled features."""
    named = _with_architecture(files, notes.facts)
    name = str(named.config.get("architecture", ""))
    if not timm.is_model(name):
        return _load(*_opened(files, notes), image_size, notes)
    if timm_format.may_be_plain(name):
        with contextlib.suppress(building.NotPlainError):
            return _load(*_opened(files, notes), image_size, notes)
    return pooled.load_timm(named, image_size, notes)


def _opened(files: WeightFiles, notes: LoadNotes) -> tuple[WeightFiles, Stored]:
    """The tensors, and the files with the one config that is about them."""
    stored, given = find_vit(files.weights, notes), notes.facts
    whole = stored.beside("visual", "visual.trunk") or {}
    if OPEN_CLIP in files.config and not given.guesses and _is_open_clips(stored, files.config):
        files, notes.facts = open_clip_format.applied(files, given)
        files = dataclasses.replace(files, is_config_borrowed=False)
    else:
        config = {key: value for key, value in files.config.items() if key != OPEN_CLIP}
        files = dataclasses.replace(files, config=config)
    is_projected = whole.keys() & {"visual.proj", "visual.head.proj.weight"}
    if is_projected and notes.facts.projection is None and not given.guesses:
        notes.facts = dataclasses.replace(notes.facts, projection=True)
    return _with_architecture(files, given), stored


def _is_open_clips(stored: Stored, config: dict[str, Any]) -> bool:
    """A folder may hold one model in several libraries' formats, each with its own config."""
    is_tower = stored.beside("visual", "visual.trunk") is not None
    return is_tower or not config.keys() & {"architecture", "model_type"}


def _load(files: WeightFiles, stored: Stored, image_size: int, notes: LoadNotes) -> Backbone:
    config = files.config
    state, hashed = _timm_named(stored, config)
    heads = stored.arguments.get("num_heads")
    if isinstance(heads, int) and not config and notes.facts.heads is None:
        notes.facts = dataclasses.replace(notes.facts, heads=heads)
    from_transformers = transformers_format.is_transformers_state(stored.state)
    resize_as = transformers_format.kind_of(config) if from_transformers else None
    vit = building.filled_vit(config, state, image_size, notes, resize_as)
    if warning := size_warning(vit, config, state):
        notes.warnings.append(warning)
    self_supervised = stored.is_self_supervised or bool(stored.arguments)
    mean, std = normalisation(files, state, self_supervised, notes)
    fingerprint = _fingerprint(hashed, vit, notes)
    text = TextTower(files) if _meets_text(config, stored, vit) else None
    return ViTBackbone.of(vit.requires_grad_(False).eval(), (mean, std), fingerprint, text)


def _meets_text(config: dict[str, Any], stored: Stored, vit: Any) -> bool:
    """Whether it has a text tower, and is read so that its features can be compared with it."""
    kind = config.get("model_type")
    if kind not in transformers_format.WITH_TEXT or TOKEN_TABLE not in stored.everything:
        return False
    if kind == "clip":
        return vit.global_pool == "token" and isinstance(vit.head, nn.Linear)
    return bool(vit.global_pool == "map")


def _with_architecture(files: WeightFiles, facts: StatedFacts) -> WeightFiles:
    if not facts.architecture:
        return files
    name = facts.architecture.partition(".")[0]
    timm_format.check_name(name)
    others = {key: value for key, value in files.config.items() if key == OPEN_CLIP}
    if "." in facts.architecture:  # a tag names weights, and with them their normalisation
        config = timm_config(facts.architecture) | others
        return dataclasses.replace(files, config=config, is_config_borrowed=False)
    kept = {k: v for k, v in timm_format.stated(files.config).items() if k in ("mean", "std")}
    config = {"architecture": name, "pretrained_cfg": kept} | others
    return dataclasses.replace(files, config=config)


def _timm_named(stored: Stored, config: dict[str, Any]) -> tuple[State, State]:
    """The tensors to load, and those to hash. Stored models rely on what the second holds."""
    try:
        if transformers_format.is_transformers_state(stored.state):
            hashed = _floats(transformers_format.to_timm_names(stored.state))
            state = transformers_format.to_timm_shapes(hashed)
            projection = (stored.beside("vision_model") or {}).get("visual_projection.weight")
        else:
            state = _floats(stored.state)
            whole = stored.beside("visual", "visual.trunk", "vision_encoder")
            hashed = state if whole is None else _floats(whole)
            projection = (whole or {}).get("visual.head.proj.weight")  # OpenCLIP's
            if OPEN_CLIP in config and whole and "visual.head.proj.bias" in whole:
                state = state | {"head.bias": whole["visual.head.proj.bias"].float()}
        if projection is not None:
            state = state | {"head.weight": projection.float()}
        if not timm_format.is_eva(config):
            state = timm_format.to_timm_names(state)
        return open_clip_format.finished(state, config) if OPEN_CLIP in config else state, hashed
    except KeyError as error:
        raise ScopeError(f"It is not a complete ViT: {error} is missing.") from None


def _floats(state: State) -> State:
    return {name: tensor.detach().float() for name, tensor in state.items()}


def _fingerprint(hashed: State, vit: Any, notes: LoadNotes) -> str:
    """A ViT that gives its plain class token has its tensors' hash, as in the first release."""
    state = {name: one for name, one in hashed.items() if not name.startswith(building.HEADS)}
    state |= {k: v for k, v in vit.state_dict().items() if k.startswith(building.HEADS)}
    stated = {k: getattr(notes.facts, k) for k in ("heads", "activation", "norm_eps")}
    stated["architecture"] = notes.facts.architecture
    stated["pooling"] = vit.global_pool != "token" and vit.global_pool
    if marks := notes.marks | {key: value for key, value in stated.items() if value}:
        state[json.dumps(marks, sort_keys=True)] = torch.zeros(0)
    return fingerprint_of(state)


def _projected_width(config: dict[str, Any]) -> int | None:
    """As far as a config alone tells."""
    if config.get("model_type") == "clip" or "WithProjection" in str(config.get("architectures")):
        return int(config.get("projection_dim", 512))
    entry = timm_format.registered(config)
    is_projected = timm_format.is_clip(config) and "ft_" not in entry.get("tag", "")
    return entry.get("num_classes") if is_projected else None
