"""The one way from a run's settings to its backbone."""

import dataclasses
from collections.abc import Hashable
from typing import Any, NamedTuple

from scope_flwr.config import VIT, Settings, extensions
from scope_flwr.config.groups.run import FROM_TIMM
from scope_flwr.errors import ScopeError
from scope_flwr.models.backbone import load_backbone, random_backbone
from scope_flwr.models.backbones.facts import StatedFacts
from scope_flwr.models.backbones.kinds import Backbone, ViTBackbone
from scope_flwr.models.backbones.normalisation import as_text
from scope_flwr.models.backbones.pooled import users_backbone
from scope_flwr.models.encoders import InitialWeights, timm_start


class StoredBackbone(NamedTuple):
    """What a model file says of the backbone that the model was trained on."""

    fingerprint: str
    mean: tuple[float, ...]
    std: tuple[float, ...]
    architecture: str = ""


def open_backbone(
    settings: Settings, *, model: str | None = None, stored: StoredBackbone | None = None
) -> Any:
    """Return the run's `Backbone` on the CPU, or the start of a network that is trained whole.

    Args:
        settings: The run's settings.
        model: Where the weights lie, in the place of `settings.model`.
        stored: For a finished model, what its file says. The normalisation is taken from it,
            and weights with another fingerprint are refused.
    """
    model = model or settings.model
    if settings.network != VIT:
        if stored:  # All its weights are in the model file.
            return InitialWeights(*stored)
        is_timms = settings.network in FROM_TIMM
        return (
            timm_start(settings.network, model, settings.pretrained)
            if is_timms
            else InitialWeights()
        )
    if settings.backbone:
        backbone = _users(settings)
        if stored and backbone.fingerprint != stored.fingerprint:
            raise ScopeError(
                f"backbone={settings.backbone} no longer gives the weights that this model was "
                "trained on."
            )
        return backbone
    facts = StatedFacts.of(settings)
    if stored:
        facts = dataclasses.replace(facts, normalisation=as_text((stored.mean, stored.std)))
    backbone = load_backbone(model, settings.image_size, facts)
    if stored and backbone.fingerprint != stored.fingerprint:
        raise ScopeError(
            f"The weights of {model} are not those that this model was trained on. Give the "
            "original weights with --model, or model= in Python."
        )
    return backbone


def backbone_key(settings: Settings) -> Hashable:
    """Return a value that is equal for two runs only if they open the same backbone."""
    if settings.network == VIT and settings.backbone:
        maker = extensions.BACKBONES.imported(settings.backbone)
        fields = dataclasses.fields(maker) if dataclasses.is_dataclass(maker) else ()
        values = tuple(getattr(settings, field.name) for field in fields if field.init)
        return settings.backbone, _digest(settings), values, settings.image_size
    named = (settings.network, settings.model, settings.image_size, settings.pretrained)
    return *named, StatedFacts.of(settings)


def backbone_for_counting(settings: Settings, full_size: bool) -> tuple[Any, int]:
    """Return a backbone of the right shapes without downloading weights, and its images' side.

    Unless `full_size` is true, the images are as small as the backbone is known to take.
    """
    size = settings.image_size
    if settings.network != VIT:
        return open_backbone(settings.replace(pretrained=False)), size if full_size else 8
    if settings.backbone:
        return _users(settings), size
    backbone = random_backbone(
        settings.model, size, StatedFacts.of(settings), smallest=not full_size
    )
    is_vit = isinstance(backbone, ViTBackbone)
    return backbone, backbone.module.patch_embed.img_size[0] if is_vit else size


def _users(settings: Settings) -> Backbone:
    maker = extensions.BACKBONES.built(settings)
    try:
        return users_backbone(maker, settings.image_size, _digest(settings))
    except ScopeError as error:
        raise ScopeError(f"backbone={settings.backbone} cannot be used. {error}") from error


def _digest(settings: Settings) -> str:
    return extensions.digests({"backbone": settings.backbone})["backbone"]
