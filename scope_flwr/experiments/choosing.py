"""Choose among settings for each fold and seed, from its source sites alone."""

import dataclasses
import statistics
from collections import defaultdict
from collections.abc import Callable
from typing import Any

from scope_flwr.config import Settings
from scope_flwr.data.catalog import Catalog
from scope_flwr.errors import ScopeError
from scope_flwr.experiments.jobs import Job
from scope_flwr.experiments.results import validation
from scope_flwr.experiments.study import Row, Study
from scope_flwr.federation.plan import site_domains

MakeJob = Callable[[int, Settings], Job]


@dataclasses.dataclass(frozen=True)
class Candidate:
    """One combination of settings.

    Attributes:
        row: Its settings, and their name.
        run: What counts if it is chosen.
        trials: The runs that it is judged by.
    """

    row: Row
    run: Job
    trials: list[Job]


@dataclasses.dataclass(frozen=True)
class Contest:
    """The candidates for one row of the table, on one fold and seed."""

    study: Study
    candidates: list[Candidate]

    @property
    def trials(self) -> list[Job]:
        """The runs by which all the candidates are judged."""
        return [trial for candidate in self.candidates for trial in candidate.trials]

    def score_of(self, trial: Job) -> float | None:
        """The score that a trial is judged by, or None unless it has finished."""
        result = (trial.folder.result() if trial.status == "finished" else None) or {}
        if self.study.choose_by == "validation":
            return validation(result, self.study.score)
        return result.get(f"test_{self.study.score}")  # Its held-out domain is a source site.

    def scores(self) -> list[float | None]:
        """For each candidate, the mean over its trials, if all of them have a score."""
        each = [[self.score_of(trial) for trial in entry.trials] for entry in self.candidates]
        known = [[score for score in entry if score is not None] for entry in each]
        return [statistics.fmean(a) if a == b else None for a, b in zip(known, each, strict=True)]

    def winner(self) -> Candidate | None:
        """The best candidate, or None until every trial has ended.

        One whose trial failed loses, and a tie goes to the first.
        """
        scored = {place: score for place, score in enumerate(self.scores()) if score is not None}
        if not scored or any(trial.status == "missing" for trial in self.trials):
            return None
        return self.candidates[max(scored, key=scored.__getitem__)]

    def as_json(self) -> dict[str, Any]:
        """The chosen settings and each candidate's score. It holds no held-out score."""
        winner = self.winner()
        return {
            "chosen": winner and winner.row.varied,
            "candidates": [
                {"settings": candidate.row.varied, "score": score}
                for candidate, score in zip(self.candidates, self.scores(), strict=True)
            ],
        }


def contests_of(study: Study, runs: list[Job], catalog: Catalog, make: MakeJob) -> list[Contest]:
    """Group `runs`, a job for each of the study's rows, folds and seeds, into contests."""
    by_contest = defaultdict(list)
    for run in runs:
        row, settings = study.rows[run.row], run.settings
        trials = [run]
        if study.choose_by == "source_site":
            trials = [make(run.row, trial) for trial in leaving_a_source_out(settings, catalog)]
        by_contest[row.group, settings.seed, settings.test_domain].append(
            Candidate(row, run, trials)
        )
    return [Contest(study, candidates) for candidates in by_contest.values()]


def leaving_a_source_out(settings: Settings, catalog: Catalog) -> list[Settings]:
    """A run for each source domain, held out from the others. None of them uses the fold's own."""
    sources = site_domains(settings, catalog)
    if len(sources) < 2:
        raise ScopeError(
            f"choose_by=source_site needs two source domains or more, and here is {len(sources)}. "
            "Give choose_by=validation."
        )
    return [
        settings.replace(
            test_domain=left_out,
            source_domains="+".join(domain for domain in sources if domain != left_out),
            # A sum needs three sites, and changes a simulation's result only by rounding.
            secure_aggregation=False,
        )
        for left_out in sources
    ]


def as_chosen(study: Study, contests: list[Contest]) -> tuple[Study, list[Job]]:
    """The study with one row for each group of candidates, and the runs that fill those rows."""
    firsts = {row.group: row for row in reversed(study.rows)}
    groups = list(dict.fromkeys(row.group for row in study.rows))
    rows = []
    for group in groups:
        first = firsts[group]
        kept = {key: value for key, value in first.varied.items() if key in ("variant", "method")}
        rows.append(dataclasses.replace(first, label=group, varied=kept))
    jobs = []
    for contest in contests:
        winner = contest.winner()
        shown = winner or contest.candidates[0]
        place = groups.index(shown.row.group)
        jobs.append(dataclasses.replace(shown.run, row=place, choice=contest.as_json()))
    return dataclasses.replace(study, rows=rows), jobs
