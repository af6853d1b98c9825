"""Turn any method's stored arrays into something that classifies images."""

from typing import Any

import numpy as np

from scope_flwr.config import Settings, method_of
from scope_flwr.errors import ScopeError
from scope_flwr.runs.model_file import TrainedModel
from scope_flwr.training.batches import Images
from scope_flwr.training.inference import Inference, UnseenSite
from scope_flwr.training.learner import Learner
from scope_flwr.training.runtime import choose_runtime


class NetworkClassifier:
    """Answers as `UnseenSite` does, with no test-time adaptation."""

    def __init__(
        self, trained: TrainedModel, classes: int, settings: Settings, backbone: Any
    ) -> None:
        self.trained, self.settings = trained, settings
        self._learner = Learner(settings, classes, backbone)
        if self._learner.network.start.keys() - trained.shared.keys():
            raise ScopeError(
                f"method={settings.method} gives each site its own model, and has none for all. "
                "Name a site with --site, or site= in Python."
            )
        self._learner.network.load(trained.shared)

    def classify(self, images: Images) -> Inference:
        features = self._learner.features(images)
        return Inference(self._learner.probabilities(features), features.cpu().numpy(), None, None)

    def features(self, images: Images) -> np.ndarray:
        return self._learner.features(images).cpu().numpy()

    def blend_by_block(self, inference: Inference) -> dict[int, dict[str, float]]:
        return {}


Classifier = UnseenSite | NetworkClassifier


def classifier_of(
    trained: TrainedModel, classes: int, settings: Settings, backbone: Any
) -> Classifier:
    if method_of(settings)["model"] == "network":
        return NetworkClassifier(trained, classes, settings, backbone)
    runtime = choose_runtime(settings.device, settings.precision)
    return UnseenSite(trained, classes, settings, backbone, runtime)
