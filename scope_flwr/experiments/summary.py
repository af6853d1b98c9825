"""Turn a study's run folders into its table, under a named selection rule."""

import math
import statistics
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from scipy import special

from scope_flwr.data.splits import POOL
from scope_flwr.experiments.extras import lacking
from scope_flwr.experiments.jobs import Job
from scope_flwr.experiments.results import accuracy, kept_round_0, unadapted, validation
from scope_flwr.experiments.row_names import LAST_ROUND
from scope_flwr.experiments.study import Study
from scope_flwr.metrics.scores import NAMES

FORMAT_VERSION = 1

Scores = dict[str, dict[int, float]]  # by domain and seed
Cells = Mapping[str, float | None]  # by domain

_RULES = {
    "validation": "The round is chosen on the training sites' validation images.",
    "last": "Each run counts with its last round.",
    "oracle": "Oracle: the round is chosen on the held-out domain, so the figures are optimistic.",
}
_CHOSEN: dict[str | None, str] = {
    "validation": " Each fold and seed chose its settings on the sources' validation images.",
    "source_site": " Each fold and seed chose its settings by leaving each source site out.",
}

_SCORED = {
    "unseen": "Held-out accuracy",
    "per_site": "Each site's accuracy with its own model",
    "unlabelled": "Each unlabelled site's accuracy",
}


def summarise(study: Study, jobs: list[Job]) -> dict[str, Any]:
    """The content of a study's summary.json, from what its jobs' folders hold just now."""
    first = study.rows[0].settings
    columns = (name for job in jobs for name in _cells(job, study))
    domains = list(dict.fromkeys(columns)) or ["sites"]
    last = [row.label for row in study.rows if row.settings.keeps_last_round]
    selection, rule = study.selection, _RULES[study.selection]
    if selection == "validation" and len(last) == len(study.rows):
        selection, rule = "last", _RULES["last"]
    elif selection == "validation" and last:
        rule += f" {LAST_ROUND}{'; '.join(last)}."
    rule += _CHOSEN.get(study.choose_by, "")
    dataset = Path(study.rows[0].settings.dataset).name
    seeds = ", ".join(map(str, study.seeds))
    spread = (
        f"mean ± standard error over seeds {seeds}" if study.seeds[1:] else f"seed {seeds} only"
    )
    scored = _SCORED[first.protocol].replace("accuracy", NAMES[study.score])
    return {
        "format_version": FORMAT_VERSION,
        "protocol": first.protocol,
        "selection": selection,
        "caption": f"{scored} (%) on {dataset}, {spread}. {rule}",
        "score": study.score,
        "choose_by": study.choose_by,
        "dataset": dataset,
        "domains": domains,
        "seeds": study.seeds,
        "rows": _rows(study, domains, jobs),
    }


def _rows(study: Study, domains: list[str], jobs: list[Job]) -> list[dict[str, Any]]:
    by_row = [[job for job in jobs if job.row == index] for index in range(len(study.rows))]
    scores = [_scores(study, domains, of_row, _cells) for of_row in by_row]
    alone = [_scores(study, domains, of_row, _unadapted_cells) for of_row in by_row]
    adapting = [
        of_row for row, of_row in zip(study.rows, alone, strict=True) if row.settings.adapts
    ]
    has_both = any(by_seed for of_row in adapting for by_seed in of_row.values())
    lacks = lacking([row.settings for row in study.rows])

    def figures(of_rows: list[Scores], index: int) -> dict[str, Any]:
        difference = _difference(study, of_rows[index], of_rows[0]) if index else None
        return _figures(study, of_rows[index]) | {"difference": difference}

    return [
        {
            "label": row.label,
            "settings": row.varied,
            **figures(scores, index),
            "unadapted": figures(alone, index) if has_both else None,
            "validation": _validation(study, by_row[index]),
            "lacks": lacks[index],
            "round_0_kept": _runs_at_round_0(study, domains, by_row[index]),
            "runs": [_run(study, job) for job in by_row[index]],
        }
        for index, row in enumerate(study.rows)
    ]


def _result(job: Job) -> dict[str, Any]:
    return (job.folder.result() if job.status == "finished" else None) or {}


def _cells(job: Job, study: Study) -> Cells:
    """The columns that a run fills."""
    if domain := job.settings.test_domain:
        return {domain: accuracy(_result(job), study.selection, study.score)}
    by_domain = _result(job).get(f"test_{study.score}_by_domain", {})
    return by_domain if job.settings.partition == "domain" else {"sites": by_domain.get(POOL)}


def _unadapted_cells(job: Job, study: Study) -> Cells:
    if not (domain := job.settings.test_domain):
        return {}
    read = unadapted if job.settings.adapts else accuracy
    return {domain: read(_result(job), study.selection, study.score)}


def _scores(
    study: Study, domains: list[str], jobs: list[Job], cells: Callable[[Job, Study], Cells]
) -> Scores:
    scores: Scores = {domain: {} for domain in domains}
    for job in jobs:
        for domain, score in cells(job, study).items():
            if score is not None:
                scores[domain][job.settings.seed] = score
    return scores


def _runs_at_round_0(study: Study, domains: list[str], jobs: list[Job]) -> dict[str, int]:
    kept = [job for job in jobs if kept_round_0(_result(job), study.selection)]
    return {
        domain: len(by_seed) for domain, by_seed in _scores(study, domains, kept, _cells).items()
    }


def _by_seed(study: Study, scores: Scores) -> dict[int, float]:
    """The mean over domains, for each seed that has them all."""
    whole = (seed for seed in study.seeds if all(seed in by_seed for by_seed in scores.values()))
    return {seed: statistics.fmean(by_seed[seed] for by_seed in scores.values()) for seed in whole}


def _difference(study: Study, scores: Scores, first: Scores) -> dict[str, Any] | None:
    """From the first row, paired by seed. A seed fixes the splits."""
    mine, theirs = _by_seed(study, scores), _by_seed(study, first)
    return paired_difference([mine[seed] - theirs[seed] for seed in mine if seed in theirs])


def paired_difference(gaps: list[float]) -> dict[str, Any] | None:
    """The gaps' mean with Student's 95% interval, or None if they show no spread.

    Scores move in whole images, so a few seeds often tie. An interval of no width would then claim
    a certainty that they cannot give.
    """
    if (error := _standard_error(gaps)) is None or error < 1e-9:
        return None
    mean, reach = statistics.fmean(gaps), error * float(special.stdtrit(len(gaps) - 1, 0.975))
    return {"mean": mean, "interval": [mean - reach, mean + reach], "seeds": len(gaps)}


def _figures(study: Study, scores: Scores) -> dict[str, Any]:
    means = {
        domain: statistics.fmean(of_domain.values())
        for domain, of_domain in scores.items()
        if of_domain
    }
    # A mean over some of the domains would not be comparable with the other rows.
    worst = min(means, key=means.__getitem__) if len(means) == len(scores) else None
    by_seed = list(_by_seed(study, scores).values())
    return {
        "complete": len(by_seed) == len(study.seeds),
        "mean_accuracy": None if worst is None else statistics.fmean(means.values()),
        "mean_stderr": _standard_error(by_seed),
        "worst_domain": worst,
        "worst_accuracy": None if worst is None else means[worst],
        "cells": {
            domain: {
                "accuracy": means.get(domain),
                "stderr": _standard_error(list(of_domain.values())),
                "runs": len(of_domain),
                "expected": len(study.seeds),
            }
            for domain, of_domain in scores.items()
        },
    }


def _run(study: Study, job: Job) -> dict[str, Any]:
    return {
        "folder": job.folder.path.relative_to(study.folder).as_posix(),
        "test_domain": job.settings.test_domain,
        "seed": job.settings.seed,
        "status": job.status,
        "error": job.folder.error(),
        "validation": _result(job).get("validation"),
        "choice": job.choice,
    }


def _validation(study: Study, jobs: list[Job]) -> float | None:
    """The mean over the finished runs of their score on the sources' validation images."""
    scores = [validation(_result(job), study.score) for job in jobs]
    known = [score for score in scores if score is not None]
    return statistics.fmean(known) if known else None


def _standard_error(values: list[float]) -> float | None:
    return statistics.stdev(values) / math.sqrt(len(values)) if len(values) > 1 else None
