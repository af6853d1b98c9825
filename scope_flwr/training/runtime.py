"""Choose the device, the precision and the compiler, and keep one backbone a process."""

import functools
import logging
import os
import shutil
from collections.abc import Hashable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any

import torch
from timm.layers import AttentionPoolLatent
from torch import nn

from scope_flwr.config import Settings
from scope_flwr.errors import ScopeError, SharedError
from scope_flwr.models import products
from scope_flwr.models.backbones.kinds import Backbone, ViTBackbone
from scope_flwr.models.opening import backbone_key, open_backbone
from scope_flwr.training.gpus import obstacle, usable_gpus

log = logging.getLogger(__name__)

# Compiling saves memory traffic, which grows with images × tokens × width × depth. This is
# 200,000 images of ViT-B/16 at 224 px: about a minute's training on a current GPU.
COMPILE_REPAID_AT = 200_000 * 197 * 768 * 12
_HALVING: dict[str, products.Halving] = {"auto": "in training", "fast": "always"}
_opened: dict[Hashable, Any] = {}


@dataclass(frozen=True)
class Runtime:
    """Where a process computes, and in which precision.

    Attributes:
        device: A GPU or the CPU.
        dtype: The type that passes are computed in.
        halving: When a CPU computes the frozen products, and only those, in bfloat16.
    """

    device: torch.device
    dtype: torch.dtype
    halving: products.Halving = "never"

    def autocast(self) -> AbstractContextManager[Any]:
        """Return a context in which passes are computed in `dtype`."""
        # The cast cache would hand a CUDA graph tensors that are freed after the capture.
        return torch.autocast(
            "cuda" if self.device.type == "cuda" else "cpu",
            torch.bfloat16,
            enabled=self.dtype == torch.bfloat16,
            cache_enabled=False,
        )


@functools.cache
def choose_runtime(device: str = "auto", precision: str = "auto") -> Runtime:
    """Return what the settings `device` and `precision` mean on this machine."""
    if device not in ("auto", "cpu", "cuda"):
        raise ScopeError(f"device must be auto, cpu or cuda, not '{device}'.")
    if device == "cuda" and not usable_gpus():
        cause = obstacle() or "Use device=cpu or auto."
        raise SharedError(f"device=cuda, but torch sees no CUDA GPU here that it can use. {cause}")
    if device == "cpu" or not usable_gpus():
        dtype = torch.bfloat16 if precision == "bfloat16" else torch.float32
        halving = _HALVING.get(precision, "never") if products.has_bfloat16() else "never"
        return Runtime(torch.device("cpu"), dtype, halving)
    if precision != "float32" and torch.cuda.get_device_capability()[0] < 8:
        say_once(f"{torch.cuda.get_device_name()} has no bfloat16: computing in float32.")
        precision = "float32"
    if precision != "float32":
        return Runtime(torch.device("cuda"), torch.bfloat16)
    # Left alone, cuDNN's convolutions keep only 10 of float32's 23 bits. This is for the process.
    torch.backends.cudnn.allow_tf32 = False
    return Runtime(torch.device("cuda"), torch.float32)


def for_answers(settings: Settings, fast: bool = False) -> Settings:
    """Set the precision for a finished model: float32 however it was trained, unless `fast`."""
    if fast:
        return settings.replace(precision="fast")
    on_gpu = choose_runtime(settings.device, "auto").device.type == "cuda"
    return settings.replace(precision="float32") if on_gpu else settings


def should_compile(choice: str, runtime: Runtime, work: int) -> bool:
    """Whether to compile, for a process that trains on `work` images × tokens × width × depth."""
    on_gpu = runtime.device.type == "cuda"
    if choice == "never" or (choice == "auto" and not (on_gpu and work >= COMPILE_REPAID_AT)):
        return False
    if not shutil.which(os.environ.get("CXX", "g++")) and not (
        "CXX" not in os.environ and shutil.which("clang++")
    ):
        say_once("No C++ compiler was found: training without torch.compile.")
        return False
    if on_gpu and not find_spec("triton"):
        say_once("Triton is not installed: training without torch.compile.")
        return False
    return True


def place(backbone: Any, runtime: Runtime) -> Any:
    """Move what `open_backbone` gave to the device, and return it.

    A ViT's products are cast once here, rather than at every step.
    """
    if not isinstance(backbone, Backbone):  # A network that is trained whole moves by itself.
        return backbone
    if isinstance(backbone, ViTBackbone):
        _prepare_products(backbone.vit, runtime)
    try:
        backbone.module.to(runtime.device)
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
        raise SharedError(
            "The backbone does not fit in the GPU's free memory. Lower parallel_clients, set "
            "server_device=cpu, or stop what else uses that GPU."
        ) from None
    return backbone


def _prepare_products(vit: Any, runtime: Runtime) -> None:
    for module in vit.modules():
        if isinstance(module, nn.Linear | nn.Conv2d):
            module.to(runtime.dtype)
        elif isinstance(module, AttentionPoolLatent) and runtime.device.type != "cpu":
            # It has a single query, on which cuDNN's fused backward pass has failed.
            module.fused_attn = False  # type: ignore[misc]
    if runtime.device.type == "cpu" and runtime.dtype == torch.float32 and products.has_onednn():
        products.speed_up(vit.blocks, runtime.halving)


def backbone_of(settings: Settings) -> Any:
    """Return the run's backbone on its device. A process keeps the one that it opened last."""
    runtime = choose_runtime(settings.device, settings.precision)
    key = (backbone_key(settings), runtime)
    if (backbone := _opened.get(key)) is None:
        _opened.clear()
        backbone = _opened[key] = place(open_backbone(settings), runtime)
    return backbone


def forget_backbone() -> None:
    """Have the next caller read the backbone again, since a user's code may have changed it."""
    _opened.clear()


@functools.cache
def say_once(message: str) -> None:
    """Log a warning, unless this process has logged the same one before."""
    log.warning(message)


def gpu_failure() -> str | None:
    """Return the error that has left this process's GPU unusable, as an ECC error does, or None."""
    if not torch.cuda.is_initialized():
        return None
    try:
        torch.cuda.synchronize()
    except RuntimeError as error:
        return first_line(error)
    return None


def first_line(error: Exception) -> str:
    """Return the first line of an error's text, without its full stop."""
    return str(error).strip().partition("\n")[0].rstrip(".")


def is_out_of_memory(error: BaseException) -> bool:
    """Whether the error is a lack of memory. Only torch's own allocator has a type for that."""
    signs = ("can't allocate memory", "out of memory", "_ALLOC_FAILED")
    typed = isinstance(error, MemoryError | torch.OutOfMemoryError)
    return typed or any(sign in str(error) for sign in signs)


@contextmanager
def explain_out_of_memory(setting: str) -> Iterator[None]:
    """Turn running out of memory into advice that names `setting`, if one is given."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
        lowered = f"{setting} or image_size" if setting else "image_size"
        raise SharedError(
            f"Out of memory. Lower {lowered}, or parallel_clients if several clients share the "
            "device."
        ) from None
