"""Starting values, drawn with NumPy so that every device gets the same ones."""

import math

import numpy as np

from scope_flwr.algorithms import Arrays
from scope_flwr.algorithms.layout import (
    HEAD_BIAS,
    HEAD_WEIGHT,
    RULE_U,
    RULE_V,
    SLICES,
    Layout,
)
from scope_flwr.seeding import derive_rng


def fixed_rule(seed: int) -> Arrays:
    """Two orthogonal matrices. Every client derives them, so they are neither trained nor sent."""
    rule = {}
    for name in (RULE_U, RULE_V):
        q, r = np.linalg.qr(derive_rng(seed, name).standard_normal((SLICES, SLICES)))
        # QR fixes q only up to its columns' signs, which differ between LAPACK builds.
        rule[name] = np.ascontiguousarray(q * np.sign(np.diag(r)), np.float32)
    return rule


def starting_values(layout: Layout, seed: int, owner: str = "") -> Arrays:
    """Every array of the model. Clients with different `owner` names start apart.

    A trained rule starts near zero and mutes the experts, as published. A fixed rule is
    orthogonal, so there B starts at zero instead.
    """

    def uniform(name: str, shape: tuple[int, ...], bound: float) -> np.ndarray:
        return derive_rng(seed, "start", owner, name).uniform(-bound, bound, shape)

    linear_bound, head_bound = 1 / math.sqrt(layout.width), 1 / math.sqrt(layout.head_inputs)
    values = {
        HEAD_WEIGHT: uniform(HEAD_WEIGHT, (layout.classes, layout.head_inputs), head_bound),
        HEAD_BIAS: np.zeros(layout.classes),
    }
    for name, shape in layout.decoder_shapes.items():
        is_zero = name.startswith("decoder.out") or name.endswith("bias")
        values[name] = uniform(name, shape, 0 if is_zero else math.sqrt(6 / math.prod(shape[1:])))
    if layout.train_rule:
        values |= {name: uniform(name, (SLICES, SLICES), 0.01) for name in (RULE_U, RULE_V)}
    else:
        values |= fixed_rule(seed)
    scales = {"a": 1.0, "b": 1.0} if layout.train_rule else {"a": 0.5, "b": 0.0}
    # Signatures as small as the published ones would be turned right round by every step.
    spread = 1 if layout.low_rank else 0.01
    for slot in layout.slots:
        for field, shape in layout.fields(slot).items():
            name = slot.array(field)
            if layout.lora_scale:
                values[name] = uniform(name, shape, linear_bound if field == "a" else 0)
            elif layout.low_rank and field in scales:  # A keeps a token's size, and B is zero.
                values[name] = uniform(name, shape, math.sqrt(3) * linear_bound * (field == "a"))
            elif field in scales:  # Glorot with gain √2, slice by slice
                values[name] = uniform(name, shape, scales[field] * math.sqrt(12 / sum(shape[2:])))
            elif field in ("router_weight", "router_bias"):
                values[name] = uniform(name, shape, linear_bound)
            elif field == "signatures":
                values[name] = derive_rng(seed, "start", owner, name).normal(0, spread, shape)
            else:
                values[name] = np.full(shape, math.log(2) if field == "temperature" else 0.0)
    return {name: value.astype(np.float32) for name, value in values.items()}
