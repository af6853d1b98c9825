"""A frozen layer's product on a CPU, where it is most of the time."""

import functools
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from pathlib import Path
from typing import Any, Literal, Self

import torch
from timm.layers import Attention
from torch import Tensor, nn
from torch.nn import functional as F

FEWEST_WEIGHTS = 100_000  # oneDNN costs more than it saves on a small layer
_USUAL_ROWS = 1024  # oneDNN lays a weight out for this many
# Between these numbers of tokens, attention by plain bfloat16 products is up to three times as
# quick as torch's fused kernel. Below them it saves nothing, and past them its tokens × tokens
# weights take too much memory.
PLAIN_ATTENTION_TOKENS = range(48, 600)

Halving = Literal["never", "in training", "always"]  # when products are in bfloat16

_is_rough = ContextVar("is_rough", default=False)


def has_onednn() -> bool:
    """Whether this is an x86 CPU on which torch can call oneDNN."""
    is_x86 = torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
    return is_x86 and torch.backends.mkldnn.is_available()


def has_bfloat16() -> bool:
    """Whether the CPU has bfloat16 in hardware. Emulated, it is slower than float32."""
    return has_onednn() and torch.cpu._is_avx512_bf16_supported()


@functools.cache
def mkl_is_slow() -> bool:
    """Whether this is an AMD CPU, whose AVX-512 torch's own float32 product leaves unused."""
    cpus = Path("/proc/cpuinfo")
    is_wide = torch.backends.cpu.get_cpu_capability() == "AVX512"
    return is_wide and cpus.exists() and "AuthenticAMD" in cpus.read_text()


@contextmanager
def in_training_precision() -> Iterator[None]:
    """Give passes that train nothing the lower precision of training. It is not for answers."""
    before = _is_rough.set(True)
    try:
        yield
    finally:
        _is_rough.reset(before)


class _Packed:
    """A layer's weights in oneDNN's layout, each form made when it is first needed."""

    def __init__(self, weight: Tensor) -> None:
        self._weight = weight

    @functools.cached_property
    def whole(self) -> Tensor:
        return _packed(self._weight)

    @functools.cached_property
    def half(self) -> Tensor:
        return _packed(self._weight.bfloat16())

    @functools.cached_property
    def half_transposed(self) -> Tensor:
        return _packed(self._weight.t().bfloat16())

    def __deepcopy__(self, memo: object) -> Self:
        return self  # the weight is frozen, so copies of a backbone share them


class FrozenLinear(nn.Linear):
    """A frozen linear layer that multiplies through oneDNN, and in bfloat16 as `halving` says.

    Under autocast a bfloat16 output is not cast back, since the next product would undo that.
    """

    def __init__(self, layer: nn.Linear, halving: Halving) -> None:
        super().__init__(layer.in_features, layer.out_features, device="meta")
        self.weight, self.bias = layer.weight, layer.bias
        self.halving = halving
        self.packed = _Packed(layer.weight.detach())

    @property
    def is_halved(self) -> bool:
        """Whether a product would be in bfloat16 just now."""
        is_training = torch.is_grad_enabled() or _is_rough.get()
        return self.halving == "always" or (self.halving == "in training" and is_training)

    def forward(self, x: Tensor) -> Tensor:
        return product(self, x, self.bias)


class HalvedAttention(Attention):
    """timm's attention, in the quickest form while its layers multiply in bfloat16."""

    def forward(self, x: Tensor, *args: Any, **options: Any) -> Tensor:
        output = getattr(self.proj, "frozen", self.proj)  # An adapter may have taken its place.
        is_masked = any(one is not None and one is not False for one in (*args, *options.values()))
        is_plain = not (is_masked or torch.compiler.is_compiling())
        if not (is_plain and output.is_halved):
            return super().forward(x, *args, **options)
        q, k, v = self.qkv(x).unflatten(2, (3, self.num_heads, -1)).permute(2, 0, 3, 1, 4)
        q, k = self.q_norm(q), self.k_norm(k)
        if x.shape[1] in PLAIN_ATTENTION_TOKENS:
            # The softmax ignores what all keys share, which would leave bfloat16 few digits.
            k = k - k.detach().mean(dim=2, keepdim=True)
            mixed = ((q * self.scale).bfloat16() @ k.bfloat16().mT).softmax(dim=3) @ v.bfloat16()
        else:
            with torch.autocast("cpu", enabled=False):  # Its bfloat16 backward pass is slow.
                mixed = F.scaled_dot_product_attention(q.float(), k.float(), v.float())
        return self.proj(self.norm(mixed.transpose(1, 2).flatten(2)))


def around_products(block: nn.Module) -> AbstractContextManager[Any]:
    """Return autocast if the block's frozen products are in bfloat16 just now.

    The adapters then multiply in that too. The sums between blocks stay in float32, as on a GPU.
    """
    first = next((layer for layer in block.modules() if isinstance(layer, FrozenLinear)), None)
    return (
        torch.autocast("cpu", cache_enabled=False) if first and first.is_halved else nullcontext()
    )


def speed_up(module: nn.Module, halving: Halving) -> None:
    """Replace the large linear layers of a frozen module, and the attention around them."""
    for name, layer in list(module.named_modules()):
        is_usual = type(layer) is Attention and getattr(layer, "gate", None) is None
        if is_usual and layer.proj.weight.numel() >= FEWEST_WEIGHTS:
            layer.__class__ = HalvedAttention
        if type(layer) is nn.Linear and layer.weight.numel() >= FEWEST_WEIGHTS:
            module.set_submodule(name, FrozenLinear(layer, halving))


def input_type(layer: nn.Linear) -> torch.dtype:
    """The type to cast tokens to once, where autocast would cast them for each product."""
    is_cast = layer.weight.is_cpu and torch.is_autocast_enabled("cpu")
    return torch.bfloat16 if is_cast else layer.weight.dtype


def product(layer: nn.Linear, x: Tensor, bias: Tensor | None) -> Tensor:
    """x Wᵀ + bias, for a layer whose W does not train."""
    # The compiler and the ONNX exporter need torch's own product.
    if torch.compiler.is_compiling() or not isinstance(layer, FrozenLinear):
        return F.linear(x, layer.weight, bias)
    if not (layer.is_halved or mkl_is_slow()):
        return F.linear(x, layer.weight, bias)
    return _Product.apply(x, bias, layer, layer.is_halved)


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any, x: Tensor, bias: Tensor | None, layer: FrozenLinear, halved: bool
    ) -> Tensor:
        context.layer, context.halved = layer, halved
        if not halved:
            return _onednn(x, layer.packed.whole, bias)
        out = _onednn(x.bfloat16(), layer.packed.half, None if bias is None else bias.bfloat16())
        return out if torch.is_autocast_enabled("cpu") else out.float()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        layer, of_x, of_bias = context.layer, None, None
        if context.needs_input_grad[0] and context.halved:
            # Autograd casts it to x's type.
            of_x = _onednn(gradient.bfloat16(), layer.packed.half_transposed)
        elif context.needs_input_grad[0]:
            of_x = _onednn(gradient, layer.weight.t())
        if context.needs_input_grad[1]:
            of_bias = gradient.flatten(0, -2).sum(dim=0)
        return of_x, of_bias, None, None


def _onednn(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")


def _packed(weight: Tensor) -> Tensor:
    return torch.ops.mkldnn._reorder_linear_weight(weight.contiguous(), _USUAL_ROWS)
