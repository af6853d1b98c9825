"""Whether this machine's GPUs can be used, and if not, why."""

import functools
import logging
import re
import warnings
from pathlib import Path

import torch

log = logging.getLogger(__name__)

NVIDIA_DRIVER = Path("/dev/nvidiactl")


@functools.cache
def obstacle() -> str | None:
    """Return why a GPU that is there cannot be used, or None."""
    with warnings.catch_warnings(record=True) as raised:
        warnings.simplefilter("always")
        is_available = torch.cuda.is_available()
    if not is_available:
        if raised:  # such as a driver that is too old
            return str(raised[0].message).partition(" (Triggered")[0]
        if NVIDIA_DRIVER.exists() and torch.version.cuda is None:
            return f"torch {torch.__version__} is a build without CUDA."
        return None
    built = [int(n) for arch in torch.cuda.get_arch_list() for n in re.findall(r"_(\d+)", arch)]
    for index in range(torch.cuda.device_count() if torch.version.cuda else 0):
        major, minor = torch.cuda.get_device_capability(index)
        if 10 * major + minor < min(built, default=0):
            return (
                f"torch {torch.__version__} has no kernels for {torch.cuda.get_device_name(index)} "
                f"(sm_{major}{minor}; its oldest are for sm_{min(built)}). Install a build of "
                "torch for an older CUDA, or hide that GPU with CUDA_VISIBLE_DEVICES."
            )
    return None


@functools.cache
def usable_gpus() -> int:
    """Count the GPUs that torch can use, and warn once of one that it cannot."""
    if cause := obstacle():
        log.warning("Warning: the GPU cannot be used. %s", cause)
        return 0
    return torch.cuda.device_count() if torch.cuda.is_available() else 0
