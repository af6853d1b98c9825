"""What each kind of call gains or loses against `--no-adapt`, by default and with `--adapt`."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from scope_flwr.adaptation.blending import Blending
from scope_flwr.adaptation.whole_site import adapted
from scope_flwr.algorithms import ridge
from scope_flwr.algorithms.layout import HEAD_BIAS, HEAD_WEIGHT
from scope_flwr.config import Settings, load_settings
from scope_flwr.federation.plan import catalog_of, make_plan
from scope_flwr.inference.answers import SiteImages
from scope_flwr.inference.model import Model
from scope_flwr.store.folder import RunFolder
from scope_flwr.store.model_file import TrainedModel, load_model
from scope_flwr.training.batches import Images
from scope_flwr.training.runtime import backbone_of

DRAWS = 20
POOL_IMAGES = 600  # of the held-out domain, with its classes as even as it allows
SOURCE_IMAGES = 120
CALL_IMAGES = 60
SITE_IMAGES = 300
FEW_IMAGES = (1, 5, 20)
RARE_SHARES = (0.1, 0.3)  # of an even share
WEAK_IMAGES = 2  # of each class, from which a weak model's head is solved
WHOLE_SITE = "a whole site"


@dataclass(frozen=True)
class Pool:
    """A run's model, and the features of images that it did not train on."""

    settings: Settings
    trained: TrainedModel
    plain: np.ndarray
    blended: np.ndarray  # with the one blend that the first images give
    labels: np.ndarray
    is_new: np.ndarray  # whether an image is of the site to be adapted to, or of a source


@dataclass(frozen=True)
class Call:
    kind: str
    case: str  # the worst case of a kind counts
    given: np.ndarray  # the call's images, as rows of the pool
    scored: np.ndarray
    is_balanced: bool = False


def measure(given: Mapping[str, Any]) -> dict[str, Any]:
    """`study=A+B` names finished studies or runs. The figures are changes in points."""
    return {run.name: changes(pool_of(RunFolder(run))) for run in runs_of(given["study"])}


def runs_of(names: str) -> list[Path]:
    """The folders of the runs that `A+B` names, where each name is a study's or a run's."""
    named = map(Path, names.split("+"))
    return [run for path in named for run in sorted(path.glob("runs/*")) or [path]]


def pool_of(folder: RunFolder) -> Pool:
    """A run with no held-out domain takes the images that it did not use for a new site's."""
    settings, rng = load_settings([str(folder.settings)]), np.random.default_rng(0)
    with make_plan(settings, catalog_of(settings)) as plan:
        used = [index for client in plan.split.clients for index in (*client.train, *client.val)]
        labels, classes = plan.dataset.labels, len(plan.split.classes)
        unused = rng.permutation(np.setdiff1d(np.flatnonzero(labels >= 0), used))
        domains = np.array([plan.dataset.catalog.samples[index].domain for index in unused])
        held_out = domains == plan.split.test_domain
        sources = _evenly(unused[~held_out], labels, SOURCE_IMAGES // classes, rng)
        others = unused[held_out] if held_out.any() else unused[~np.isin(unused, sources)]
        new = _evenly(others, labels, POOL_IMAGES // classes, rng)
        images, trained = plan.images(np.r_[new, sources]), load_model(folder.model)[0]
        model = Model(trained, plan.split.classes, settings, backbone_of(settings))
        site = SiteImages(images)
        plain = site.features(model)
        blended = site.features(Blending().fit(model, site)) if settings.blends else plain
    return Pool(settings, trained, plain, blended, images.labels, np.arange(len(plain)) < len(new))


def changes(pool: Pool) -> dict[str, Any]:
    """For each kind of call, its worst case's mean change over the draws."""
    rng = np.random.default_rng(0)
    calls = list(_calls(pool, rng))
    found = _worst(pool, calls)
    weak = _worst(_weakened(pool, rng), calls)
    return found | {f"a weak model, {kind}": figures for kind, figures in weak.items()}


def _worst(pool: Pool, calls: list[Call]) -> dict[str, Any]:
    classes = [str(number) for number in range(len(pool.trained.shared[HEAD_BIAS]))]
    # The features stand for the blend, so the model needs no library.
    trained, backbone = replace(pool.trained, library=[]), backbone_of(pool.settings)
    model = Model(trained, classes, pool.settings, backbone)
    scores: dict[tuple[str, str], dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for call in calls:
        before = _score(pool, model, call, adapts=False)
        scores[call.kind, "--no-adapt"][call.case].append(before)
        after = _score(pool, model, call, adapts=True)
        scores[call.kind, "--adapt"][call.case].append(after - before)
    found: dict[str, Any] = defaultdict(dict)
    for (kind, way), cases in scores.items():
        means = [round(100 * float(np.mean(draws)), 1) for draws in cases.values()]
        mean = round(float(np.mean(means)), 1)
        found[kind][way] = mean if way == "--no-adapt" else {"worst": min(means), "mean": mean}
    return dict(found)


def _score(pool: Pool, model: Model, call: Call, adapts: bool) -> float:
    features, labels = pool.blended if adapts else pool.plain, pool.labels[call.scored]
    if adapts:
        site = SiteImages(Images(None, call.given, call.given))
        site.keep(model, features[call.given])
        model = adapted(model, site).model
    right = model.probabilities(features[call.scored]).argmax(axis=1) == labels
    weights = 1 / np.bincount(labels)[labels] if call.is_balanced else None
    return float(np.average(right, weights=weights))


def _calls(pool: Pool, rng: np.random.Generator) -> Iterator[Call]:
    new, sources = np.flatnonzero(pool.is_new), np.flatnonzero(~pool.is_new)
    by_class = [new[pool.labels[new] == label] for label in np.unique(pool.labels[new])]

    def some(rows: np.ndarray, count: int) -> np.ndarray:
        return rng.permutation(rows)[:count]

    def call(kind: str, case: object, *parts: np.ndarray) -> Call:
        return Call(kind, str(case), rows := np.concatenate(parts), rows)

    yield Call(WHOLE_SITE, "", new, new, is_balanced=True)
    for _ in range(DRAWS):
        for label, rows in enumerate(by_class):
            yield call("one class", label, some(rows, CALL_IMAGES))
            pair = (some(own, CALL_IMAGES // 2) for own in (rows, by_class[label - 1]))
            yield call("two classes", label, *pair)
            for share in RARE_SHARES:
                common = [some(own, SITE_IMAGES // len(by_class)) for own in by_class]
                mean = np.mean([len(own) for own in common])
                common[label] = some(rows, max(round(share * mean), 1))
                # Its recall is taken on all its images, for a draw holds too few of them.
                yield Call("a rare class", f"{label} at {share}", np.concatenate(common), rows)
        for count in FEW_IMAGES:
            yield call("a few images", count, some(new, count))
        yield call("mixed sites", "", some(new, CALL_IMAGES), some(sources, CALL_IMAGES))
        yield call("the sources' own images", "", some(sources, CALL_IMAGES))


def _weakened(pool: Pool, rng: np.random.Generator) -> Pool:
    """With a head that was solved from a few of the sources' images."""
    rows = _evenly(np.flatnonzero(~pool.is_new), pool.labels, WEAK_IMAGES, rng)
    weights = np.ones(len(pool.trained.shared[HEAD_BIAS]))
    weight, bias = ridge.solve([ridge.statistics(pool.plain[rows], pool.labels[rows], weights)])
    shared = pool.trained.shared | {HEAD_WEIGHT: weight, HEAD_BIAS: bias}
    return replace(pool, trained=replace(pool.trained, shared=shared))


def _evenly(
    rows: np.ndarray, labels: np.ndarray, a_class: int, rng: np.random.Generator
) -> np.ndarray:
    """Up to `a_class` of `rows` for each class, shuffled."""
    parts = [rows[labels[rows] == label][:a_class] for label in np.unique(labels[rows])]
    return rng.permutation(np.concatenate(parts))
