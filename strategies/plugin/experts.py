"""A user's declaration of their experts, brought into the stacked form that ELMA works on."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import count

import numpy as np

from scope_flwr.algorithms import Arrays, elma
from scope_flwr.errors import ScopeError, suggest

NUMBER = "{}"


@dataclass(frozen=True)
class ExpertLayer(elma.ExpertAxes):
    """Everything that moves when the experts of one layer are renumbered.

    `signatures` names the array that tells the experts apart, usually the router's weight.
    `axes` maps each array that holds all the experts to its expert axis. `per_expert` lists
    arrays or modules that exist once for each expert, with {} for its number:

        ExpertLayer("moe", "gate.weight", {"gate.weight": 0, "gate.bias": 0}, ["experts.{}"])
    """

    axes: dict[str, int] = field(default_factory=dict)
    per_expert: Sequence[str] = ()


def layer_list(layers: Sequence[elma.ExpertAxes]) -> list[elma.ExpertAxes]:
    """Return the user's declarations as a list, or raise if they are something else."""
    if isinstance(layers, Sequence) and all(isinstance(one, elma.ExpertAxes) for one in layers):
        return list(layers)
    raise ScopeError("The expert layers must be a list of ExpertLayer.")


class Experts:
    """Declarations that are known to fit a model. An expert's own arrays are stacked on axis 0."""

    def __init__(self, layers: Sequence[elma.ExpertAxes], model: Arrays) -> None:
        self.layers: list[elma.ExpertAxes] = []
        self.sizes: dict[str, int] = {}
        self._members: dict[str, list[str]] = {}
        self._names = list(model)
        uses: Counter[str] = Counter()
        for layer in layer_list(layers):
            try:
                uses.update(self._add(layer, model))
            except ScopeError as error:
                raise ScopeError(f"Expert layer '{layer.name}': {error}") from None
        if repeated := [name for name, times in uses.items() if times > 1]:
            raise ScopeError(
                f"'{repeated[0]}' is declared twice. Experts that share a router are one layer."
            )
        self.declared = set(uses)

    def stack(self, model: Arrays) -> Arrays:
        """Return the model with the arrays that exist once for each expert stacked into one."""
        stacked = dict(model)
        for name, members in self._members.items():
            stacked[name] = np.stack([stacked.pop(member) for member in members])
        return stacked

    def unstack(self, stacked: Arrays) -> Arrays:
        """Undo `stack`, and put the arrays in the model's own order."""
        model = dict(stacked)
        for name, members in self._members.items():
            model |= {member: stacked[name][number, ...] for number, member in enumerate(members)}
        return {name: model[name] for name in self._names}

    def _add(self, layer: elma.ExpertAxes, model: Arrays) -> list[str]:
        """Check one layer, and return the names of its arrays."""
        if layer.name in self.sizes:
            raise ScopeError("another layer has the same name.")
        sizes = {name: _length(model, name, axis) for name, axis in layer.axes.items()}
        axes, names = dict(layer.axes), list(layer.axes)
        patterns = layer.per_expert if isinstance(layer, ExpertLayer) else ()
        for pattern in [patterns] if isinstance(patterns, str) else patterns:
            for name, members in _members(model, pattern).items():
                self._members[name] = members
                axes[name], sizes[name] = 0, len(members)
                names += members
        if layer.signatures not in axes:
            raise ScopeError(f"its signatures, '{layer.signatures}', need an entry in `axes`.")
        size = sizes[layer.signatures]
        for name, length in sizes.items():
            if length != size:
                raise ScopeError(
                    f"'{layer.signatures}' has {size} experts, but '{name}' has {length}. "
                    "Check the axes."
                )
        if size < 2:
            raise ScopeError(f"'{layer.signatures}' has fewer than two experts. Check its axis.")
        self.layers.append(elma.ExpertAxes(layer.name, layer.signatures, axes))
        self.sizes[layer.name] = size
        return names


def _length(model: Arrays, name: str, axis: int) -> int:
    if name not in model:
        raise ScopeError(f"the model has no array '{name}'. {suggest(str(name), model)}")
    shape = model[name].shape
    if not isinstance(axis, int) or not -len(shape) <= axis < len(shape):
        raise ScopeError(f"'{name}' has shape {shape}, so no axis {axis!r}.")
    return shape[axis]


def _members(model: Arrays, pattern: str) -> dict[str, list[str]]:
    """Expand "e.{}" to {"e.{}.weight": ["e.0.weight", "e.1.weight"], "e.{}.bias": …}."""
    if NUMBER not in pattern:
        raise ScopeError(f"'{pattern}' needs {NUMBER} in the place of the expert's number.")
    experts: list[dict[str, str]] = []
    for number in count():
        stem = pattern.removesuffix(".").replace(NUMBER, str(number))
        arrays = {
            pattern.removesuffix(".") + name.removeprefix(stem): name
            for name in model
            if name == stem or name.startswith(f"{stem}.")
        }
        if not arrays:
            break
        experts.append(arrays)
    if not experts:
        raise ScopeError(f"the model has no array or module '{stem}'. {suggest(stem, model)}")
    layouts = [
        {key: (model[n].shape, model[n].dtype) for key, n in arrays.items()} for arrays in experts
    ]
    for number, layout in enumerate(layouts):
        if layout != layouts[0]:
            raise ScopeError(
                f"experts 0 and {number} of '{pattern}' differ in their arrays' names, shapes or "
                "types, so they cannot change places."
            )
    return {key: [arrays[key] for arrays in experts] for key in experts[0]}
