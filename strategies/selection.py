"""The latest round, and the choice of the best one on the sites' validation images."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from scope_flwr.algorithms import Arrays
from scope_flwr.algorithms.scores import scores
from scope_flwr.config.groups import RunSettings
from scope_flwr.config.groups.run import CLASSIFICATION
from scope_flwr.strategies.base import Record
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

    @property
    def model(self) -> Arrays:
        return self.sections.get("model", {})

    @property
    def has_model(self) -> bool:
        """Round 0 has one only with a closed-form head."""
        return bool(self.round or self.sections)

    def validation(self, sites: Mapping[str, Any] | None = None) -> dict[str, float]:
        tallies = [tally for site, tally in self.tallies.items() if sites is None or site in sites]
        return scores(np.sum(tallies, axis=0)) if tallies else self.pooled


class Selection:
    def __init__(self, settings: RunSettings, record: Record) -> None:
        self._settings, self._record = settings, record
        self.named = TASKS[settings.task].named
        self.latest = self.chosen = Snapshot(0)
        # Shown every round, for the held-out curve. Nothing comes back from it.
        self.watch: Callable[[Snapshot], None] = lambda snapshot: None

    def advance(self, snapshot: Snapshot) -> None:
        self.judge()
        self.latest = snapshot
        if self._settings.keeps_last_round:
            self.chosen = snapshot

    def judge(self) -> None:
        """The latest round has all the scores that it will get."""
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
        # Only sites that scored both rounds count. A tie goes to the later round.
        competes = chosen.round or self._settings.select_start
        best = chosen.validation(latest.tallies).get(measure, 0.0) if competes else 0.0
        if latest.validation(chosen.tallies).get(measure, 0.0) >= best:
            self.chosen = latest
