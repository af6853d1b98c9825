"""FedPall's and DualAdapt's losses. Each is a mean over the batch unless it says otherwise."""

import math

from torch import Tensor
from torch.nn import functional as F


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
    """For each image, the mean over classes of |p − q|."""
    return (first_logits.softmax(dim=1) - second_logits.softmax(dim=1)).abs().mean(dim=1)


def local_head_loss(
    global_logits: Tensor, local_logits: Tensor, weights: Tensor, self_training: float
) -> Tensor:
    """Disagree with the global head, but follow its answers where the source is dense."""
    follow = F.cross_entropy(local_logits, global_logits.argmax(dim=1), reduction="none")
    return (self_training * weights * follow - discrepancy(global_logits, local_logits)).mean()
