"""The tasks' losses, FedPall's and DualAdapt's. Each is a mean over the batch unless it says
otherwise.
"""

import math

import torch
from torch import Tensor
from torch.nn import functional as F

from scope_flwr.config.groups.run import CLASSIFICATION, MULTILABEL, SEGMENTATION


def class_losses(logits: Tensor, labels: Tensor) -> dict[str, Tensor]:
    """Return the cross-entropy of batch × classes logits."""
    return {"cross_entropy": F.cross_entropy(logits, labels)}


def smoothed(labels: Tensor, log_prior: Tensor, share: float) -> Tensor:
    """Batch × classes probabilities, with `share` of each label spread as the prior is.

    An even spread would teach the balanced loss to name a rare class for every image.
    """
    one_hot = labels[:, None] == torch.arange(len(log_prior), device=labels.device)
    return (1 - share) * one_hot + share * log_prior.softmax(dim=0)


def finding_losses(logits: Tensor, targets: Tensor) -> dict[str, Tensor]:
    """Return the binary cross-entropy over the known findings. An unknown one is −1."""
    known = (targets >= 0).to(logits.dtype)
    total = F.binary_cross_entropy_with_logits(logits, targets * known, known, reduction="sum")
    return {"cross_entropy": total / known.sum().clamp(min=1)}


def mask_losses(logits: Tensor, masks: Tensor) -> dict[str, Tensor]:
    """Cross-entropy by pixel, and 1 − soft Dice over the classes that each image has."""
    classes = torch.arange(logits.shape[1], device=logits.device)[:, None, None]
    truth = (masks[:, None] == classes).to(logits.dtype)  # all 0 at an ignored pixel
    logs, known = logits.log_softmax(dim=1), truth.sum(dim=1, keepdim=True)
    shares, sizes = logs.exp() * known, truth.sum(dim=(2, 3))
    dice = 2 * (shares * truth).sum(dim=(2, 3)) / (shares.sum(dim=(2, 3)) + sizes + 1)
    return {
        "cross_entropy": -(logs * truth).sum() / known.sum().clamp(min=1),
        "dice": ((1 - dice) * (sizes > 0)).sum() / (sizes > 0).sum().clamp(min=1),
    }


TASK_LOSSES = {CLASSIFICATION: class_losses, MULTILABEL: finding_losses, SEGMENTATION: mask_losses}


def uniformity_loss(site_logits: Tensor) -> Tensor:
    """KL(uniform ‖ softmax(logits)): 0 when the amplifier cannot tell the sites apart."""
    return -math.log(site_logits.shape[1]) - site_logits.log_softmax(dim=1).mean()


def contrastive_loss(
    features: Tensor, labels: Tensor, prototypes: Tensor, temperature: float
) -> Tensor:
    """Cross-entropy on cos(z, P_c) / τ, over the classes that have a prototype."""
    known = prototypes.any(dim=1)
    cosines = F.normalize(features, dim=1) @ F.normalize(prototypes, dim=1).t()
    # Finite, so that an image of a class with no prototype adds 0 and not NaN.
    logits = (cosines / temperature).masked_fill(~known, -1e9)
    return (F.cross_entropy(logits, labels, reduction="none") * known[labels]).mean()


def discrepancy(first_logits: Tensor, second_logits: Tensor) -> Tensor:
    """Return the mean over classes of |p − q|, flat over the images or the cells of a map."""
    return (
        (first_logits.softmax(dim=-1) - second_logits.softmax(dim=-1)).abs().mean(dim=-1).flatten()
    )


def local_head_loss(
    global_logits: Tensor, local_logits: Tensor, weights: Tensor, self_training: float
) -> Tensor:
    """Disagree with the global head, but follow its answers where the source is dense."""
    answers = global_logits.argmax(dim=-1).flatten()
    follow = F.cross_entropy(local_logits.flatten(0, -2), answers, reduction="none")
    return (self_training * weights * follow - discrepancy(global_logits, local_logits)).mean()
