"""held_out.safetensors: what a report needs of the held-out domain. It holds no image."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from scope_flwr.store import tensor_file

FORMAT_VERSION = 2
# Raise this when the same model would get another held-out score. A study then scores its runs
# again, and need not train them again.
SCORING_VERSION = 4


@dataclass(frozen=True)
class HeldOut:
    """A run's answers on its test images, and a sample of features from every domain."""

    probabilities: np.ndarray  # held-out images × classes
    labels: np.ndarray
    # A sample of every domain, the held-out one included, for the t-SNE.
    features: np.ndarray  # images × width: final class tokens
    feature_labels: np.ndarray
    feature_domains: np.ndarray  # indices into `domains`
    domains: list[str]


def save_held_out(path: Path, held_out: HeldOut) -> None:
    """Write a run's held_out.safetensors."""
    arrays = {name: value for name, value in vars(held_out).items() if name != "domains"}
    tensor_file.write(path, "held-out", FORMAT_VERSION, arrays, {"domains": held_out.domains})


def load_held_out(path: Path) -> HeldOut:
    """Read a run's held_out.safetensors. A damaged one raises a ScopeError."""
    arrays, header = tensor_file.read(path, "held-out", FORMAT_VERSION)
    return HeldOut(**arrays, domains=header["domains"])
