"""Turn a study's run folders into its table, under a named selection rule."""

import math
import statistics
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from scipy import special

from scope_flwr.algorithms.scores import NAMES
from scope_flwr.data.splits import POOL
from scope_flwr.experiments.jobs import Job
from scope_flwr.experiments.study import Study

FORMAT_VERSION = 1

Scores = dict[str, dict[int, float]]  # by domain and seed

_RULES = {
    "validation": "The round is chosen on the training sites' validation images.",
    "last": "Each run counts with its last round.",
    "oracle": "Oracle: the round is chosen on the held-out domain, so the figures are optimistic.",
}


_SCORED = {
    "unseen": "Held-out accuracy",
    "per_site": "Each site's accuracy with its own model",
    "unlabelled": "Each unlabelled site's accuracy",
}


def summarise(study: Study, jobs: list[Job]) -> dict[str, Any]:
    first = study.rows[0].settings
    columns = (name for job in jobs for name in _cells(job, study))
    domains = list(dict.fromkeys(columns)) or ["sites"]
    last = [row.label for row in study.rows if row.settings.keeps_last_round]
    selection, rule = study.selection, _RULES[study.selection]
    if selection == "validation" and len(last) == len(study.rows):
        selection, rule = "last", _RULES["last"]
    elif selection == "validation" and last:
        rule += f" These count with their last round: {'; '.join(last)}."
    dataset = Path(study.rows[0].settings.dataset).name
    seeds = ", ".join(map(str, study.seeds))
    spread = (
        f"mean ± standard error over seeds {seeds}" if study.seeds[1:] else f"seed {seeds} only"
    )
    scored = _SCORED[first.protocol].replace("accuracy", NAMES[study.score])
    by_row = [
        _scores(study, domains, [job for job in jobs if job.row == index])
        for index in range(len(study.rows))
    ]
    return {
        "format_version": FORMAT_VERSION,
        "protocol": first.protocol,
        "selection": selection,
        "caption": f"{scored} (%) on {dataset}, {spread}. {rule}",
        "score": study.score,
        "dataset": dataset,
        "domains": domains,
        "seeds": study.seeds,
        "rows": [
            {"label": row.label, "settings": row.varied}
            | _row(study, by_row[index], [job for job in jobs if job.row == index])
            | {"difference": _difference(study, by_row[index], by_row[0]) if index else None}
            for index, row in enumerate(study.rows)
        ],
    }


def accuracy(result: dict[str, Any], selection: str, score: str = "accuracy") -> float | None:
    if selection == "validation" or "test_accuracy_by_round" not in result:
        return result.get(f"test_{score}")
    curve = {int(number): value for number, value in result["test_accuracy_by_round"].items()}
    trained = [curve[number] for number in sorted(curve) if number] or [curve[0]]
    return float(trained[-1] if selection == "last" else max(trained))


def _cells(job: Job, study: Study) -> Mapping[str, float | None]:
    """The columns that a run fills."""
    result = job.folder.result() if job.status == "finished" else None
    if domain := job.settings.test_domain:
        return {domain: None if result is None else accuracy(result, study.selection, study.score)}
    by_domain = (result or {}).get(f"test_{study.score}_by_domain", {})
    return by_domain if job.settings.partition == "domain" else {"sites": by_domain.get(POOL)}


def _scores(study: Study, domains: list[str], jobs: list[Job]) -> Scores:
    scores: Scores = {domain: {} for domain in domains}
    for job in jobs:
        for domain, score in _cells(job, study).items():
            if score is not None:
                scores[domain][job.settings.seed] = score
    return scores


def _by_seed(study: Study, scores: Scores) -> dict[int, float]:
    """The mean over domains, for each seed that has them all."""
    whole = (seed for seed in study.seeds if all(seed in found for found in scores.values()))
    return {seed: statistics.fmean(found[seed] for found in scores.values()) for seed in whole}


def _difference(study: Study, scores: Scores, first: Scores) -> dict[str, Any] | None:
    """From the first row, paired by seed, with Student's 95% interval. A seed fixes the splits."""
    mine, theirs = _by_seed(study, scores), _by_seed(study, first)
    gaps = [mine[seed] - theirs[seed] for seed in mine if seed in theirs]
    if (error := _standard_error(gaps)) is None:
        return None
    mean, reach = statistics.fmean(gaps), error * float(special.stdtrit(len(gaps) - 1, 0.975))
    return {"mean": mean, "interval": [mean - reach, mean + reach], "seeds": len(gaps)}


def _row(study: Study, scores: Scores, jobs: list[Job]) -> dict[str, Any]:
    means = {domain: statistics.fmean(found.values()) for domain, found in scores.items() if found}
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
                "stderr": _standard_error(list(found.values())),
                "runs": len(found),
                "expected": len(study.seeds),
            }
            for domain, found in scores.items()
        },
        "runs": [
            {
                "folder": job.folder.path.relative_to(study.folder).as_posix(),
                "test_domain": job.settings.test_domain,
                "seed": job.settings.seed,
                "status": job.status,
                "error": job.folder.error(),
            }
            for job in jobs
        ],
    }


def _standard_error(values: list[float]) -> float | None:
    return statistics.stdev(values) / math.sqrt(len(values)) if len(values) > 1 else None
