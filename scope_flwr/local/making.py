"""Make a site's first model, from its unlabelled images."""

import hashlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import numpy as np

from scope_flwr import exporting
from scope_flwr.algorithms.baseline import FEWEST_IMAGES, Baseline
from scope_flwr.algorithms.correction import fewest_images
from scope_flwr.config.groups.run import CLASSIFICATION, SEGMENTATION
from scope_flwr.data.catalog import Catalog
from scope_flwr.data.options import ReadingOptions
from scope_flwr.errors import ScopeError
from scope_flwr.inference.account import unfamiliar_warning
from scope_flwr.inference.answers import Answers, SiteImages
from scope_flwr.inference.scoring import Scoring
from scope_flwr.local import labels
from scope_flwr.local.pool import Pool, PoolImage, choose
from scope_flwr.prediction import Predictor
from scope_flwr.privacy import lineage
from scope_flwr.report.card_scores import CardScores
from scope_flwr.store import model_file
from scope_flwr.store.evaluation_file import Evaluation

VERSIONS = "versions"  # The folder that holds every model that a site has made.
_NO_ADAPTATION = {
    "ttablend_target": "none",
    "tta_correction": False,
    "site_centring": False,
    "adaptation": None,
}

Warn = Callable[[Iterable[str]], None]


@dataclass(frozen=True)
class FirstModel:
    """A model that has adapted to a site and no longer changes, with that site's images."""

    predictor: Predictor
    pool: Pool
    evaluation: Evaluation | None  # On those images, if their folders or their table give labels.

    def write(self, folder: Path, name: str, scores: CardScores, onnx: bool) -> None:
        """Write all the files of a site's folder but the backbone's. `scores` are the run's."""
        kept = ("test_", "validation", "selected_round", "rounds")
        result = {
            key: value
            for key, value in scores.result.items()
            if key.startswith(kept) and "_by_" not in key
        }
        if estimate := scores.result.get("new_site_estimate"):  # It has each source's score too.
            means = {key: value for key, value in estimate.items() if isinstance(value, float)}
            result["new_site_estimate"] = means
        origin = self.pool.origin | {"result": result, "run_adapts": scores.run_adapts}
        replace(self.pool, origin=origin).save(folder)
        if self.predictor.task != SEGMENTATION:
            labels.Sheet().write(folder / labels.FILE_NAME, self.pool)
        scores = replace(scores, is_adapted=True, at_its_site=self.evaluation)
        exporting.write_model(self.predictor, folder, name, scores, onnx)
        save_version(self.predictor, folder)


def make_site(
    received: Predictor,
    paths: Sequence[Path],
    options: ReadingOptions,
    warn: Warn,
    skip_bad: bool = False,
) -> FirstModel:
    """Adapt to the images in `paths`, and choose those to label. No label has a say in either.

    Args:
        received: The model, opened with `adapt=True` and described as an export.
    """
    if received.description.local:
        raise ScopeError(
            "This model has been adapted to a site already, and no longer holds what adapting "
            "needs. Adapt the model that you received."
        )
    catalog, intensity = received.listed(paths, options)
    warn(problem.message for problem in catalog.problems if problem.kind != "unlabelled")
    answers = received.answers_for(catalog, intensity, skip_bad)
    model, settings = answers.model, received.model.settings
    # Each batch had a blend of its own, and the site's model has their mean.
    site = SiteImages(answers.images) if settings.tta_scope == "batch" else answers.site
    features = site.features(model)
    probabilities = None if settings.is_dense else model.probabilities(features)
    baseline = Baseline.of(features, probabilities if received.task == CLASSIFICATION else None)
    warn(_warnings(received, catalog, answers, features, baseline))

    samples = [catalog.samples[row] for row in answers.images.rows[: len(features)]]
    images = [PoolImage.of(one, site.images.read(np.array([n]))) for n, one in enumerate(samples)]
    to_teach = to_check = np.zeros(0, np.int64)
    before = np.zeros((0, len(received.classes)), np.float32)
    if probabilities is not None:
        to_teach, to_check = choose(images, features, probabilities, settings.seed)
    if len(to_check):
        before = received.model.probabilities(received.model.features(site.images.some(to_check)))
    origin = {"model": digest_of(received), "window": options.window, "channels": options.channels}
    pool = Pool(images, features, to_teach, to_check, before, origin)

    familiarity = None if baseline else model.trained.familiarity
    model = model.with_parts(library=[], centre=None, familiarity=familiarity, baseline=baseline)
    description = replace(
        received.description,
        settings=received.description.settings | _NO_ADAPTATION,
        lineage=[
            *(received.description.lineage or []),
            lineage.adapted(paths, len(answers.images)),
        ],
        local=stamp(0),
    )
    model = replace(model, settings=settings.without_adaptation())
    first = replace(received, model=model, description=description, whole_site=False)
    return FirstModel(first, pool, _evaluation(received, catalog, answers))


def stamp(version: int) -> dict[str, Any]:
    """The part of a model's description that says which of a site's versions it is."""
    return {"version": version, "made": datetime.now(UTC).isoformat(timespec="seconds")}


def version_path(folder: Path, number: int) -> Path:
    """The model file of one of a site's versions."""
    return folder / VERSIONS / f"{number}.safetensors"


def save_version(predictor: Predictor, folder: Path) -> None:
    """Keep a model among the site's versions."""
    assert predictor.description.local
    path = version_path(folder, predictor.description.local["version"])
    path.parent.mkdir(exist_ok=True)
    model_file.save_model(path, predictor.model.trained, predictor.description)


def digest_of(received: Predictor) -> str:
    """Of a model's weights, to tell whether a site was made from it."""
    weights = received.model.trained.shared
    return hashlib.sha256(b"".join(weights[name].tobytes() for name in sorted(weights))).hexdigest()


def _warnings(
    received: Predictor,
    catalog: Catalog,
    answers: Answers,
    features: np.ndarray,
    baseline: Baseline | None,
) -> list[str]:
    flags, settings = received.model.unfamiliar(features), received.model.settings
    warnings = [] if flags is None else unfamiliar_warning(int(flags.sum()), len(flags))
    if skipped := len(catalog.samples) - len(answers.images):
        warnings.append(f"{skipped} images cannot be read, and are left out.")
    if settings.corrects and len(features) < (fewest := fewest_images(len(received.classes))):
        warnings.append(f"The correction needs {fewest} images or more, and was left out.")
    if baseline is None:
        warnings.append(
            f"With under {FEWEST_IMAGES} images, the model cannot tell when they change."
        )
    return warnings + [answers.account.reason] * (settings.adapts and not answers.account.adapted)


def _evaluation(received: Predictor, catalog: Catalog, answers: Answers) -> Evaluation | None:
    if received.task != CLASSIFICATION or all(sample.label < 0 for sample in catalog.samples):
        return None
    scored = Scoring(catalog, received.classes, received.threshold).of(answers, catalog.samples)
    return Evaluation("", received.classes, scored, received.positive) if scored else None
