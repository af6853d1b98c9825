"""Which class a model names: the likeliest, or one of two from a threshold on."""

from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from scope_flwr.config.groups.run import CLASSIFICATION, MULTILABEL, SEGMENTATION
from scope_flwr.data.names import Lookup
from scope_flwr.errors import ScopeError, suggest
from scope_flwr.metrics import ranking
from scope_flwr.store.model_file import TrainedModel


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
        """The threshold that gives this sensitivity on the model's validation images."""
        if len(classes) != 2:
            raise ScopeError(f"A sensitivity needs two classes, and this model has {len(classes)}.")
        _check(trained, sensitivity)
        assert trained.calibration and trained.calibration.ranks is not None
        index = positive_class(classes, positive)
        if (edge := trained.calibration.threshold(index, sensitivity)) is None:
            raise _too_few(sensitivity, classes[index], trained.calibration.ranks[index].sum())
        return cls(index, edge[0], sensitivity, edge[1])

    def described(self, classes: list[str]) -> dict[str, Any]:
        """As a card and evaluation.json give it."""
        return asdict(self) | {"positive": classes[self.positive]}

    def labels(self, probabilities: np.ndarray) -> np.ndarray:
        """Each image's class number, from images × 2 probabilities."""
        return np.where(
            probabilities[:, self.positive] >= self.value, self.positive, 1 - self.positive
        )


@dataclass(frozen=True)
class FindingThresholds:
    """Each finding is named from its own probability on."""

    values: np.ndarray
    sensitivity: float | None  # as asked for

    @classmethod
    def of(
        cls, trained: TrainedModel, classes: list[str], sensitivity: float | None
    ) -> "FindingThresholds":
        """Those that give this sensitivity, or without one those that weigh both errors alike."""
        ranks = trained.calibration.ranks if trained.calibration else None
        if sensitivity is None:
            values = (
                [0.5] * len(classes) if ranks is None else list(map(ranking.best_threshold, ranks))
            )
            return cls(np.array(values), None)
        _check(trained, sensitivity)
        assert ranks is not None
        edges = [ranking.threshold_for(counts, sensitivity) for counts in ranks]
        for name, counts, value in zip(classes, ranks, edges, strict=True):
            if value is None:
                raise _too_few(sensitivity, name, counts[1].sum())
        return cls(np.array(edges), sensitivity)

    def described(self, classes: list[str]) -> dict[str, Any]:
        """As a card and evaluation.json give them."""
        return {
            "sensitivity": self.sensitivity,
            "values": dict(zip(classes, self.values.tolist(), strict=True)),
        }

    def labels(self, probabilities: np.ndarray) -> np.ndarray:
        """Whether each finding is named, as images × findings."""
        return probabilities >= self.values


Decision = Threshold | FindingThresholds


def threshold_of(
    trained: TrainedModel,
    task: str,
    classes: list[str],
    sensitivity: float | None = None,
    positive: str | None = None,
) -> Decision | None:
    """The model's rule for naming classes or findings. None stands for the likeliest class."""
    if task != CLASSIFICATION and (positive or (task == SEGMENTATION and sensitivity)):
        raise ScopeError(
            f"A model of task={task} takes no {'positive class' if positive else 'sensitivity'}."
        )
    if task == MULTILABEL:
        return FindingThresholds.of(trained, classes, sensitivity)
    return None if sensitivity is None else Threshold.of(trained, classes, sensitivity, positive)


def positive_class(classes: list[str], name: str | None) -> int:
    """The number of the positive one of two classes. Without a `name`, it is the second."""
    if name is not None and len(classes) != 2:
        raise ScopeError(f"A positive class is one of two, and this model has {len(classes)}.")
    if (index := 1 if name is None else Lookup(classes)(name)) < 0:
        raise ScopeError(f"The model has no class '{name}'. {suggest(str(name), classes)}")
    return index


def decided(probabilities: np.ndarray, threshold: Decision | None) -> np.ndarray:
    """Each image's class number, or for findings whether each is named."""
    return threshold.labels(probabilities) if threshold else probabilities.argmax(axis=1)


def _check(trained: TrainedModel, sensitivity: float) -> None:
    if not 0 < sensitivity < 1:
        raise ScopeError(f"A sensitivity is between 0 and 1, as in 0.95, not {sensitivity:g}.")
    if not trained.calibration:
        raise ScopeError(
            "A sensitivity needs validation scores, and this model has none: it is from "
            "release 0.1.0, or was trained with dp_epsilon, calibrate=false or no validation "
            "images."
        )


def _too_few(sensitivity: float, name: str, have: int) -> ScopeError:
    need = np.ceil(sensitivity / (1 - sensitivity) - 1e-9)
    return ScopeError(
        f"A sensitivity of {sensitivity:g} needs {need:.0f} validation images of {name}, and the "
        f"sites had {have}. Ask for less, or train with a larger val_fraction."
    )
