"""A frozen layer's product on a CPU, where it is most of the time."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

FEWEST_WEIGHTS = 100_000  # oneDNN costs more than it saves on a small layer


def has_onednn() -> bool:
    is_x86 = torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
    return is_x86 and torch.backends.mkldnn.is_available()


def has_bfloat16() -> bool:
    """In hardware: elsewhere it is emulated, and slower than float32."""
    return has_onednn() and torch.cpu._is_avx512_bf16_supported()


class FrozenLinear(nn.Linear):
    """Multiplies with oneDNN, since torch's own choice, MKL, has half its speed on AMD's CPUs.

    With `halved`, a pass that will be differentiated multiplies in bfloat16.
    """

    half_weight: Tensor | None

    def __init__(self, layer: nn.Linear, halved: bool) -> None:
        super().__init__(layer.in_features, layer.out_features, device="meta")
        self.weight, self.bias = layer.weight, layer.bias
        half_weight = layer.weight.detach().bfloat16() if halved else None
        self.register_buffer("half_weight", half_weight, persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        return product(self, x, self.bias)


def speed_up(module: nn.Module, halved: bool) -> None:
    """Replace the large linear layers of a frozen module."""
    for name, layer in list(module.named_modules()):
        if type(layer) is nn.Linear and layer.weight.numel() >= FEWEST_WEIGHTS:
            module.set_submodule(name, FrozenLinear(layer, halved))


def product(layer: nn.Linear, x: Tensor, bias: Tensor | None) -> Tensor:
    """x Wᵀ + bias, for a layer whose W does not train."""
    # The compiler and the ONNX exporter need torch's own product.
    if torch.compiler.is_compiling() or not isinstance(layer, FrozenLinear):
        return F.linear(x, layer.weight, bias)
    if not torch.is_grad_enabled():
        return _onednn(x, layer.weight, bias)
    if layer.half_weight is None:
        out = _Product.apply(x, layer.weight)
    else:
        out = F.linear(x.bfloat16(), layer.half_weight).float()
    return out if bias is None else out + bias


def _onednn(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, weight: Tensor) -> Tensor:
        context.save_for_backward(weight)
        return _onednn(x, weight)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _onednn(gradient, context.saved_tensors[0].t()), None
