"""Which class a model names: the likeliest, or one of two from a threshold on."""

from dataclasses import dataclass

import numpy as np

from scope_flwr.data.names import Lookup
from scope_flwr.errors import ScopeError, suggest
from scope_flwr.runs.model_file import TrainedModel


@dataclass(frozen=True)
class Threshold:
    """Of two classes, the positive one is named from this probability on."""

    positive: int
    value: float
    sensitivity: float  # as asked for
    specificity: float  # on the sites' validation images

    @classmethod
    def of(
        cls, trained: TrainedModel, classes: list[str], sensitivity: float, positive: str | None
    ) -> "Threshold":
        if len(classes) != 2:
            raise ScopeError(f"A sensitivity needs two classes, and this model has {len(classes)}.")
        if not 0 < sensitivity < 1:
            raise ScopeError(f"A sensitivity is between 0 and 1, as in 0.95, not {sensitivity:g}.")
        if not trained.calibration:
            raise ScopeError(
                "A sensitivity needs validation scores, and this model has none: it is from "
                "release 0.1.0, or was trained with dp_epsilon, calibrate=false or no validation "
                "images."
            )
        index = positive_class(classes, positive)
        if (found := trained.calibration.threshold(index, sensitivity)) is None:
            assert trained.calibration.ranks is not None
            have, need = trained.calibration.ranks[index].sum(), sensitivity / (1 - sensitivity)
            raise ScopeError(
                f"A sensitivity of {sensitivity:g} needs {np.ceil(need - 1e-9):.0f} validation "
                f"images of {classes[index]}, and the sites had {have}. Ask for less, or train "
                "with a larger val_fraction."
            )
        return cls(index, found[0], sensitivity, found[1])

    def labels(self, probabilities: np.ndarray) -> np.ndarray:
        return np.where(
            probabilities[:, self.positive] >= self.value, self.positive, 1 - self.positive
        )


def positive_class(classes: list[str], name: str | None) -> int:
    """Without a name, the second."""
    if name is not None and len(classes) != 2:
        raise ScopeError(f"A positive class is one of two, and this model has {len(classes)}.")
    if (index := 1 if name is None else Lookup(classes)(name)) < 0:
        raise ScopeError(f"The model has no class '{name}'. {suggest(str(name), classes)}")
    return index


def decided(probabilities: np.ndarray, threshold: Threshold | None) -> np.ndarray:
    return threshold.labels(probabilities) if threshold else probabilities.argmax(axis=1)
