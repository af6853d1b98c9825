"""Muon (Jordan et al., 2024): a matrix moves as far along each of its gradient's directions.

Torch's own takes only 2-D parameters, one at a time, and computes in bfloat16, which many CPUs
only emulate. This one takes stacks of experts, and all matrices of one shape at once.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

# The root mean square of a step, over the rate, so that one `lr` suits AdamW too. At the usual
# rate, steps twice as large make DINOv2's features collapse within a round.
STEP_SIZE = 0.07
_ITERATIONS = 6
_COEFFICIENTS = (3.4445, -4.7750, 2.0315)  # The authors', which raise small values fastest.


class Muon(torch.optim.Optimizer):
    """Muon with Nesterov's momentum, and with weight decay as in AdamW."""

    def __init__(self, groups: Sequence[dict[str, Any]], momentum: float, decay: float) -> None:
        super().__init__(groups, {"lr": 0, "momentum": momentum, "weight_decay": decay})

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        by_shape = defaultdict(list)
        for group in self.param_groups:
            for parameter in group["params"]:
                if (gradient := parameter.grad) is None:
                    continue
                state, momentum = self.state[parameter], group["momentum"]
                state["sum"] = gradient.add(state.get("sum", 0), alpha=momentum)
                direction = as_matrix(gradient.add(state["sum"], alpha=momentum))
                by_shape[direction.shape].append((parameter, group, direction))
        for shape, members in by_shape.items():
            steps = orthogonalised(torch.stack([direction for _, _, direction in members]))
            for (parameter, group, _), step in zip(members, steps, strict=True):
                parameter.mul_(1 - group["lr"] * group["weight_decay"])
                size = group["lr"] * STEP_SIZE * max(shape) ** 0.5
                parameter.sub_(step.reshape(parameter.shape), alpha=size)


def as_matrix(tensor: Tensor) -> Tensor:
    """Flatten a parameter. Stacked experts become one matrix, so that they move apart."""
    return tensor.flatten(0, 1) if tensor.ndim == 3 else tensor.flatten(1)


def orthogonalised(matrices: Tensor) -> Tensor:
    """Bring each matrix's singular values near to 1, by the Newton–Schulz iteration."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalised(matrices.mT).mT
    first, third, fifth = _COEFFICIENTS
    # Each iteration multiplies by a polynomial of the small Gram matrix, so those polynomials are
    # gathered and applied once. The Gram matrix squares the singular values' range, hence float64.
    wide = matrices.double()
    gram = wide @ wide.mT
    square = gram.diagonal(dim1=1, dim2=2).sum(dim=1).clamp_min(1e-40)[:, None, None]
    identity = torch.eye(gram.shape[1], dtype=gram.dtype, device=gram.device)
    gram, gathered = gram / square, identity / square.sqrt()
    for _ in range(_ITERATIONS):
        factor = torch.baddbmm(gram, gram, gram, beta=third, alpha=fifth) + first * identity
        gram, gathered = factor @ gram @ factor, factor @ gathered
    return gathered.to(matrices.dtype) @ matrices
