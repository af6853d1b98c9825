"""What test-time adaptation costs a rare class, at sites whose mix of classes is skewed."""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from scope_flwr.algorithms.correction import FEWEST_IMAGES
from scope_flwr.algorithms.predictions import Predictions
from scope_flwr.config import load_settings
from scope_flwr.federation.plan import catalog_of, make_plan
from scope_flwr.inference.classifier import Classifier
from scope_flwr.runs.folder import RunFolder
from scope_flwr.runs.model_file import load_model
from scope_flwr.training.runtime import backbone_of

DRAWS = 10
SITE_IMAGES = 400
POOL_IMAGES = 1000
SINGLE_IMAGES = 400
TAIL = 20  # the commonest class over the rarest


def measure(given: Mapping[str, Any]) -> dict[str, Any]:
    """Each figure is a mean change in points from no adaptation.

    `study=A+B` names finished studies or runs. A run with no held-out domain is scored on the
    images that it did not use. The adapters are blended once for all of a run's images, and the
    centring and the correction are fitted to each drawn site.
    """
    changes = defaultdict(list)
    named = [Path(name) for name in given["study"].split("+")]
    for path in (run for own in named for run in sorted(own.glob("runs/*")) or [own]):
        for kind, change in _changes(RunFolder(path)):
            changes[kind].append(change)
    names = ("balanced_accuracy", "rare_recall", "calibration_error", "brier_score")
    return {
        kind: dict(zip(names, (100 * np.mean(found, axis=0)).round(2).tolist(), strict=True))
        | {"sites": len(found)}
        for kind, found in changes.items()
    }


def _changes(folder: RunFolder) -> Iterator[tuple[str, np.ndarray]]:
    settings, rng = load_settings([str(folder.settings)]), np.random.default_rng(0)
    with make_plan(settings, catalog_of(settings)) as plan:
        used = [index for client in plan.split.clients for index in (*client.train, *client.val)]
        unused = np.setdiff1d(np.arange(len(plan.dataset.labels)), used)
        pool = plan.split.test if settings.test_domain else unused
        images, classes = plan.images(rng.permutation(pool)[:POOL_IMAGES]), plan.split.classes
    trained, backbone, labels = load_model(folder.model)[0], backbone_of(settings), images.labels
    plain, blending = (
        Classifier(trained, len(classes), changed, backbone)
        for changed in (settings.without_adaptation(), settings.replace(tta_correction=False))
    )
    before, features = plain.classify(images).probabilities, blending.classify(images).features
    adapting = Classifier(trained, len(classes), settings, backbone)

    def adapted(own: np.ndarray) -> np.ndarray:
        return adapting.answer(own, adapting.adapt(own, None))

    def change(rows: np.ndarray, after: np.ndarray, rare: list[int]) -> np.ndarray:
        return _scores(labels[rows], after, rare) - _scores(labels[rows], before[rows], rare)

    for kind, mix, rare in _mixes(len(classes), rng):
        have = np.bincount(labels, minlength=len(classes))
        if (size := min(SITE_IMAGES, int((have / mix).min()))) < FEWEST_IMAGES:
            continue
        parts = (rng.permutation(np.flatnonzero(labels == c)) for c in range(len(classes)))
        counts = np.maximum(np.round(mix * size).astype(int), 1)
        rows = np.concatenate([part[:count] for part, count in zip(parts, counts, strict=True)])
        yield kind, change(rows, adapted(features[rows]), rare)
    rows = np.arange(min(SINGLE_IMAGES, len(labels)))
    alone = [images.some(np.array([row])) for row in rows]
    after = np.concatenate([blending.classify(image).probabilities for image in alone])
    counts = np.bincount(labels[rows])
    rarest = int(np.where(counts, counts, len(rows) + 1).argmin())
    yield "one image at a time", change(rows, after, [rarest])


def _mixes(classes: int, rng: np.random.Generator) -> Iterator[tuple[str, np.ndarray, list[int]]]:
    for share, rare, _ in itertools.product((0.03, 0.1, 0.2), range(classes), range(DRAWS)):
        mix = np.full(classes, (1 - share) / (classes - 1))
        mix[rare] = share
        yield f"class {rare} at {share:.0%}", mix, [rare]
    for _ in range(DRAWS * classes if classes > 2 else 0):
        order, mix = rng.permutation(classes), np.empty(classes)
        mix[order] = np.geomspace(TAIL, 1, classes)
        yield "long tail", mix / mix.sum(), order[-(classes // 3) :].tolist()


def _scores(labels: np.ndarray, probabilities: np.ndarray, rare: list[int]) -> np.ndarray:
    found = Predictions([""] * probabilities.shape[1], labels, probabilities)
    recall = np.mean([found.recalls[label].value for label in rare])
    # The calibration error jumps as answers cross its bins' edges. The Brier score does not.
    brier = ((probabilities - np.eye(probabilities.shape[1])[labels]) ** 2).sum(axis=1).mean()
    return np.array([found.balanced_accuracy, recall, found.ece, brier])
