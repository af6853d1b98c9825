"""A site's side of `deploy evaluate`. It keeps its own scores, and only counts can leave it."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from scope_flwr.adaptation.whole_site import adapted
from scope_flwr.clients import floor
from scope_flwr.clients.reported import with_own_means
from scope_flwr.config import Settings
from scope_flwr.config.groups.run import CLASSIFICATION
from scope_flwr.config.protection import FEWEST_IMAGES
from scope_flwr.data.cache import Cache
from scope_flwr.data.dataset import Dataset
from scope_flwr.deploy.node_config import NodeConfig
from scope_flwr.deploy.site_data import form_at, open_site_data, site_catalog
from scope_flwr.deploy.site_run import SiteRun
from scope_flwr.errors import SharedError, reported_as
from scope_flwr.federation.plan import dataset_of, images_of
from scope_flwr.files import write_json
from scope_flwr.inference.answers import AnswerBatch, Answers, SiteImages
from scope_flwr.inference.model import Model
from scope_flwr.inference.scoring import Scoring
from scope_flwr.inference.thresholds import Decision, threshold_of
from scope_flwr.privacy import small_classes
from scope_flwr.protocol import evaluation
from scope_flwr.protocol.evaluation import EvaluationRequest
from scope_flwr.store import evaluation_file, model_file
from scope_flwr.store.evaluation_file import NEW, UNUSED, VALIDATION, Evaluation, Scored
from scope_flwr.store.model_file import TrainedModel
from scope_flwr.training.batches import Images
from scope_flwr.training.centring import SiteCentring
from scope_flwr.training.runtime import backbone_of, for_answers
from scope_flwr.wire import Packet

_NO_IMAGES = "It has no labelled image of the model's classes to be scored on."


@dataclass(frozen=True)
class ScoredImages:
    """The images on which a site is scored.

    Attributes:
        dataset: The data that holds them.
        indices: Their places in it.
        on: What kind of images they are: NEW, UNUSED or VALIDATION.
        train: With validation images, the places of those that trained.
    """

    dataset: Dataset
    indices: np.ndarray
    on: str
    train: np.ndarray | None = None


@dataclass(frozen=True)
class SiteEvaluator:
    """Answers one request of an evaluation.

    Attributes:
        request: The model, and how to score it.
        config: The site's node config, with its policy.
        settings: The run's settings, as the site has checked them.
        run: What the site keeps of that run, in which it need not have taken part.
        classes: The model's class names.
    """

    request: EvaluationRequest
    config: NodeConfig
    settings: Settings
    run: SiteRun
    classes: list[str]

    @property
    def folder(self) -> Path:
        """Where the site's own scores are kept."""
        return Path(self.config.state, "evaluations", self.run.run)

    def census(self) -> Packet:
        """Return the site's part in the secure count of each class's test images."""
        with self._images() as test:
            counts = self._counted(test)
        counts *= ~self._left_out_by_policy(counts)
        if not counts.any():
            raise SharedError(_NO_IMAGES)
        return Packet({"census": {"images": small_classes.for_census(counts)}})

    def score(self, is_summed: bool) -> Packet:
        """Score the model, keep the scores, and return the counts that may leave.

        Those are none, unless they go into a secure sum (`is_summed`) or the site shares its own.
        """
        model, threshold = self._model()
        with self._images() as test:
            scoring = Scoring(test.dataset.catalog, self.classes, threshold)
            rows = test.dataset.rows[test.indices].tolist()
            samples = [test.dataset.catalog.samples[index] for index in test.indices]
            by_row = dict(zip(rows, samples, strict=True))
            answers, alone = self._answers(model, test) if rows else ([], None)

            def scored(scoring: Scoring) -> Scored | None:
                counts = scoring.of(answers, by_row) if rows else None
                unadapted = scoring.of(alone, by_row) if counts and alone else None
                return (
                    replace(counts, unadapted=unadapted.by_image)
                    if counts and unadapted
                    else counts
                )

            if (complete := scored(scoring)) is None:
                raise SharedError(_NO_IMAGES)
            self._keep(replace(complete, on=test.on), threshold)
            if not (is_summed or self.config.shares_scores):
                return Packet()
            small = self._small(self._counted(test), is_summed)
            # A name that no image has takes a class out of the scores.
            nameless = "-1" if self.settings.is_dense else ""
            names = np.where(small, nameless, self.classes).tolist()
            has_only_one = self.settings.is_dense and len(names) == 2 and small.any()
            counts = (
                None if has_only_one else scored(replace(scoring, classes=names, summable=True))
            )
        if counts is None:
            raise SharedError(
                f"It has no class with the {FEWEST_IMAGES} test images that it needs to report on "
                f"it. {evaluation.KEEPS_ITS_SCORES}"
            )
        return _as_counts(counts, test.on, len(rows))

    def _model(self) -> tuple[Model, Decision | None]:
        request, settings, classes = self.request, for_answers(self.settings), self.classes
        with reported_as("It cannot load the backbone; its node config's `model` can name a copy"):
            backbone = backbone_of(settings)
        if backbone.fingerprint != request.fingerprint:
            raise SharedError("Its backbone's weights are not the server's.")
        trained, used = TrainedModel.of(request.sections, []), settings
        if not settings.has_one_model:
            if not (path := self.run.folder / model_file.FILE_NAME).is_file():
                raise SharedError("This method gives each site its own model, and it has none.")
            trained, used = model_file.load_model(path)[0], settings.without_adaptation()
        has_two = settings.task == CLASSIFICATION and len(classes) == 2
        positive = classes[request.positive] if has_two else None
        with reported_as("It has too few validation images for that sensitivity"):
            threshold = threshold_of(trained, settings.task, classes, request.sensitivity, positive)
        used = used.replace(tta_correction=False) if threshold else used
        return Model(trained, classes, used, backbone).check(), threshold

    def _answers(
        self, model: Model, test: ScoredImages
    ) -> tuple[Iterable[AnswerBatch], Answers | None]:
        """The answers, and those without adapting where the first cannot give them themselves.

        Validation images are too few to adapt to. The run removed the site's shift from them with
        the help of its labels, and so does this, or the same images would get two scores.
        """
        labelled = images_of(test.dataset, test.indices, self.classes)
        images = Images.cached(test.dataset.images_path, labelled.rows, np.full(len(labelled), -1))
        if test.train is None:
            return adapted(model, SiteImages(images)), None
        alone, centring = Answers.alone(model, images), self.request.as_validated
        if not centring:
            return alone, None
        train = images_of(test.dataset, test.train, self.classes)
        unshifted = replace(model, trained=model.trained.shifted(-centring["shift"]))
        with unshifted.running() as learner:
            means = with_own_means(learner, train, centring["means"])
            probabilities = SiteCentring(learner, train, means).answers(labelled)
        if calibration := model.trained.calibration:
            probabilities = calibration.apply(probabilities)
        flags = alone.all().unfamiliar
        return [AnswerBatch(images.rows, probabilities, flags)], alone

    def _counted(self, test: ScoredImages) -> np.ndarray:
        return floor.counted(images_of(test.dataset, test.indices, self.classes), len(self.classes))

    def _left_out_by_policy(self, counts: np.ndarray) -> np.ndarray:
        return small_classes.are_small(counts, self.config.min_class_images)

    def _small(self, counts: np.ndarray, is_summed: bool) -> np.ndarray:
        """Return for each class whether it stays out of the counts that leave."""
        pooled = (
            np.isin(np.arange(len(self.classes)), self.request.pooled_classes or []) & is_summed
        )
        small = small_classes.are_small(counts) & ~pooled & (not self.config.report_small_classes)
        return np.asarray(small | self._left_out_by_policy(counts))

    def _keep(self, scored: Scored, threshold: Decision | None) -> None:
        described = threshold.described(self.classes) if threshold else None
        rest = (self.request.positive, described, {self.config.name: scored})
        name, task = f"run {self.run.run[:8]}", self.settings.task
        content = Evaluation(name, self.classes, scored, *rest, task=task)
        self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        write_json(self.folder / evaluation_file.FILE_NAME, content.as_json(), flat_lists=True)

    @contextmanager
    def _images(self) -> Iterator[ScoredImages]:
        took_part = self.request.took_part or self.run.has_joined
        with _test_images(self.config, self.settings, self.run, took_part) as test:
            # Copies count once, and the order must not follow the classes.
            distinct = {test.dataset.digests[index]: index for index in test.indices}
            indices = np.array([distinct[digest] for digest in sorted(distinct)], np.int64)
            yield replace(test, indices=indices)


def _as_counts(scored: Scored, on: str, images: int) -> Packet:
    flagged, right = scored.unfamiliar or (0, 0)
    totals = {
        "left_out": images - scored.by_image.size,
        "flagged": flagged,
        "flagged_and_right": right,
        "can_flag": scored.unfamiliar is not None,
        "has_groups": scored.by_group is not None,
        "adapted": scored.unadapted is not None,
        "on_new": on == NEW,
        "on_unused": on == UNUSED,
        "on_validation": on == VALIDATION,
    }
    levels = {
        name: (getattr(scored, name) or scored.by_image).arrays() for name in evaluation.LEVELS
    }
    levels["images"] = {"totals": np.array([totals[name] for name in evaluation.TOTALS])}
    return evaluation.SiteCounts.of(Packet(evaluation.in_units(levels, evaluation.UNIT)))


@contextmanager
def _test_images(
    config: NodeConfig, settings: Settings, run: SiteRun, took_part: bool
) -> Iterator[ScoredImages]:
    """Choose images that did not train the model, and are no copy or group-mate of one that did."""
    if config.test_data or not took_part or settings.protocol == "unlabelled":
        test_config = config.model_copy(update={"data": config.test_data or config.data})
        cache = Cache(Path(settings.cache_dir), settings.cache_gb)
        with reported_as("Its labelled test images are missing, or cannot be read"):
            # For a model of single images, a new site's slices must not become scans.
            as_trained = settings.replace(views=settings.views or 0)
            catalog = site_catalog(test_config, cache, form_at(test_config, as_trained))
            dataset = dataset_of(settings, catalog, fit=False)
        with dataset:
            indices = np.arange(len(dataset.labels))
            if took_part and settings.protocol != "unlabelled":
                with open_site_data(config, settings, 0) as data:
                    indices = _unseen(
                        dataset, data.dataset, [*data.split.train, *data.split.val], by_group=False
                    )
            yield ScoredImages(dataset, indices, UNUSED if took_part and config.test_data else NEW)
        return
    with open_site_data(config, settings, 0) as data:
        if not run.began_with(data.dataset.fingerprint):
            raise SharedError(
                "Its images have changed since the run, so it cannot tell which of them trained. "
                "Its node config can name others with test_data."
            )
        unused = _unseen(
            data.dataset, data.dataset, [*data.split.train, *data.split.val], by_group=True
        )
        yield (
            ScoredImages(data.dataset, unused, UNUSED)
            if len(unused)
            else ScoredImages(data.dataset, data.split.val, VALIDATION, data.split.train)
        )


def _unseen(dataset: Dataset, trained: Dataset, used: list[int], by_group: bool) -> np.ndarray:
    digests = {trained.digests[index] for index in used}
    groups = {trained.catalog.samples[index].group for index in used if by_group} - {""}
    pairs = enumerate(zip(dataset.catalog.samples, dataset.digests, strict=True))
    kept = [n for n, (s, d) in pairs if s.label >= 0 and d not in digests and s.group not in groups]
    return np.array(kept, np.int64)
