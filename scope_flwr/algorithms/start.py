"""Starting values, drawn with NumPy so that every device gets the same ones."""

import math

import numpy as np

from scope_flwr.algorithms import Arrays
from scope_flwr.algorithms.layout import HEAD_BIAS, HEAD_WEIGHT, POOLING, RULE_U, RULE_V, Layout
from scope_flwr.errors import SharedError
from scope_flwr.parts.experts import SLICES
from scope_flwr.seeding import derive_rng


def fixed_rule(seed: int) -> Arrays:
    """Return the Kronecker rule as two orthogonal matrices, which every site derives alike."""
    rule = {}
    for name in (RULE_U, RULE_V):
        q, r = np.linalg.qr(derive_rng(seed, name).standard_normal((SLICES, SLICES)))
        # QR fixes q only up to its columns' signs, which differ between LAPACK builds.
        rule[name] = np.ascontiguousarray(q * np.sign(np.diag(r)), np.float32)
    return rule


def starting_values(layout: Layout, seed: int, owner: str = "") -> Arrays:
    """Return every array of the model. Sites with different `owner` names start apart."""

    def uniform(name: str, shape: tuple[int, ...], bound: float) -> np.ndarray:
        return derive_rng(seed, "start", owner, name).uniform(-bound, bound, shape)

    head_shape = (layout.classes, layout.head_inputs)
    values = {
        HEAD_WEIGHT: uniform(HEAD_WEIGHT, head_shape, 1 / math.sqrt(layout.head_inputs)),
        HEAD_BIAS: np.zeros(layout.classes),
    }
    for name, shape in layout.decoder_shapes.items():
        is_zero = name.startswith("decoder.out") or name.endswith("bias")
        values[name] = uniform(name, shape, 0 if is_zero else math.sqrt(6 / math.prod(shape[1:])))
    if layout.has_attention:
        values[POOLING] = np.zeros(layout.head_inputs)
    if layout.train_rule:
        values |= {name: uniform(name, (SLICES, SLICES), 0.01) for name in (RULE_U, RULE_V)}
    elif layout.has_rule:
        values |= fixed_rule(seed)
    for slot in layout.slots:
        for field, shape in layout.fields(slot).items():
            rng = derive_rng(seed, "start", owner, name := slot.array(field))
            values[name] = np.asarray(layout.part.start(field, shape, rng))
            if values[name].shape != tuple(shape):
                raise SharedError(
                    f"The trainable part starts '{field}' with the shape {values[name].shape}, "
                    f"and its `shapes` gives {shape}."
                )
    return {name: value.astype(np.float32, order="C") for name, value in values.items()}
