"""Turn a study's run folders into its table, under a named selection rule."""

import math
import statistics
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from scope_flwr.data.splits import POOL
from scope_flwr.experiments.jobs import Job
from scope_flwr.experiments.study import Study

FORMAT_VERSION = 1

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
    columns = (name for job in jobs for name in _cells(job, study.selection))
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
    return {
        "format_version": FORMAT_VERSION,
        "protocol": first.protocol,
        "selection": selection,
        "caption": f"{_SCORED[first.protocol]} (%) on {dataset}, {spread}. {rule}",
        "dataset": dataset,
        "domains": domains,
        "seeds": study.seeds,
        "rows": [
            {"label": row.label, "settings": row.varied}
            | _row(study, domains, [job for job in jobs if job.row == index])
            for index, row in enumerate(study.rows)
        ],
    }


def accuracy(result: dict[str, Any], selection: str) -> float:
    if selection == "validation" or "test_accuracy_by_round" not in result:
        return float(result["test_accuracy"])
    curve = {int(number): value for number, value in result["test_accuracy_by_round"].items()}
    trained = [curve[number] for number in sorted(curve) if number] or [curve[0]]
    return float(trained[-1] if selection == "last" else max(trained))


def _cells(job: Job, selection: str) -> Mapping[str, float | None]:
    """The columns that a run fills."""
    result = job.folder.result()
    if job.settings.test_domain:
        return {job.settings.test_domain: None if result is None else accuracy(result, selection)}
    by_domain = (result or {}).get("test_accuracy_by_domain", {})
    return by_domain if job.settings.partition == "domain" else {"sites": by_domain.get(POOL)}


def _row(study: Study, domains: list[str], jobs: list[Job]) -> dict[str, Any]:
    scores: dict[str, dict[int, float]] = {domain: {} for domain in domains}
    for job in jobs:
        for domain, score in _cells(job, study.selection).items():
            if score is not None:
                scores[domain][job.settings.seed] = score
    means = {domain: statistics.fmean(own.values()) for domain, own in scores.items() if own}
    # A mean over some of the domains would not be comparable with the other rows.
    worst = min(means, key=means.__getitem__) if len(means) == len(domains) else None
    by_seed = [
        statistics.fmean(own[seed] for own in scores.values())
        for seed in study.seeds
        if all(seed in own for own in scores.values())
    ]
    return {
        "complete": len(by_seed) == len(study.seeds),
        "mean_accuracy": None if worst is None else statistics.fmean(means.values()),
        "mean_stderr": _standard_error(by_seed),
        "worst_domain": worst,
        "worst_accuracy": None if worst is None else means[worst],
        "cells": {
            domain: {
                "accuracy": means.get(domain),
                "stderr": _standard_error(list(own.values())),
                "runs": len(own),
                "expected": len(study.seeds),
            }
            for domain, own in scores.items()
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
