"""Follow the most recent images, and test them against the site's baseline."""

import logging
import threading
from collections import Counter, deque
from datetime import UTC, datetime
from typing import Any, NamedTuple

import numpy as np
from pydantic import BaseModel, Field

from scope_flwr.config.groups.run import CLASSIFICATION
from scope_flwr.inference.account import change_in_words
from scope_flwr.prediction import Answered, Predictor
from scope_flwr.training.learner import pooled

WINDOW = 100
_TEST_EVERY = 20  # images
_HISTORY = 100  # tests
_NO_BASELINE = "This model has no baseline of this site's images. `scope-flwr adapt` makes one."

log = logging.getLogger(__name__)


class DriftPoint(BaseModel):
    """The score of one test."""

    time: datetime
    score: float


class Drift(BaseModel):
    """What the most recent images show. The verdicts are null while there is no way to tell."""

    images: int = Field(default=0, description=f"How many recent images count, at most {WINDOW}.")
    images_changed: bool | None = None
    mix_changed: bool | None = None
    score: float | None = Field(default=None, description="The images have changed from 1 upwards.")
    summary: str = "No images have been answered yet."
    answers: dict[str, int] = Field(default={}, description="How many of them got each class.")
    unsure: int = 0
    unfamiliar: int = 0
    history: list[DriftPoint] = []


class _Seen(NamedTuple):
    """All that is remembered of an image. It holds neither its pixels nor its name."""

    features: np.ndarray
    labels: list[str]
    unsure: bool
    unfamiliar: bool


def labels_of(prediction: Any) -> list[str]:
    """The class or the findings of any kind of prediction. A mask has none."""
    return [prediction.label] if hasattr(prediction, "label") else getattr(prediction, "labels", [])


class DriftWatch:
    """The last images that the server has answered. Threads can share it.

    All versions of a site's model give an image the same features, so the images are kept through
    an update, which therefore cannot silence an alarm.

    Attributes:
        latest: The result of the last test, which may be a few images behind.
    """

    def __init__(self) -> None:
        self.latest = Drift()
        self._recent: deque[_Seen] = deque(maxlen=WINDOW)
        self._history: deque[DriftPoint] = deque(maxlen=_HISTORY)
        self._added = self._tested_at = self._recorded_at = 0
        self._lock = threading.RLock()

    def add(self, answered: Answered, predictor: Predictor) -> None:
        """Remember the images that `predictor` has just answered, and test them if that is due."""
        with self._lock:
            for one, features in zip(answered.predictions, pooled(answered.features), strict=True):
                flags = bool(getattr(one, "unsure", False)), bool(one.unfamiliar)
                # A row that is not copied would keep its whole batch in memory.
                self._recent.append(_Seen(features.copy(), labels_of(one), *flags))
                self._added += 1
            if self._added - self._tested_at >= _TEST_EVERY:
                self.test(predictor)

    def test(self, predictor: Predictor) -> Drift:
        """Compare the recent images with the baseline, and log a warning when they change."""
        with self._lock:
            if self._tested_at == self._added:
                return self.latest
            rows, labels, unsure, unfamiliar = zip(*self._recent, strict=True)
            features, has_mix = np.stack(rows), predictor.task == CLASSIFICATION
            probabilities = predictor.model.probabilities(features) if has_mix else None
            comparison = predictor.change(features, probabilities)
            drift = Drift(
                images=len(features),
                summary=change_in_words(comparison) if comparison else _NO_BASELINE,
                answers=Counter(name for names in labels for name in names),
                unsure=sum(unsure),
                unfamiliar=sum(unfamiliar),
            )
            if comparison and comparison.enough:
                drift.images_changed = bool(comparison.images_changed)
                drift.mix_changed = bool(comparison.mix_changed)
                drift.score = float(comparison.score)
                if not self._history or self._added - self._recorded_at >= _TEST_EVERY:
                    self._recorded_at = self._added
                    self._history.append(DriftPoint(time=datetime.now(UTC), score=drift.score))
            drift.history = list(self._history)
            if drift.images_changed and not self.latest.images_changed:
                log.warning("Warning: %s", drift.summary)
            self.latest, self._tested_at = drift, self._added
            return drift
