"""A test-time adaptation: move the head towards the new site's own class means (as T3A does).

scope-flwr run adaptation=examples/extensions/adaptation.py:Prototypes prototype_share=0.3
"""

from dataclasses import dataclass, field

import numpy as np


@dataclass
class Prototypes:
    prototype_share: float = field(default=0.5, metadata={"at_least": 0, "at_most": 1})

    def fit(self, model, images):
        features = images.features(model)  # images × width
        members = model.probabilities(features)  # images × classes
        weight, bias = model.head
        centre = features.mean(axis=0)
        means = members.T @ (features - centre) / (members.sum(axis=0)[:, None] + 1)
        means *= np.linalg.norm(weight) / (np.linalg.norm(means) + 1e-12)
        change = self.prototype_share * (means - weight)
        # The bias makes up for the change at the site's mean, whose answer so stays the same.
        return model.with_head(weight + change, bias - change @ centre)
