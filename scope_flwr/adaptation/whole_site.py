"""Adapt a model to a whole site's unlabelled images.

Unlabelled images cannot show whether they are a site's usual mix or one class in a new style, and
adapting to the second spoils it. So only a caller can say that they are a whole site's.
"""

from dataclasses import dataclass
from typing import Protocol

import numpy as np

from scope_flwr.adaptation.blending import Blending
from scope_flwr.algorithms.correction import fit_correction
from scope_flwr.config.extensions import ADAPTATIONS
from scope_flwr.errors import ScopeError, SharedError, explain
from scope_flwr.inference.account import adapted_by, answered_alone
from scope_flwr.inference.answers import Answers, SiteImages
from scope_flwr.inference.model import Model


class Adaptation(Protocol):
    """What L-TTA, site centring, the correction and a user's own idea have in common."""

    name: str  # For the sentence that tells the user what acted.

    def fit(self, model: Model, images: SiteImages) -> Model:
        """Return a model for the site of `images`, or `model` itself if there is nothing to do."""


class Centring:
    """Takes the shift that the site's style adds to all its features out of the head's bias."""

    name = "site centring"

    def fit(self, model: Model, images: SiteImages) -> Model:
        """Return the model with the shift taken out, as far as that cannot be a mix of classes."""
        centre, features = model.trained.centre, images.features(model)
        if centre is None or not np.isfinite(features).all():
            return model
        weight, bias = model.head
        shift = centre.shift(features, weight)
        return model.with_head(weight, bias - weight @ shift) if shift.any() else model


@dataclass
class Correcting:
    """Fits the correction. A rare class keeps the answers of the `received` head where it can."""

    received: Model
    name: str = "the correction"

    def fit(self, model: Model, images: SiteImages) -> Model:
        """Return the model with a correction, unless the images are too few or give it no work."""
        features, is_calibrated = images.features(model), model.trained.calibration is not None
        uncentre = self.received.head[1] - model.head[1] if model.has_linear_head else np.zeros(1)
        correction = fit_correction(features, model.logits(features), is_calibrated, uncentre)
        if correction is None or not (correction.acts or uncentre.any()):
            return model
        return model.with_parts(correction=correction)


class Outside:
    """A user's own adaptation, as `adaptation=` names it. What it returns is checked."""

    def __init__(self, model: Model) -> None:
        self._adaptation = ADAPTATIONS.built(model.settings)
        self.name = str(model.settings.adaptation).rpartition(":")[2]

    def fit(self, model: Model, images: SiteImages) -> Model:
        """Return what the user's `fit` gives."""
        try:
            fitted = self._adaptation.fit(model, images)
            if not (isinstance(fitted, Model) and fitted.classes == model.classes):
                raise ScopeError("Its `fit` must return a model with the same classes.")
            return fitted.check()
        except Exception as error:  # A user's code can raise anything.
            cause = str(error) if isinstance(error, ScopeError) else explain(error)
            raise SharedError(f"The adaptation {self.name} failed. {cause}") from error


def adaptations_of(model: Model) -> list[Adaptation]:
    """Those that the model's settings ask for, in the order in which they act."""
    settings = model.settings
    steps: list[Adaptation] = [Blending()] if settings.blends else []
    steps += [Centring()] if settings.centres else []
    steps += [Outside(model)] if settings.adaptation else []
    return steps + ([Correcting(model)] if settings.corrects else [])


def adapted(model: Model, images: SiteImages, steps: list[Adaptation] | None = None) -> Answers:
    """Return the answers of the model once it has adapted to `images`.

    Args:
        model: As it was received.
        images: A whole site's. Adaptations read them from the start, so their order must not
            follow the classes.
        steps: In place of `adaptations_of(model)`.
    """
    if not model.settings.adapts:
        return Answers(model, images, answered_alone(model))
    fitted, acted = model, []
    for step in adaptations_of(model) if steps is None else steps:
        before, fitted = fitted, step.fit(fitted, images)
        acted += [step.name] * (fitted is not before)
    return Answers(fitted, images, adapted_by(acted), received=model)
