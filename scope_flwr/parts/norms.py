"""LayerNorm tuning (Zhao et al., 2024): train only the scale and shift of the normalisations."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from scope_flwr.parts.base import TrainablePart


@dataclass(frozen=True)
class NormTuning(TrainablePart):
    """norm(x) · (1 + gain) + shift, for both normalisations of a block.

    That is a norm with the weight γ (1 + gain) and the bias β (1 + gain) + shift. Both arrays
    start at zero, so weight decay pulls towards the pretrained values, and not towards zero.
    """

    layers = ("norm1", "norm2")
    output_arrays = ("gain", "shift")
    needs_all_tokens = False

    def shapes(self, inputs: int, outputs: int) -> dict[str, tuple[int, ...]]:
        return {"gain": (outputs,), "shift": (outputs,)}

    def forward(self, layer: Any, x: Any, arrays: Mapping[str, Any]) -> Any:
        return arrays["shift"].addcmul(layer(x), 1 + arrays["gain"])
