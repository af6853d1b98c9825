"""The latest round, and the choice of the one to keep on the sites' validation images."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from scope_flwr.algorithms import Arrays
from scope_flwr.config.groups import RunSettings
from scope_flwr.config.groups.run import CLASSIFICATION
from scope_flwr.metrics.scores import gap_error, scores
from scope_flwr.strategies.context import Record
from scope_flwr.tasks import TASKS


@dataclass
class Snapshot:
    """The federation after a round. Its arrays never change, so they are stored only once."""

    round: int
    sections: dict[str, Arrays] = field(default_factory=dict)
    sites: list[str] = field(default_factory=list)  # those whose replies made it
    trained: dict[str, int] = field(default_factory=dict)  # each site's last accepted round
    tallies: dict[str, list[list[int]]] = field(default_factory=dict)  # validation, by site
    judged: bool = False
    pooled: dict[str, float] = field(default_factory=dict)  # validation, from a secure sum
    groups: dict[str, int] = field(default_factory=dict)  # their images, if replies were added up
    # Of the chosen round, if an earlier one scored higher: that one's "tallies" and "pooled".
    best: dict[str, Any] = field(default_factory=dict)

    @property
    def model(self) -> Arrays:
        """The global model, which is empty before any has been made."""
        return self.sections.get("model", {})

    @property
    def has_model(self) -> bool:
        """Round 0 has one only with a closed-form head."""
        return bool(self.round or self.sections)

    def add_tallies(self, by_site: Mapping[str, list[list[int]]]) -> None:
        """Keep sites' validation tallies, padded where only some have a column of small classes."""
        tallies = self.tallies | dict(by_site)
        width = max((len(tally[0]) for tally in tallies.values()), default=0)
        self.tallies = {
            site: [row + [0] * (width - len(row)) for row in tally]
            for site, tally in tallies.items()
        }

    def validation(self, sites: Mapping[str, Any] | None = None) -> dict[str, float]:
        """Return the scores on the validation images of these sites, or of all that gave one."""
        tallies = [tally for site, tally in self.tallies.items() if sites is None or site in sites]
        return scores(np.sum(tallies, axis=0)) if tallies else self.pooled


class Selection:
    """Holds the `latest` round, and the `chosen` one that has scored best so far."""

    def __init__(self, settings: RunSettings, record: Record, images: Mapping[str, int]) -> None:
        """`images` are each site's number of validation images, as far as they are known."""
        self._settings, self._record, self._images = settings, record, images
        self.named = TASKS[settings.task].named
        self.latest = self.chosen = Snapshot(0)
        # Shown every round, for the held-out curve. Nothing comes back from it.
        self.watch: Callable[[Snapshot], None] = lambda snapshot: None

    def advance(self, snapshot: Snapshot) -> None:
        """Judge the latest round, and make this snapshot the latest."""
        self.judge()
        self.latest = snapshot
        if self._settings.keeps_last_round:
            self.chosen = snapshot

    def judge(self) -> None:
        """Record the latest round's scores, which are now complete, and choose it if it is best."""
        latest, chosen = self.latest, self.chosen
        if latest.judged or not latest.has_model:
            return
        latest.judged = True
        if scored := latest.tallies or latest.pooled:
            by_site = {
                site: self.named(scores(np.array(tally))) for site, tally in latest.tallies.items()
            }
            event = {
                "event": "validation",
                "round": latest.round,
                **self.named(latest.validation()),
            }
            self._record(event | {"sites": by_site})
        self.watch(latest)
        if not scored or (measure := self._settings.select_by) == "last":
            return
        measure = measure if self._settings.task == CLASSIFICATION else "balanced_accuracy"
        if not (chosen.round or self._settings.select_start):
            self.chosen = latest
            return
        # Only sites that scored both rounds count. A tie goes to the later round.
        best = Snapshot(0, **chosen.best) if chosen.best else chosen
        high = best.validation(latest.tallies).get(measure, 0.0)
        score = latest.validation(best.tallies).get(measure, 0.0)
        if score >= high:
            self.chosen = latest
        elif high - score < self._settings.select_margin * gap_error(
            high, score, self._worth(measure)
        ):
            # It is measured against the best again next time, or a slow decline would pass.
            latest.best, self.chosen = {"tallies": best.tallies, "pooled": best.pooled}, latest

    def _worth(self, measure: str) -> float:
        """The number of images that the latest score is as steady as a share of."""
        tallies = self.latest.tallies
        if not tallies or self._settings.task != CLASSIFICATION:  # Others count pixels, or pairs.
            return sum(n for site, n in self._images.items() if site in tallies or not tallies)
        totals = np.sum(list(tallies.values()), axis=0)[1]
        totals = totals[totals > 0]
        if measure == "accuracy" or not len(totals):
            return float(totals.sum())
        return float(len(totals) ** 2 / (1 / totals).sum())
