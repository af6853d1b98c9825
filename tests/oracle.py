"""SCOPE's model and loss as the formulas read: every H built, on timm's own forward pass.

It shares no code with the product, and is also the speed benchmark's baseline.
"""

import math

import torch
from torch.nn import functional as F


def dense_experts(a, b, u, v):
    """H_e = Σ_i (u_i v_iᵀ) ⊗ (A_ei B_ei), as experts × d × outputs."""
    rule = u[:, :, None] * v[:, None, :]
    h = torch.einsum("ixy,eimn->exmyn", rule, a @ b)
    return h.flatten(3, 4).flatten(1, 2)


def dense_adapter(x, values, name, noisy):
    """Return what the adapter adds to the frozen layer, and its balance term."""

    def own(field):
        return values[f"{name}.{field}"]

    tokens = x.reshape(-1, x.shape[-1])
    projected = tokens @ own("router_weight") + own("router_bias")
    cosines = F.normalize(projected, dim=1) @ F.normalize(own("signatures"), dim=0)
    scores = cosines * torch.exp(torch.clamp(own("temperature"), max=math.log(100)))
    count = scores.shape[1]
    if own("a").ndim == 3:  # Low-rank experts, all of which serve every token.
        gates, experts = count * scores.softmax(dim=1), own("a").mT @ own("b")
    else:
        noise = torch.randn(scores.shape, device=x.device) / count if noisy else 0
        gate, best = (scores + noise).softmax(dim=1).max(dim=1)
        gates = gate[:, None] * F.one_hot(best, count)
        experts = dense_experts(own("a"), own("b"), values["rule.u"], values["rule.v"])
    added = sum(gates[:, e, None] * (tokens @ h) for e, h in enumerate(experts))
    importance = scores.softmax(dim=1).sum(dim=0)
    balance = ((importance - importance.mean()) ** 2).mean() / importance.mean() ** 2
    return (added + own("bias")).reshape(*x.shape[:-1], -1), balance


def dense_forward(backbone, values, pixels, private_blocks, avg_tokens=False, noisy=False):
    """Return the logits, the shared blocks' features and L_aux. `values` says what is adapted."""
    features, balances, hooks = [], [], []

    def adapt(name):
        def hook(module, inputs, output):
            added, balance = dense_adapter(inputs[0], values, name, noisy)
            balances.append(balance)
            return output + added

        return hook

    def keep(module, inputs, output):
        features.append(output.mean(dim=1) if avg_tokens else output[:, 0])

    for number, block in enumerate(backbone.vit.blocks, 1):
        for layer in ("qkv", "proj"):
            if f"block{number}_{layer}.a" in values:
                hook = adapt(f"block{number}_{layer}")
                hooks.append(getattr(block.attn, layer).register_forward_hook(hook))
        if number > private_blocks:
            hooks.append(block.register_forward_hook(keep))
    mean, std = (pixels.new_tensor(v).view(3, 1, 1) for v in (backbone.mean, backbone.std))
    try:
        pooled = backbone.vit.forward_features((pixels - mean) / std)[:, 0]
    finally:
        for hook in hooks:
            hook.remove()
    return pooled @ values["head.weight"].T + values["head.bias"], features, sum(balances)


def dense_loss(backbone, values, pixels, labels, settings, counts, targets):
    out = dense_forward(
        backbone, values, pixels, settings.private_blocks_count, settings.avg_tokens, noisy=True
    )
    return dense_objective(*out, labels, settings, torch.log(counts + 1), targets)


def dense_objective(logits, features, balance, labels, settings, log_prior, targets):
    drift = 0
    for f, mean, var in (
        zip(features, targets["mean"], targets["var"], strict=True) if targets else ()
    ):
        if settings.drift_form == "raw":
            spread, scale = (f.var(dim=0) - var) ** 2, 1
        else:
            spread, scale = (f.std(dim=0) - var.sqrt()) ** 2, var.mean()
        gap = settings.drift_lambda_mean * (f.mean(dim=0) - mean) ** 2
        drift = drift + (gap + settings.drift_lambda_var * spread).mean() / scale / len(features)
    logs, share = (logits + log_prior).log_softmax(dim=1), settings.label_smoothing
    prior = log_prior.exp() / log_prior.exp().sum()
    cross_entropy = (1 - share) * F.nll_loss(logs, labels) - share * (logs * prior).sum(1).mean()
    return cross_entropy + settings.aux_loss_weight * balance + drift
