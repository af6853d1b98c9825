"""Whether an upload's numbers can be what honest work gave, judged by their size alone.

A site applies these bounds to its own upload before it leaves, and the server to each upload or
to their secure sum. They come from counts, the backbone and the optimiser, never from comparing
sites, so a site with an unusual style is not suspect. They stop faults, and not liars.
"""

import math
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np

from scope_flwr import wire
from scope_flwr.algorithms import Arrays
from scope_flwr.config import Settings
from scope_flwr.protocol.checks import Refused

# Each is a multiple of what the backbone gives for a test pattern. Features come out of a
# normalisation, and so vary little in length. The blocks' tokens do not, and training moves them.
MOST_FEATURE_LENGTH, MOST_TOKEN_SIZE = 8, 100
MOST_GROWTH = 30  # of a model's root mean square in one round, whatever the optimiser
TOO_LARGE = "too large to be those of its images"
_ADAM_STEP = 3  # Adam moves a value by about the rate in a step, and never by much more than this
_ROUNDING = 1.001
_OF_ALL_METHODS = (wire.COUNT, wire.HEAD, wire.PRIVATE_HEAD, wire.ASSESS)


@dataclass(frozen=True)
class Scale:
    """How large a frozen backbone's numbers usually are."""

    feature_length: float
    token_size: float  # the root mean square, in the block where it is largest
    rate: float  # the most by which `relative_lr` multiplies the rate


@dataclass(frozen=True)
class Bounds:
    """What is known of an upload before it is looked at.

    Attributes:
        images: The training images behind it.
        head_weight: The most that they can weigh together in the closed-form head.
        start: The model that the round began with.
        steps: The most steps that a site takes in the round.
        scale: The backbone's, if it is a frozen one.
        is_plain: Whether the sites train `start` with the settings' own optimiser, and no more.
        is_noisy_head: With differential privacy, whether the head's sums can be these sites'.
    """

    images: int
    head_weight: float
    start: Arrays
    steps: int
    scale: Scale | None
    is_plain: bool
    is_noisy_head: Callable[[Arrays], bool] | None = None


def most_steps(settings: Settings, images: int) -> int:
    """Return the most steps that a site with that many training images takes in a round."""
    return settings.round_steps(images, classes=sys.maxsize)


def check_sizes(
    kind: str, sections: Mapping[str, Arrays], bounds: Bounds, settings: Settings
) -> None:
    """Raise Refused for the first section that is too large. The reason holds no value of it.

    `kind` is the exchange's. In a method's own exchange, a section's name can mean anything.
    """
    is_scopes = kind == wire.TRAIN and "elma_temp" in settings.traits.reads
    wide = {
        name: {key: np.asarray(array, np.float64) for key, array in arrays.items()}
        for name, arrays in sections.items()
        if kind in _OF_ALL_METHODS or (is_scopes and name == "moments")
    }
    length = MOST_FEATURE_LENGTH * bounds.scale.feature_length if bounds.scale else math.inf
    tokens = MOST_TOKEN_SIZE * bounds.scale.token_size if bounds.scale else math.inf
    growth = _Growth(sections.get("model", {}), bounds.start)
    if growth.is_too_much and "moments" in wide:
        tokens = math.inf  # Such weights give any tokens, and it is they that are judged.
    checks: dict[str, tuple[str, Callable[[Arrays], bool]]] = {
        "counts": ("class counts", lambda sums: sums["classes"].max() <= _ROUNDING * bounds.images),
        "features": (
            "sums of features",
            lambda sums: _class_sums_fit(sums, wide["counts"], length),
        ),
        "head": ("sums for the head", lambda sums: _head_fits(sums, bounds.head_weight, length)),
        "directions": ("class directions", _directions_fit),
        "moments": ("moments", lambda sums: _moments_fit(sums, tokens)),
        "centred": ("class means", lambda sums: _centre_fits(sums, bounds.images, length)),
        "familiar": ("second moments", lambda sums: _familiar_fits(sums["gram"], bounds.images)),
    }
    if bounds.is_noisy_head:
        checks["head"] = ("sums for the head", bounds.is_noisy_head)
    for name, (what, fits) in checks.items():
        if name in wide and not fits(wide[name]):
            raise Refused(f"its {what} are {TOO_LARGE}")
    if grown := _overgrown(growth, bounds, settings):
        raise Refused(
            f"its weights, {grown} among them, are far larger than a round of training makes them. "
            "Its machine may be faulty, or lr too high"
        )


def _class_sums_fit(features: Arrays, counts: Arrays, length: float) -> bool:
    lengths = np.linalg.norm(features["sums"], axis=1)
    return bool((lengths <= length * np.maximum(counts["classes"], 1)).all())


def _head_fits(head: Arrays, most_weight: float, length: float) -> bool:
    """A target is at most 1 in size, so by Cauchy and Schwarz the trace bounds all the rest."""
    gram, cross = head["gram"], head["cross"]
    weight, trace = gram[-1, -1], np.trace(gram)
    return bool(
        0 <= weight <= _ROUNDING * most_weight
        and trace <= (length**2 + 1) * weight + 1
        and np.linalg.norm(gram) <= _ROUNDING * trace + 1
        and np.square(cross).sum(axis=0).max() <= _ROUNDING * trace * weight + 1
    )


def _directions_fit(directions: Arrays) -> bool:
    """Each site's have a mean square length of 1."""
    sites = directions["sites"]
    is_whole = np.allclose(sites, sites.round()) and sites.min() >= 0
    return bool(is_whole and np.square(directions["sums"]).sum() <= _ROUNDING * sites.sum() ** 2)


def _moments_fit(moments: Arrays, tokens: float) -> bool:
    squares = np.square(moments["mean"]) + moments["var"]
    return bool(squares.mean(axis=-1).max(initial=0) <= tokens**2)


def _centre_fits(centred: Arrays, images: int, length: float) -> bool:
    """A site adds each of its classes' means once, and its shift."""
    sites, (scatter, freedom) = max(centred["counts"].max(), 1), centred["scatter"]
    longest = np.linalg.norm(np.vstack([centred["sums"], centred["shift"]]), axis=1).max()
    is_counted = max(sites, freedom) <= images
    return bool(is_counted and longest <= length * sites and scatter <= length**2 * images)


def _familiar_fits(gram: np.ndarray, images: int) -> bool:
    """Each image adds a vector of length 1, with a 1 appended."""
    return bool(np.linalg.norm(gram) <= _ROUNDING * 2 * images)


class _Growth:
    """The sizes of a model's trained arrays, beside those of its start."""

    def __init__(self, model: Arrays, start: Arrays) -> None:
        # Batch normalisation's statistics follow the images, and not the optimiser.
        names = [name for name in model if name in start and ".running_" not in name]
        self.now, self.size = _sizes(model, names)
        self.before, at_start = _sizes(start, names)
        self.is_too_much = bool(at_start) and self.size / at_start > MOST_GROWTH


def _overgrown(growth: _Growth, bounds: Bounds, settings: Settings) -> str | None:
    """The name of an array that shows it, if the model has grown more than it can."""
    now, reach = growth.now, 0.0
    if settings.optimizer != "sgd":  # A step of Muon's is no larger than one of Adam's.
        relative = bounds.scale.rate if bounds.scale and settings.relative_lr else 1
        rate = settings.lr * max(1, settings.head_lr_scale, relative)
        # Past this, the decay itself overshoots and makes the weights grow in every step.
        reach = _ADAM_STEP * rate * bounds.steps if rate * settings.weight_decay <= 2 else math.inf
        if bounds.is_plain:
            return next((n for n in now if now[n] > 2 * growth.before[n] + reach), None)
    return max(now, key=now.__getitem__) if growth.is_too_much and growth.size > reach else None


def _sizes(arrays: Arrays, names: list[str]) -> tuple[dict[str, float], float]:
    """The root mean square of each named array, and that of all their values."""
    squares = {name: np.square(arrays[name], dtype=np.float64).sum() for name in names}
    each = {name: math.sqrt(squares[name] / max(arrays[name].size, 1)) for name in names}
    values = sum(arrays[name].size for name in names)
    return each, math.sqrt(sum(squares.values()) / max(values, 1))
