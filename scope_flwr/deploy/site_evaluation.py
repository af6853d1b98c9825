"""A site's side of `deploy evaluate`. Only counts and histograms leave it."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from scope_flwr.config import Settings
from scope_flwr.config.groups.run import CLASSIFICATION
from scope_flwr.data.cache import Cache
from scope_flwr.data.dataset import Dataset
from scope_flwr.deploy.node_config import NodeConfig
from scope_flwr.deploy.site_data import form_at, open_site_data, site_catalog
from scope_flwr.deploy.site_run import SiteRun
from scope_flwr.errors import SharedError, reported_as
from scope_flwr.federation.plan import dataset_of
from scope_flwr.inference.classifier import Classifier
from scope_flwr.inference.scoring import Scoring
from scope_flwr.inference.thresholds import threshold_of
from scope_flwr.protocol.evaluation import EvaluationRequest, SiteCounts
from scope_flwr.runs import model_file
from scope_flwr.runs.evaluation_file import NEW, UNUSED, VALIDATION
from scope_flwr.runs.model_file import TrainedModel
from scope_flwr.training.runtime import backbone_of


def evaluate_here(
    request: EvaluationRequest,
    config: NodeConfig,
    settings: Settings,
    run: SiteRun,
    classes: list[str],
) -> SiteCounts:
    took_part = request.took_part or run.has_joined
    with reported_as("It cannot load the backbone; its node config's `model` can name a copy"):
        backbone = backbone_of(settings)
    if backbone.fingerprint != request.fingerprint:
        raise SharedError("Its backbone's weights are not the server's.")
    trained, used = TrainedModel.of(request.sections, []), settings
    if not settings.has_one_model:
        if not (path := run.folder / model_file.FILE_NAME).is_file():
            raise SharedError("This method gives each site its own model, and it has none.")
        trained, used = model_file.load_model(path)[0], settings.without_adaptation()
    positive = (
        classes[request.positive] if settings.task == CLASSIFICATION and len(classes) == 2 else None
    )
    with reported_as("It has too few validation images for that sensitivity"):
        threshold = threshold_of(trained, settings.task, classes, request.sensitivity, positive)
    used = used.replace(tta_correction=False) if threshold else used
    classifier = Classifier(trained, len(classes), used, backbone)

    with _test_images(config, settings, run, took_part) as (dataset, indices, on):
        # Copies count once, and the order must not follow the classes.
        distinct = {dataset.digests[index]: index for index in indices}
        indices = np.array([distinct[digest] for digest in sorted(distinct)], np.int64)
        labels = dataset.labels[indices] + 1
        kept = indices[np.bincount(labels)[labels] >= config.min_class_images]
        scoring = Scoring(dataset.catalog, classes, threshold, summable=True)
        found = scoring.of_dataset(classifier, dataset, kept) if len(kept) else None
    if found is None:
        raise SharedError("It has no labelled image of the model's classes to be scored on.")
    reply = SiteCounts(
        by_image=found.by_image.arrays(), on=on, left_out=len(indices) - found.by_image.size
    )
    reply.by_group = found.by_group.arrays() if found.by_group else {}
    reply.unfamiliar = list(found.unfamiliar) if found.unfamiliar else None
    return reply


@contextmanager
def _test_images(
    config: NodeConfig, settings: Settings, run: SiteRun, took_part: bool
) -> Iterator[tuple[Dataset, np.ndarray, str]]:
    """Never an image that trained the model, a copy of one, or another of its group."""
    if config.test_data or not took_part or settings.protocol == "unlabelled":
        own = config.model_copy(update={"data": config.test_data or config.data})
        cache = Cache(Path(settings.cache_dir), settings.cache_gb)
        with reported_as("Its labelled test images are missing, or cannot be read"):
            dataset = dataset_of(settings, site_catalog(own, cache, form_at(own, settings)))
        with dataset:
            indices = np.arange(len(dataset.labels))
            if took_part and settings.protocol != "unlabelled":
                with open_site_data(config, settings, 0) as data:
                    indices = _unseen(
                        dataset, data.dataset, [*data.split.train, *data.split.val], by_group=False
                    )
            yield dataset, indices, UNUSED if took_part and config.test_data else NEW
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
            (data.dataset, unused, UNUSED)
            if len(unused)
            else (data.dataset, data.split.val, VALIDATION)
        )


def _unseen(dataset: Dataset, trained: Dataset, used: list[int], by_group: bool) -> np.ndarray:
    digests = {trained.digests[index] for index in used}
    groups = {trained.catalog.samples[index].group for index in used if by_group} - {""}
    pairs = enumerate(zip(dataset.catalog.samples, dataset.digests, strict=True))
    kept = [n for n, (s, d) in pairs if s.label >= 0 and d not in digests and s.group not in groups]
    return np.array(kept, np.int64)
