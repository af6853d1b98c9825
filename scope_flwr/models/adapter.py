"""A mixture of experts with a cosine router: the published Kronecker ones, or low-rank ones."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from scope_flwr.models.attached import AttachedPart
from scope_flwr.models.products import input_type, product
from scope_flwr.parts import TrainablePart

MAX_LOG_TEMPERATURE = math.log(100)


class AdapterWeights(NamedTuple):
    """One adapter's tensors, shaped as `Layout.fields` says."""

    a: Tensor
    b: Tensor
    router_weight: Tensor
    router_bias: Tensor
    signatures: Tensor
    temperature: Tensor
    bias: Tensor


class Rule(NamedTuple):
    """u_i and v_i are the rows of two p × p matrices, shared by the whole model."""

    u: Tensor
    v: Tensor


class ExpertsLinear(AttachedPart):
    """A frozen linear layer with a mixture of experts."""

    frozen: nn.Linear

    @property
    def weights(self) -> AdapterWeights:
        """The experts' and the router's tensors."""
        return AdapterWeights(**self.arrays)


class KroneckerLinear(ExpertsLinear):
    """The published experts, as `adapted_linear` computes them. In training the router is noisy."""

    def __init__(
        self, frozen: nn.Linear, part: TrainablePart, start: Mapping[str, Tensor], rule: Rule
    ) -> None:
        super().__init__(frozen, part, start)
        for field, tensor in rule._asdict().items():
            if isinstance(tensor, nn.Parameter):
                self.register_parameter(field, tensor)
            else:
                self.register_buffer(field, tensor)

    @property
    def rule(self) -> Rule:
        """The two matrices that all the model's experts are built from."""
        return Rule(*(getattr(self, field) for field in Rule._fields))

    def adapted(self, x: Tensor) -> tuple[Tensor, Tensor]:
        weights, noise = self.weights, None
        if self.training:
            experts = len(weights.a)
            noise = torch.randn(x.shape[:-1].numel(), experts, device=x.device) / experts
        return adapted_linear(x, self.frozen, weights, self.rule, noise)


class LowRankLinear(ExpertsLinear):
    """frozen(x) + M Σ_e g_e x A_eᵀ B_e + bias, where g are the router's probabilities.

    Every expert learns from every token, which a short run needs, and an answer cannot jump
    when rounding moves a token to another expert.
    """

    def adapted(self, x: Tensor) -> tuple[Tensor, Tensor]:
        frozen, weights = self.frozen, self.weights
        experts, rank, _ = weights.a.shape
        tokens = x.flatten(0, -2).to(input_type(frozen))
        gates = router_scores(tokens, weights).softmax(dim=1)
        low = F.linear(tokens, weights.a.flatten(0, 1)).unflatten(1, (experts, rank))
        low = (low * (experts * gates).to(low.dtype)[:, :, None]).flatten(1)
        bias = weights.bias if frozen.bias is None else weights.bias + frozen.bias
        out = product(frozen, tokens, bias)
        out.addmm_(low, weights.b.flatten(0, 1).to(out.dtype))  # In place, which saves a copy.
        favoured = gates.argmax(dim=1, keepdim=True) == torch.arange(experts, device=x.device)
        load = torch.stack([gates.sum(0), favoured.sum(0).to(gates.dtype)])
        return out.unflatten(0, x.shape[:-1]), load


def adapted_linear(
    x: Tensor, frozen: nn.Linear, weights: AdapterWeights, rule: Rule, noise: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Return frozen(x) + g_e x H_e + bias, where e is each token's best expert, and the load.

    x is … × d, and `noise` is tokens × M or None. The load is 2 × M: each expert's summed
    probability without noise, and the number of tokens that it served.
    """
    tokens = x.flatten(0, -2).to(input_type(frozen))
    gates, load = route(tokens, weights, noise)
    bias = weights.bias if frozen.bias is None else weights.bias + frozen.bias
    out = product(frozen, tokens, bias)
    if tokens.device.type == "cpu" and not torch.compiler.is_compiling():
        out = add_sorted_experts(out, tokens, gates, weights, rule)
    else:
        out = out + masked_experts(tokens, gates, weights, rule)
    return out.unflatten(0, x.shape[:-1]), load


def router_scores(tokens: Tensor, weights: AdapterWeights) -> Tensor:
    """Return s_e = exp(min(t, ln 100)) cos(x W_r + b_r, S_e), as tokens × M."""
    projected = torch.addmm(weights.router_bias, tokens, weights.router_weight).float()
    # A token changes experts at the slightest change in its scores, so these stay in float32.
    with torch.autocast("cuda" if tokens.is_cuda else "cpu", enabled=False):
        length = torch.linalg.vector_norm(projected, dim=1, keepdim=True).clamp_min(1e-12)
        cosines = projected @ F.normalize(weights.signatures, dim=0) / length
        return cosines * weights.temperature.clamp_max(MAX_LOG_TEMPERATURE).exp()


def route(tokens: Tensor, weights: AdapterWeights, noise: Tensor | None) -> tuple[Tensor, Tensor]:
    """Return the gates, tokens × M with one entry a row that is not zero, and the load.

    g = softmax(s + noise).
    """
    scores = router_scores(tokens, weights)
    clean = scores.softmax(dim=1)
    gates = clean if noise is None else (scores + noise).softmax(dim=1)
    numbers = torch.arange(gates.shape[1], device=gates.device)
    chosen = gates.argmax(dim=1, keepdim=True) == numbers
    return gates * chosen, torch.stack([clean.sum(0), chosen.sum(0).to(clean.dtype)])


def masked_experts(tokens: Tensor, gates: Tensor, weights: AdapterWeights, rule: Rule) -> Tensor:
    """Return Σ_e gates_e x H_e for H_e = Σ_i (u_i v_iᵀ) ⊗ (A_ei B_ei), without building H.

    With x viewed as a p × m matrix X, x H_e is Σ_i v_i (u_iᵀ X A_ei B_ei). This form is for a GPU:
    its shapes never depend on the routing. The tokens lie on the last axis throughout, so that
    rows start at aligned addresses whatever the odd sizes m and n are.
    """
    count = tokens.shape[0]  # len() would fix it in an exported graph
    mixtures, p, m, _ = weights.a.shape
    z = (rule.u @ tokens.t().reshape(p, m * count)).view(p, 1, m, count)
    gated = z * gates.t().contiguous().to(z.dtype)[:, None]
    slices = (weights.a @ weights.b).permute(1, 3, 0, 2).reshape(p, -1, mixtures * m)
    w = torch.bmm(slices, gated.reshape(p, mixtures * m, count))
    return (rule.v.t() @ w.view(p, -1)).view(-1, count).t()


def add_sorted_experts(
    out: Tensor, tokens: Tensor, gates: Tensor, weights: AdapterWeights, rule: Rule
) -> Tensor:
    """Add the same sum to `out`, in place. This form is for a CPU.

    Each expert sees only its own tokens: half the time, but shapes that a GPU would wait for.
    """
    mixtures, p, m, _ = weights.a.shape
    gate, expert = gates.max(dim=1, keepdim=True)
    order = expert.flatten().argsort(stable=True)
    sizes = expert.flatten().bincount(minlength=mixtures).tolist()
    parts = (tokens * gate).index_select(0, order).split(sizes)
    for part, rows, slices in zip(parts, order.split(sizes), weights.a @ weights.b, strict=True):
        if count := len(rows):
            z = rule.u @ part.view(count, p, m).transpose(0, 1).reshape(p, -1)
            w = torch.bmm(z.view(p, count, m), slices)
            added = (rule.v.t() @ w.view(p, -1)).view(p, count, -1).transpose(0, 1)
            out.index_add_(0, rows, added.reshape(count, -1))
    return out


def balance_loss(loads: Tensor) -> Tensor:
    """Σ over adapters of the squared coefficient of variation of the experts' probabilities."""
    importance = loads[:, 0]
    return (importance.var(dim=1, correction=0) / importance.mean(dim=1).square()).sum()
