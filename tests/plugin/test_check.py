"""The check of a declaration, on a model written in NumPy."""

import numpy as np
import pytest

from scope_flwr import ScopeError
from scope_flwr.strategies import ExpertLayer, check_expert_layers

X = np.random.default_rng(0).normal(size=(64, 3))
STACKED = ExpertLayer("first", "gate1", {"gate1": 1, "bias1": 0, "experts1": 0})
LISTED = ExpertLayer("second", "gate2", {"gate2": 1}, ["experts2.{}"])


def arrays(dtype=np.float32):
    """Every axis has length 3, so that no mistake shows in the shapes."""
    rng = np.random.default_rng(1)
    names = ["gate1", "gate2", *(f"experts2.{e}.weight" for e in range(3))]
    values = {name: rng.normal(size=(3, 3)) for name in names}
    values |= {"bias1": np.zeros(3), "experts1": rng.normal(size=(3, 3, 3))}
    return {name: value.astype(dtype) for name, value in values.items()}


def mixture(x, scores, experts):
    return np.einsum("ti,tio->to", x, experts[scores.argmax(axis=1)])


def first(model):
    x = X.astype(model["gate1"].dtype)
    return mixture(x, x @ model["gate1"] + model["bias1"], model["experts1"])


def forward(model):
    x = first(model)
    experts = np.stack([model[f"experts2.{e}.weight"] for e in range(3)])
    return mixture(x, x @ model["gate2"], experts)


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_a_right_declaration_passes_and_the_model_is_put_back(dtype):
    calls = []
    given = arrays(dtype)
    check_expert_layers([STACKED, LISTED], given, lambda m: calls.append(m) or forward(m))
    np.testing.assert_equal(calls[-1], arrays(dtype))
    np.testing.assert_equal(given, arrays(dtype))


@pytest.mark.parametrize(
    "axes",
    [
        {"gate1": 0, "bias1": 0, "experts1": 0},
        {"gate1": 1, "bias1": 0, "experts1": 1},
        {"gate1": 1, "experts1": 0},  # the bias is still zero, and must be missed all the same
    ],
)
def test_only_the_wrong_layer_is_named(axes):
    with pytest.raises(ScopeError, match="'first' is declared wrongly") as error:
        check_expert_layers([ExpertLayer("first", "gate1", axes), LISTED], arrays(), forward)
    assert "second" not in str(error.value)
    assert ("bias1" in str(error.value)) == ("bias1" not in axes)


def test_a_model_that_needs_the_inverse_order_is_caught():
    """Router column e serves expert −e mod 3. Swapping experts 1 and 2 would not show that."""

    def mirrored(model):
        return first(model | {"experts1": model["experts1"][[0, 2, 1]]})

    with pytest.raises(ScopeError, match="declared wrongly"):
        check_expert_layers([STACKED], arrays(), mirrored)


def test_a_check_that_proves_nothing_fails():
    same = arrays() | {f"experts2.{e}.weight": arrays()["gate1"] for e in range(3)}
    with pytest.raises(ScopeError, match="'second' cannot be checked: its experts are identical"):
        check_expert_layers([STACKED, LISTED], same, forward)
    with pytest.raises(ScopeError, match=r"^Expert layer 'second' cannot be checked: the output"):
        check_expert_layers([STACKED, LISTED], arrays(), first)
    with pytest.raises(ScopeError, match="must load the arrays"):
        check_expert_layers([STACKED], arrays(), lambda _: forward(arrays()))
    with pytest.raises(ScopeError, match="no expert layers"):
        check_expert_layers([], arrays(), forward)


def test_several_outputs_are_named_as_the_cause():
    with pytest.raises(ScopeError, match="must return one array, such as the logits, not a tuple"):
        check_expert_layers([STACKED], arrays(), lambda model: (forward(model), 0.5))


def test_noise_is_not_taken_for_a_wrong_declaration():
    rng = np.random.default_rng(0)

    def noisy(model):
        return forward(model) + rng.normal(0, 0.01, X.shape)

    with pytest.raises(ScopeError, match="two different outputs"):
        check_expert_layers([STACKED], arrays(), noisy)
    check_expert_layers([STACKED], arrays(), noisy, tolerance=0.02)


def test_experts_of_unequal_shape_are_refused():
    uneven = arrays() | {"experts2.2.weight": np.zeros((3, 4), np.float32)}
    with pytest.raises(ScopeError, match="experts 0 and 2"):
        check_expert_layers([LISTED], uneven, forward)
