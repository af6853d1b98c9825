"""A trainable part: a small bottleneck beside each block's MLP (AdaptFormer, Chen et al., 2022).

scope-flwr run adapter=examples/extensions/part.py:Bottleneck bottleneck_width=8
"""

from dataclasses import dataclass

import numpy as np

from scope_flwr.parts import TrainablePart


@dataclass
class Bottleneck(TrainablePart):
    """mlp(x) + relu(x · down) · up"""

    bottleneck_width: int = 16  # Each field is a setting of the run.

    layers = ("mlp",)

    def shapes(self, inputs, outputs):
        return {"down": (inputs, self.bottleneck_width), "up": (self.bottleneck_width, outputs)}

    def start(self, name, shape, rng):
        # With `up` at zero, training starts from the pretrained backbone.
        return rng.normal(0, shape[0] ** -0.5, shape) if name == "down" else np.zeros(shape)

    def forward(self, layer, x, arrays):
        return layer(x) + (x @ arrays["down"]).relu() @ arrays["up"]
