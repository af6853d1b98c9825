"""Count how a model's answers compare with labels, by image and by group."""

from collections.abc import Iterable

import numpy as np

from scope_flwr.algorithms.predictions import Counts
from scope_flwr.inference.answers import Part
from scope_flwr.inference.thresholds import Threshold, decided
from scope_flwr.runs.evaluation_file import Scored


def scored(
    parts: Iterable[Part],
    labels: np.ndarray,
    groups: np.ndarray | None,
    threshold: Threshold | None,
    summable: bool = False,
) -> Scored | None:
    """`labels` and `groups` are indexed by the parts' rows. None if no image has a label."""
    rows, answers, flags = zip(*parts, strict=True)
    has_label = labels[np.concatenate(rows)] >= 0
    if not has_label.any():
        return None
    kept, probabilities = np.concatenate(rows)[has_label], np.concatenate(answers)[has_label]
    truth, predicted = labels[kept], decided(probabilities, threshold)
    by_group = unfamiliar = None
    if groups is not None:
        # A patient with images of two classes is a case of each.
        cases, places = np.unique(np.stack([groups[kept], truth]), axis=1, return_inverse=True)
        means = np.zeros((cases.shape[1], probabilities.shape[1]))
        np.add.at(means, places.ravel(), probabilities)
        means /= np.bincount(places.ravel())[:, None]
        by_group = Counts.of(cases[1], means, decided(means, threshold), summable)
    if flags[0] is not None:
        flagged = np.concatenate(flags)[has_label]
        unfamiliar = (int(flagged.sum()), int((predicted == truth)[flagged].sum()))
    return Scored(Counts.of(truth, probabilities, predicted, summable), by_group, unfamiliar)
