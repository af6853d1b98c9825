"""Count how a model's answers compare with the truth, by image and by group."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from scope_flwr.config.groups.run import MULTILABEL, SEGMENTATION
from scope_flwr.data.catalog import Catalog, Sample
from scope_flwr.data.dataset import group_numbers
from scope_flwr.data.renumbering import Renumbering
from scope_flwr.inference.answers import AnswerBatch, Answers
from scope_flwr.inference.thresholds import Decision, decided
from scope_flwr.metrics.predictions import Counts
from scope_flwr.store.evaluation_file import Scored
from scope_flwr.tasks.multilabel import FindingCounts
from scope_flwr.tasks.segmentation import PixelCounts, mask_at


@dataclass(frozen=True)
class Scoring:
    """Compares answers with the labels, findings or masks of a catalog's samples."""

    catalog: Catalog
    classes: list[str]  # the model's
    threshold: Decision | None
    summable: bool = False  # with other sites' counts

    def of(
        self, parts: Iterable[AnswerBatch], by_row: Mapping[int, Sample] | Sequence[Sample]
    ) -> Scored | None:
        """None if no image has a label. Adapted `Answers` are also scored without adapting."""
        scored = self._scored(parts, by_row)
        if scored and isinstance(parts, Answers) and parts.received:
            alone = self._scored(parts.unadapted(), by_row)
            return replace(scored, unadapted=alone and alone.by_image)
        return scored

    def _scored(
        self, parts: Iterable[AnswerBatch], by_row: Mapping[int, Sample] | Sequence[Sample]
    ) -> Scored | None:
        numbers = Renumbering.of(self.catalog, self.classes)
        if self.catalog.task == SEGMENTATION:
            return self._masks(parts, by_row, numbers)
        rows, answers, flags = zip(*parts, strict=True)
        samples = [by_row[row] for row in np.concatenate(rows).tolist()]
        truth = numbers.labels(samples)
        known = (truth.reshape(len(truth), -1) >= 0).any(axis=1)
        if not known.any():
            return None
        truth, probabilities = truth[known], np.concatenate(answers)[known]
        groups, unfamiliar = group_numbers(samples), None
        by_group = None if groups is None else self._by_group(groups[known], truth, probabilities)
        if flags[0] is not None:
            flagged = np.concatenate(flags)[known]
            right = decided(probabilities, self.threshold) == truth if truth.ndim == 1 else 0
            unfamiliar = (int(flagged.sum()), int((flagged * right).sum()))
        return Scored(self._counts(truth, probabilities), by_group, unfamiliar)

    def _counts(self, truth: np.ndarray, probabilities: np.ndarray) -> Counts | FindingCounts:
        kind = FindingCounts if self.catalog.task == MULTILABEL else Counts
        return kind.of(truth, probabilities, decided(probabilities, self.threshold), self.summable)

    def _by_group(
        self, groups: np.ndarray, truth: np.ndarray, probabilities: np.ndarray
    ) -> Counts | FindingCounts:
        """A patient with images of two classes is a case of each, and has any image's findings."""
        keys = np.stack([groups, truth]) if truth.ndim == 1 else groups[None]
        places = np.unique(keys, axis=1, return_inverse=True)[1].ravel()
        sizes = np.bincount(places)
        means = np.zeros((len(sizes), probabilities.shape[1]))
        np.add.at(means, places, probabilities)
        cases = np.full((len(sizes), *truth.shape[1:]), -1)
        np.maximum.at(cases, places, truth)
        return self._counts(cases, means / sizes[:, None])

    def _masks(
        self,
        parts: Iterable[AnswerBatch],
        by_row: Mapping[int, Sample] | Sequence[Sample],
        numbers: Renumbering,
    ) -> Scored | None:
        """At each mask's own size. A group's Dice is the mean of its images'."""
        assert self.catalog.mask_classes
        total, flagged = None, []
        dices: dict[str | int, list[float]] = defaultdict(list)
        for part in parts:
            for n, row in enumerate(part.rows.tolist()):
                if (sample := by_row[row]).label < 0:
                    continue
                truth = numbers.of_masks[self.catalog.mask_classes.read(sample)]
                predicted = mask_at(part.probabilities[n], (truth.shape[1], truth.shape[0]))
                counts = PixelCounts.of(truth, predicted, len(self.classes))
                total = counts if total is None else PixelCounts.total([total, counts])
                dices[sample.group or row].append(float(counts.dice[1]))
                flagged += [] if part.unfamiliar is None else [part.unfamiliar[n]]
        if total is None:
            return None
        means, by_group = np.array([np.mean(own) for own in dices.values()]), None
        if len(self.classes) == 2 and any(isinstance(key, str) for key in dices):
            by_group = PixelCounts(
                total.confusion, np.array([len(means), means.sum(), means @ means])
            )
        return Scored(total, by_group, (int(sum(flagged)), 0) if flagged else None)
