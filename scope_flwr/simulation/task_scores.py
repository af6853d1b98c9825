"""Score a simulation of findings or masks once it has ended, and keep that as its evaluation."""

from collections import defaultdict
from dataclasses import replace
from typing import Any

import numpy as np

from scope_flwr.adaptation.whole_site import adapted
from scope_flwr.config import Settings
from scope_flwr.federation.plan import Plan
from scope_flwr.files import write_json
from scope_flwr.inference.answers import SiteImages
from scope_flwr.inference.model import Model
from scope_flwr.inference.scoring import Scoring
from scope_flwr.inference.thresholds import threshold_of
from scope_flwr.store import evaluation_file, model_file
from scope_flwr.store.evaluation_file import Evaluation, Scored
from scope_flwr.store.folder import RunFolder
from scope_flwr.store.held_out_file import SCORING_VERSION
from scope_flwr.tasks import TASKS
from scope_flwr.training.batches import Images


def score_task(settings: Settings, plan: Plan, backbone: Any, folder: RunFolder) -> dict[str, Any]:
    """Return the result's fields. With a model for each site, a score is the mean over domains."""
    split, without = plan.split, folder.sites_without_model()
    tests = {str(split.test_domain): (folder.model, split.test, str(split.test_domain))}
    has_one = settings.has_one_model
    if not has_one:
        settings, tests = settings.without_adaptation(), {}
        for index, client in enumerate(plan.before_pooling or split.clients):
            owner = (0, split.clients[0].name) if plan.before_pooling else (index, client.name)
            images = split.test if split.test_domain else client.test
            if owner[1] not in without:
                tests[client.name] = (
                    folder.site_path(*owner) / model_file.FILE_NAME,
                    images,
                    split.test_domain or client.domain,
                )
    parts, domains, threshold = {}, defaultdict(list), None
    for name, (path, indices, domain) in tests.items():
        trained = model_file.load_model(path)[0]
        threshold = threshold_of(trained, settings.task, split.classes)
        scoring = Scoring(plan.dataset.catalog, split.classes, threshold, summable=not has_one)
        if not len(indices):
            continue
        rows, samples = plan.dataset.rows[indices], plan.dataset.catalog.samples
        site = SiteImages(Images.cached(plan.dataset.images_path, rows, np.full(len(rows), -1)))
        answers = adapted(Model(trained, split.classes, settings, backbone), site)
        by_row = {row: samples[index] for row, index in zip(rows.tolist(), indices, strict=True)}
        if scored := scoring.of(answers, by_row):
            parts[name] = replace(
                scored, on=f"{domain}, held out" if split.test_domain else "its own test images"
            )
            domains[domain].append(name)
    if not parts:
        return {}
    decision = threshold.described(split.classes) if threshold and has_one else None
    overall = Scored.pooled(list(parts.values()))
    evaluation = Evaluation(
        folder.path.name,
        split.classes,
        overall,
        1,
        decision,
        {} if has_one else parts,
        task=settings.task,
    )
    write_json(folder.path / evaluation_file.FILE_NAME, evaluation.as_json(), flat_lists=True)

    figures = {name: evaluation.scores(own.by_image).figures() for name, own in parts.items()}
    by_class = evaluation.scores(overall.by_image).figures()["classes"]
    result: dict[str, Any] = {
        "test_images": len(split.test) or overall.by_image.size,
        "test_images_also_in_sources": split.also_in_sources,
        "scoring_version": SCORING_VERSION,
        "test_by_class": {
            name: {key: own["value"] for key, own in scores.items() if key != "count"}
            for name, scores in by_class.items()
        },
    }
    for score in TASKS[settings.task].tested_by:
        by_site = {name: own[score]["value"] for name, own in figures.items()}
        by_domain = {
            domain: _mean([by_site[n] for n in names]) for domain, names in domains.items()
        }
        result[f"test_{score}"] = _mean(list(by_domain.values()))
        if has_one:
            alone = evaluation.scores(overall.unadapted or overall.by_image).figures()
            result[f"test_{score}_unadapted"] = alone[score]["value"]
        else:
            result |= {f"test_{score}_by_domain": by_domain, f"test_{score}_by_site": by_site}
    return result


def _mean(values: list[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return float(np.mean(known)) if known else None
