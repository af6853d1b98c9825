"""The parts of `load_backbone`: from a checkpoint's files to one of timm's models."""

import hashlib

import torch
from torch import Tensor

State = dict[str, Tensor]


def fingerprint_of(state: State) -> str:
    """Return a hash of the tensors' names and bytes."""
    digest = hashlib.sha256()
    for name in sorted(state):
        digest.update(name.encode())
        digest.update(state[name].contiguous().flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()
