"""Test a declaration of expert layers against the model itself."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from scope_flwr.algorithms import Arrays, elma
from scope_flwr.errors import ScopeError
from scope_flwr.seeding import derive_rng
from scope_flwr.strategies.plugin.experts import Experts

# A real mistake must show this many times more clearly than rounding is allowed to.
MARGIN = 4


def check_expert_layers(
    layers: Sequence[elma.ExpertAxes],
    arrays: Mapping[str, Any],
    forward: Callable[[Arrays], Any],
    *,
    tolerance: float | None = None,
) -> None:
    """Raise a ScopeError unless renumbering each layer's experts leaves the output unchanged.

    `forward` loads the NumPy arrays it is given and returns the output for one fixed batch. Its
    last call is with the original values. `tolerance` is a share of the largest output, and by
    default follows from the floating-point type.
    """
    if tolerance is not None and not 0 < tolerance < 1:
        raise ScopeError(f"tolerance must be between 0 and 1, not {tolerance}.")
    # Copies: a state_dict shares its memory with the model that `forward` overwrites.
    given = {name: _copy(name, value) for name, value in arrays.items()}
    experts = Experts(layers, given)
    if not experts.layers:
        raise ScopeError("There are no expert layers to check.")

    def output(stacked: Arrays) -> np.ndarray:
        model = {name: array.copy() for name, array in experts.unstack(stacked).items()}
        if isinstance(found := forward(model), tuple | dict):
            kind = type(found).__name__
            raise ScopeError(f"`forward` must return one array, such as the logits, not a {kind}.")
        return _copy("The output", found)

    original = experts.stack(given)
    probe = experts.stack({name: _varied(name, array) for name, array in given.items()})
    try:
        expected = output(probe)
        if not expected.size or not np.isfinite(expected).all():
            raise ScopeError("The output is empty, or holds NaN or infinity.")
        limit = (tolerance or _rounding([expected, *given.values()])) * np.abs(expected).max()

        def change(stacked: Arrays) -> float:
            changed = output(stacked)
            if changed.shape != expected.shape or not np.isfinite(changed).all():
                return np.inf
            return float(np.abs(changed.astype(np.float64) - expected).max())

        if change(probe) > limit:
            raise ScopeError(
                "The same arrays gave two different outputs. Use one fixed batch, and turn "
                "dropout and router noise off, as model.eval() does."
            )
        problems = []
        for layer in experts.layers:
            size = experts.sizes[layer.name]
            # One cycle through all the experts: unlike a swap, it is not its own inverse.
            cycle = {layer.name: np.roll(np.arange(size), 1)}
            moved = elma.permute(probe, [layer], cycle)
            if (gap := change(moved)) > limit:
                problems.append(
                    f"Expert layer '{layer.name}' is declared wrongly: renumbering its experts "
                    f"changed the output by {gap:.3g}, where {limit:.3g} is allowed. An axis is "
                    f"wrong, or an array is left out.{_suspects(given, experts.declared, size)}"
                )
            elif _identical(original, layer, cycle):
                problems.append(
                    f"Expert layer '{layer.name}' cannot be checked: its experts are identical. "
                    "Give them different values."
                )
            elif change(probe | {layer.signatures: moved[layer.signatures]}) <= MARGIN * limit:
                problems.append(
                    f"Expert layer '{layer.name}' cannot be checked: the output hardly changes "
                    "even when tokens go to the wrong experts. `forward` must load the arrays it "
                    "is given, and return logits or features that depend on this layer."
                )
        if problems:
            raise ScopeError("\n".join(problems))
    finally:
        forward(given)


def _copy(name: str, value: Any) -> np.ndarray:
    try:
        if hasattr(value, "detach"):  # a torch tensor, without importing torch
            value = value.detach().cpu().numpy()
        array = np.array(value.numpy() if hasattr(value, "numpy") else value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise ScopeError(f"{name} cannot be read as a NumPy array: {error}") from None
    if array.dtype.kind not in "fiub":
        raise ScopeError(f"{name} must be one array of real numbers, not {type(value).__name__}.")
    return array


def _varied(name: str, array: np.ndarray) -> np.ndarray:
    """A bias that starts at zero would pass undeclared, and go wrong once it is trained."""
    if array.dtype.kind != "f" or array.size < 2 or (array != array.flat[0]).any():
        return array
    noise = derive_rng("check", name).uniform(0, 0.2, array.shape)  # a variance stays positive
    return (array + noise).astype(array.dtype)


def _rounding(arrays: Sequence[np.ndarray]) -> float:
    steps = [float(np.finfo(array.dtype).eps) for array in arrays if array.dtype.kind == "f"]
    return max(steps, default=0.0) ** 0.5 / 4


def _identical(stacked: Arrays, layer: elma.ExpertAxes, cycle: elma.Orders) -> bool:
    moved = elma.permute(stacked, [layer], cycle)
    names = [name for name in layer.axes if name != layer.signatures]
    return all(np.array_equal(moved[name], stacked[name]) for name in names)


def _suspects(model: Arrays, declared: set[str], size: int) -> str:
    names = [name for name, array in model.items() if name not in declared and size in array.shape]
    return f" Undeclared, with an axis of {size}: {', '.join(names[:8])}." if names else ""
