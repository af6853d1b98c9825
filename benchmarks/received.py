"""What a site gets from a model that it received: `study=A+B`, and `features=FOLDER` to keep them.

Each run's held-out domain is the site. Its images pass through the network once, and everything
else is worked out from their features. The figures are percentages.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import scipy

from benchmarks.adaptation import runs_of
from scope_flwr.algorithms import ridge
from scope_flwr.algorithms.asking import most_teaching
from scope_flwr.algorithms.baseline import Baseline
from scope_flwr.algorithms.centring import Centre
from scope_flwr.algorithms.correction import fit_correction
from scope_flwr.algorithms.layout import HEAD_BIAS, HEAD_WEIGHT
from scope_flwr.algorithms.teaching import taught_head
from scope_flwr.config import load_settings
from scope_flwr.federation.plan import catalog_of, make_plan
from scope_flwr.inference.model import Model
from scope_flwr.metrics.calibration import Calibration
from scope_flwr.metrics.checking import local_power, sure_from
from scope_flwr.metrics.predictions import Predictions
from scope_flwr.store.folder import RunFolder
from scope_flwr.store.model_file import load_model
from scope_flwr.training.batches import Images
from scope_flwr.training.runtime import backbone_of

SITE_IMAGES, POOL_IMAGES, CHANGED_IMAGES, WINDOW = 500, 300, 150, 100
DRAWS, SAMPLES, WINDOWS = 5, 100, 20
LABELS = (0, 10, 20, 50, 100)  # but never more than half of the pool
SAMPLE_SIZES, ACCURACIES = (20, 50, 100), (0.8, 0.9, 0.95)
COSTLY = 0.05  # a loss of balanced accuracy that must be noticed

# A figure's place in the results, and one draw's value.
Figures = Iterator[tuple[tuple[str, ...], float]]


def blurred(pixels: np.ndarray, sigma: float) -> np.ndarray:
    return scipy.ndimage.gaussian_filter(pixels.astype(np.float32), (0, sigma, sigma, 0))


def restained(pixels: np.ndarray, strength: float) -> np.ndarray:
    """Scale the optical density of each colour."""
    return 255 * (pixels / 255) ** (1 + strength * np.array([1, -1, 0.5]))


CHANGES: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "blur 1.5": lambda pixels: blurred(pixels, 1.5),
    "blur 3": lambda pixels: blurred(pixels, 3),
    "stain 0.3": lambda pixels: restained(pixels, 0.3),
    "stain 0.6": lambda pixels: restained(pixels, 0.6),
}


@dataclass(frozen=True)
class Pool:
    """Some of a site's images, and the model as it has adapted to them without labels."""

    features: np.ndarray
    labels: np.ndarray
    weight: np.ndarray
    bias: np.ndarray
    probabilities: np.ndarray

    @classmethod
    def of(cls, site: Mapping[str, np.ndarray], rows: np.ndarray) -> "Pool":
        features, weight = site["features"][rows], site["weight"]
        taken = weight @ Centre(site["means"], site["variance"]).shift(features, weight)
        logits = features @ weight.T + site["bias"] - taken
        correction = fit_correction(features, logits, calibrated=True, uncentre=taken)
        answers = correction.apply(features, logits) if correction else _softmax(logits)
        calibrated = Calibration(site["power"]).apply(answers)
        return cls(features, site["labels"][rows], weight, site["bias"] - taken, calibrated)

    def taught(self, rows: np.ndarray, labels: np.ndarray) -> np.ndarray:
        """Return every image's probabilities after teaching."""
        head = (self.weight, self.bias)
        weight, bias = taught_head(
            *head, self.features, rows, labels, len(self.bias), self.probabilities
        )
        return _softmax(self.features @ weight.T + bias)

    def from_labels_alone(self, rows: np.ndarray) -> np.ndarray:
        """Return the logits of a closed-form head that knows nothing but these labels."""
        centred, labels = self.features - self.features.mean(axis=0), self.labels[rows]
        weights = ridge.class_weights(np.bincount(labels, minlength=len(self.bias)))
        weight, bias = ridge.solve([ridge.statistics(centred[rows], labels, weights)])
        return centred @ weight.T + bias

    def score(self, answers: np.ndarray, labelled: np.ndarray) -> float:
        """Return the balanced accuracy on the images that were not labelled."""
        return _balanced(np.delete(answers, labelled, axis=0), np.delete(self.labels, labelled))


def measure(given: Mapping[str, Any]) -> dict[str, Any]:
    """Return each figure's mean over the draws of a site, and then over a data set's sites."""
    by_site: dict[tuple[str, ...], list[float]] = defaultdict(list)
    for run in runs_of(given["study"]):
        site, draws = _kept_features(run, given.get("features")), defaultdict(list)
        for part in (teaching, checking, drift):
            for place, value in part(site, np.random.default_rng(0)):
                draws[place].append(value)
        for place, values in draws.items():
            by_site[(str(site["dataset"]), *place)].append(float(np.mean(values)))
    results: dict[str, Any] = defaultdict(lambda: defaultdict(dict))
    for (dataset, row, column), values in by_site.items():
        results[dataset][row][column] = round(100 * float(np.mean(values)), 1)
    return results


def teaching(site: Mapping[str, np.ndarray], rng: np.random.Generator) -> Figures:
    """The balanced accuracy after so many labels. Each draw takes other images for the pool."""
    for draw in range(DRAWS):
        pool = _drawn_pool(site, rng)
        asked = most_teaching(pool.features, pool.probabilities, max(LABELS), draw)
        shuffled, classes = rng.permutation(len(pool.labels)), len(pool.bias)
        for count in LABELS:
            chosen, random = (rows[: min(count, len(shuffled) // 2)] for rows in (asked, shuffled))
            ways = {"untaught, without the chosen": (pool.probabilities, chosen)}
            if count:
                ways["chosen"] = pool.taught(chosen, pool.labels[chosen]), chosen
                ways["random"] = pool.taught(random, pool.labels[random]), random
                ways["untaught, without the random"] = pool.probabilities, random
                ways["the chosen labels alone"] = pool.from_labels_alone(chosen), chosen
            if count == 20:
                spoilt, wrong = pool.labels[chosen], rng.permutation(len(chosen))[:2]
                spoilt[wrong] = (spoilt[wrong] + rng.integers(1, classes, 2)) % classes
                ways["chosen, 2 wrong"] = pool.taught(chosen, spoilt), chosen
            for way, (answers, labelled) in ways.items():
                yield (way, f"{count} labels"), pool.score(answers, labelled)


def checking(site: Mapping[str, np.ndarray], rng: np.random.Generator) -> Figures:
    """How often a random sample tells the truth about the model that 20 labels taught."""
    pool = _drawn_pool(site, rng)
    chosen = most_teaching(pool.features, pool.probabilities, 20, 0)
    answers = np.delete(pool.taught(chosen, pool.labels[chosen]), chosen, axis=0)
    labels, names = np.delete(pool.labels, chosen), [""] * len(pool.bias)
    right, balanced = answers.argmax(axis=1) == labels, _balanced(answers, labels)
    for size in SAMPLE_SIZES:
        column = f"a sample of {size}"
        for rows in rng.integers(len(labels), size=(SAMPLES, size)):
            sample = Predictions(names, labels[rows], answers[rows])
            low, high = sample.accuracy.interval
            yield ("accuracy covered", column), low <= right.mean() <= high
            low, high = sample.balanced_interval
            yield ("balanced accuracy covered", column), low <= balanced <= high
            power = np.array([local_power(answers[rows], labels[rows])])
            calibrated = Calibration(power).apply(answers)
            yield ("calibration error", column), Predictions(names, labels, calibrated).ece
            confidences = calibrated.max(axis=1)
            for accuracy in ACCURACIES:
                limit = sure_from(confidences[rows], right[rows], accuracy)
                sure = confidences >= (np.inf if limit is None else limit)
                is_kept = not sure.any() or right[sure].mean() >= accuracy
                yield (f"{accuracy:.0%} kept", column), is_kept
                yield (f"{accuracy:.0%} shown", column), limit is not None
                yield (f"answers sure at {accuracy:.0%}", column), sure.mean()
    yield ("calibration error", "no sample"), Predictions(names, labels, answers).ece


def drift(site: Mapping[str, np.ndarray], rng: np.random.Generator) -> Figures:
    """How often windows of later images raise an alarm. The first images are the baseline."""
    features, labels = site["features"], site["labels"]
    if (known := min(len(labels) - CHANGED_IMAGES, POOL_IMAGES)) < WINDOW:
        return
    pool = Pool.of(site, np.arange(known))
    baseline, answers = Baseline.of(pool.features, pool.probabilities), pool.probabilities
    assert baseline is not None
    later, counts = features[known:], np.bincount(labels[known:])
    yield ("as before", "unfamiliar"), baseline.familiarity.flags(later).mean()
    for _ in range(5 * WINDOWS):
        # A window holds no image twice, so a smaller one can have a more lopsided mix.
        chances = rng.dirichlet(np.full(len(counts), 0.3))[labels[known:]] + 1e-9
        chances /= counts[labels[known:]]
        windows = {"as before": rng.permutation(len(later))[:WINDOW]} | {
            f"another mix, {size} images": rng.choice(
                len(later), size, replace=False, p=chances / chances.sum()
            )
            for size in (WINDOW // 2, WINDOW)
        }
        for kind, rows in windows.items():
            comparison = baseline.compared(later[rows], answers)
            yield (kind, "images changed"), comparison.images_changed
            yield (kind, "mix changed"), comparison.mix_changed

    def accuracy(last: np.ndarray) -> float:
        return _balanced(last @ pool.weight.T + pool.bias, labels[-CHANGED_IMAGES:])

    for change in (name for name in CHANGES if name in site):
        cost = accuracy(features[-CHANGED_IMAGES:]) - accuracy(site[change])
        yield (change, "cost"), cost
        for _ in range(WINDOWS):
            window = rng.permutation(site[change])[:WINDOW]
            is_noticed = baseline.compared(window, answers).images_changed
            yield (change, "images changed"), is_noticed
            if cost >= COSTLY:
                yield ("a change that costs 5 points", "images changed"), is_noticed


def site_features(folder: RunFolder) -> dict[str, Any]:
    """Return a run's head, and the features of its held-out images, the test images first."""
    settings, trained = load_settings([str(folder.settings)]), load_model(folder.model)[0]
    assert trained.centre and trained.calibration, "The run must use the default recipe."
    with make_plan(settings, catalog_of(settings)) as plan:
        domains = np.array([sample.domain for sample in plan.dataset.catalog.samples])
        held_out = np.flatnonzero((domains == plan.split.test_domain) & (plan.dataset.labels >= 0))
        others = np.random.default_rng(0).permutation(np.setdiff1d(held_out, plan.split.test))
        images = plan.images(np.r_[plan.split.test, others][:SITE_IMAGES])
        model = Model(trained, plan.split.classes, settings, backbone_of(settings))
        site = {"features": model.features(images), "labels": images.labels}
        last = images.some(slice(-CHANGED_IMAGES, None))
        for name, change in CHANGES.items():
            pixels = change(last.read()).round().astype(np.uint8)
            site[name] = model.features(Images(pixels, np.arange(len(last)), last.labels))
    return site | {
        "dataset": Path(settings.dataset).name,
        "weight": trained.shared[HEAD_WEIGHT],
        "bias": trained.shared[HEAD_BIAS],
        "means": trained.centre.means,
        "variance": trained.centre.variance,
        "power": trained.calibration.power,
    }


def _kept_features(run: Path, folder: str | None) -> dict[str, Any]:
    if not folder:
        return site_features(RunFolder(run))
    if not (file := Path(folder, f"{run.name}.npz")).exists():
        file.parent.mkdir(parents=True, exist_ok=True)
        np.savez(file, **site_features(RunFolder(run)))
    return dict(np.load(file))


def _drawn_pool(site: Mapping[str, np.ndarray], rng: np.random.Generator) -> Pool:
    images = len(site["labels"])
    return Pool.of(site, rng.permutation(images)[: min(POOL_IMAGES, images * 9 // 10)])


def _balanced(answers: np.ndarray, labels: np.ndarray) -> float:
    right = answers.argmax(axis=1) == labels
    return float(np.average(right, weights=1 / np.bincount(labels)[labels]))


def _softmax(logits: np.ndarray) -> np.ndarray:
    return scipy.special.softmax(logits, axis=1)
