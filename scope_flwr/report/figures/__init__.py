"""Each function returns a matplotlib Figure, or None if there is nothing to draw."""

from scope_flwr.report.figures.accuracy import accuracy_by_domain, accuracy_by_round, study_rounds
from scope_flwr.report.figures.embedding import tsne
from scope_flwr.report.figures.federation import (
    blend_weights,
    drift_distance,
    expert_use,
    permutations,
    traffic,
)
from scope_flwr.report.figures.predictions import calibration, class_accuracy, confusion, roc

__all__ = [
    "accuracy_by_domain",
    "accuracy_by_round",
    "blend_weights",
    "calibration",
    "class_accuracy",
    "confusion",
    "drift_distance",
    "expert_use",
    "permutations",
    "roc",
    "study_rounds",
    "traffic",
    "tsne",
]
