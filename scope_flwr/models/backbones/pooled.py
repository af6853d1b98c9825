"""Backbones that are used for their pooled features alone: timm's CNNs, and a user's own."""

import copy
import dataclasses
import json
from typing import Any

import timm
import torch
from torch import Tensor, nn

from scope_flwr.errors import ScopeError, explain
from scope_flwr.models.backbones import State, fingerprint_of, timm_format
from scope_flwr.models.backbones.checkpoints import read_weights
from scope_flwr.models.backbones.facts import LoadNotes
from scope_flwr.models.backbones.kinds import Backbone
from scope_flwr.models.backbones.normalisation import NAMED, normalisation
from scope_flwr.models.weight_files import WeightFiles

_FACTS_OF_VITS = ("key", "heads", "activation", "norm_eps", "pooling", "projection")


def load_timm(files: WeightFiles, image_size: int, notes: LoadNotes) -> Backbone:
    """Load one of timm's models without its classifier. Every other tensor must load."""
    name = files.config["architecture"]
    if stated := [fact for fact in _FACTS_OF_VITS if getattr(notes.facts, fact)]:
        raise ScopeError(f"backbone_{stated[0]} is for a plain ViT, and {name} is none.")
    model = _empty(files.config, image_size)
    named = model.pretrained_cfg.get("classifier") or ()
    heads = tuple(f"{head}." for head in ([named] if isinstance(named, str) else named))
    needed = model.state_dict()
    state = {
        key: tensor
        for key, tensor in read_weights(files.weights).items()
        if key in needed or not key.startswith(heads)
    }
    try:
        model.load_state_dict(state)
    except RuntimeError as error:
        cause = " ".join(str(error).split())[:400]
        raise ScopeError(f"Its weights do not fit {name}: {cause}") from None
    mean, std = normalisation(files, state, False, notes)
    width = _tried(model, image_size).shape[1]
    return Backbone(model, mean, std, _fingerprint(state, name), width, code=repr(model))


def random_timm(config: dict[str, Any], image_size: int) -> Backbone:
    """Build one of timm's models with random weights."""
    model = _empty(config, image_size)
    return Backbone(model, *NAMED["half"], "random", _tried(model, image_size).shape[1])


def users_backbone(maker: Any, image_size: int, code: str) -> Backbone:
    """Freeze what `backbone=` gives: a module from pixels in [0, 1] to batch × width features.

    Args:
        maker: The module, or something that returns it when it is called with no arguments.
        image_size: The side of the images that it will get.
        code: A digest of the user's source, so that an edit is not served old features.
    """
    try:
        module = copy.deepcopy(maker) if isinstance(maker, nn.Module) else maker()
    except Exception as error:  # A user's function can raise anything.
        raise ScopeError(explain(error)) from error
    if not isinstance(module, nn.Module):
        raise ScopeError(f"It must return a torch.nn.Module, and not a {type(module).__name__}.")
    features = _tried(module.cpu().float().requires_grad_(False).eval(), image_size)
    settings = dataclasses.asdict(maker) if dataclasses.is_dataclass(type(maker)) else {}
    fingerprint = _fingerprint(module.state_dict(), json.dumps(settings, sort_keys=True))
    # The features of a test pattern also notice an edit in a file that the user's one imports.
    code += fingerprint_of({"features": features})
    return Backbone(module, (0.0,) * 3, (1.0,) * 3, fingerprint, features.shape[1], code=code)


def _empty(config: dict[str, Any], image_size: int) -> Any:
    name, arguments = config["architecture"], timm_format.model_arguments(config)
    arguments["num_classes"] = 0
    if getattr(timm.get_pretrained_cfg(name), "fixed_input_size", False):
        arguments["img_size"] = image_size
    try:
        with torch.random.fork_rng(devices=[]):
            model = timm.create_model(name, **arguments)
    except (TypeError, AssertionError, ValueError) as error:
        raise ScopeError(f"timm cannot build it for image_size={image_size}: {error}.") from None
    return model.requires_grad_(False).eval()


@torch.no_grad()
def _tried(module: nn.Module, size: int) -> Tensor:
    """Return the features of two test patterns, or raise if they cannot feed a head."""
    pixels = torch.rand(2, 3, size, size, generator=torch.Generator().manual_seed(0))
    try:
        features = module(pixels)
    except Exception as error:  # Each architecture fails in its own way.
        raise ScopeError(f"It fails on images of image_size={size}. {explain(error)}") from error
    if not isinstance(features, Tensor) or features.ndim != 2 or len(features) != len(pixels):
        given = tuple(features.shape) if isinstance(features, Tensor) else type(features).__name__
        raise ScopeError(f"It must give a tensor of batch × width, and two images gave {given}.")
    if not features.isfinite().all():
        raise ScopeError("Its features hold NaN or infinity.")
    return features


def _fingerprint(state: State, mark: str) -> str:
    return fingerprint_of({**state, mark: torch.zeros(0)})
