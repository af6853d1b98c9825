"""A deployed site's images, split exactly as a simulation would split that domain."""

import dataclasses
import functools
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import numpy as np

from scope_flwr.clients import floor
from scope_flwr.config import Settings
from scope_flwr.config.groups.run import CLASSIFICATION, MULTILABEL, SEGMENTATION
from scope_flwr.config.protection import FEWEST_IMAGES
from scope_flwr.data.cache import Cache
from scope_flwr.data.catalog import Catalog, raise_errors
from scope_flwr.data.dataset import Dataset
from scope_flwr.data.masks.catalog import BAD_MASK
from scope_flwr.data.names import fold, some, split_of
from scope_flwr.data.options import ReadingOptions
from scope_flwr.data.renumbering import Renumbering
from scope_flwr.data.sources import list_images, open_catalog
from scope_flwr.data.splits import ClientSplit, split_dataset
from scope_flwr.data.unlabelled import split_unlabelled
from scope_flwr.deploy.node_config import NodeConfig
from scope_flwr.errors import ScopeError, SharedError, reported_as
from scope_flwr.federation.plan import dataset_of, images_of, unlabelled_cap
from scope_flwr.privacy.small_classes import are_small
from scope_flwr.training.batches import Images

_EXPECTED = {
    CLASSIFICATION: "is not laid out as <class>/<image>",
    MULTILABEL: "has no table of findings that can be read",
    SEGMENTATION: "has no masks that can be read",
}


@dataclasses.dataclass(frozen=True)
class SiteData:
    """A site's decoded images for one run.

    Attributes:
        dataset: All of its images.
        split: Which of them train, and which validate.
        warnings: Problems in the data, for the site's own log.
        leaves_out: Whether its policy keeps back the names of classes that it does not train on.
    """

    dataset: Dataset
    split: ClientSplit
    warnings: list[str]
    leaves_out: bool

    @functools.cached_property
    def classes(self) -> list[str]:
        """The names of the classes that it reports on."""
        labels = self.dataset.labels[self.split.train] if self.leaves_out else None
        names = self.dataset.catalog.classes
        return names if labels is None else [names[n] for n in np.unique(labels)]

    @functools.cached_property
    def groups(self) -> np.ndarray | None:
        """Each training image's group, as `Dataset.group_numbers` gives it."""
        return self.dataset.group_numbers(self.split.train)

    def images(self, indices: np.ndarray, agreed: list[str]) -> Images:
        """Return these images, labelled by their places among the `agreed` classes."""
        reported = dataclasses.replace(self.dataset.catalog, classes=self.classes)
        if (Renumbering.of(reported, agreed).places < 0).any():
            raise SharedError("It has a class that this run does not.")
        return images_of(self.dataset, indices, agreed)

    def small_classes_note(self) -> str:
        """Return a note for the site's operator on the classes too small to report on, or ""."""
        counts = floor.counted(self.images(self.split.train, self.classes), len(self.classes))
        if not (small := [self.classes[n] for n in np.flatnonzero(are_small(counts))]):
            return ""
        return (
            f"It has fewer than {FEWEST_IMAGES} training images of {some(small, 20)}. They train, "
            "but no statistic of such a class leaves, except in a secure sum that stands on "
            f"{FEWEST_IMAGES} images or more."
        )


def site_catalog(
    config: NodeConfig, cache: Cache, form: ReadingOptions, labelled: bool = True
) -> Catalog:
    """List the site's images as one domain that has the site's name, without decoding them."""
    if not Path(config.data).exists():  # a bare name would otherwise be looked up on the hub
        raise ScopeError(f"There is no {config.data}. Name the site's images with `data`.")
    if not labelled:
        catalog = list_images(
            [config.data], [], dataclasses.replace(form, group_pattern=None), cache
        )
    else:
        catalog = open_catalog(config.data, cache, form)
        raise_errors(problem for problem in catalog.problems if problem.kind != BAD_MASK)
        if form.task == CLASSIFICATION:
            _check_layout(catalog, Path(config.data), form.levels)
    samples = [dataclasses.replace(sample, domain=config.name) for sample in catalog.samples]
    return dataclasses.replace(catalog, domains=[config.name], samples=samples)


def catalog_for_some_task(config: NodeConfig, cache: Cache) -> Catalog:
    """List the images for the first task that they fit, before any run has named its task.

    If none fits, the error is the one for classification.
    """
    for task in (SEGMENTATION, CLASSIFICATION, MULTILABEL):
        with suppress(ScopeError):
            return site_catalog(config, cache, dataclasses.replace(config.form, task=task))
    return site_catalog(config, cache, config.form)


def _check_layout(catalog: Catalog, root: Path, levels: list[str]) -> None:
    """Class names go to the server, so a deeper folder, perhaps a patient's, is never one."""
    advice = (
        "A site's images are laid out as <class>/<image>, directly in its data folder, unless its "
        'node config says otherwise, as in layout = "class/group".'
    )
    domains = set(map(fold, catalog.domains))
    for sample in catalog.samples:
        if sample.label >= 0 and (path := Path(sample.path)).is_relative_to(root):
            parts = list(map(fold, path.relative_to(root).parts[:-1]))
            if len(domains) > 1 and not levels and domains.intersection(parts):
                raise ScopeError(
                    f"{root} holds several domains ({some(catalog.domains)}). {advice}"
                )
            folders = (
                parts[levels.index("class") :]
                if "class" in levels
                else [p for p in parts if not split_of(p)]
            )
            label = fold(catalog.classes[sample.label])
            if label in folders[1:] and label != folders[0]:
                raise ScopeError(f"The class of {path} is not clear. {advice}")


def form_at(config: NodeConfig, settings: Settings) -> ReadingOptions:
    """Return the node config's reading options, with the few that a run sets."""
    keys = ("task", "group_pattern", "data_reading", "label_checks", "pixel_rule", "views")
    of_the_run = {key: getattr(settings, key) for key in keys}
    return dataclasses.replace(config.form, **of_the_run)


@contextmanager
def open_site_data(config: NodeConfig, settings: Settings, classes: int) -> Iterator[SiteData]:
    """Decode and split the site's images, which stay in its cache until the block ends.

    `classes` is the server's number of classes, which max_per_class needs at an unlabelled site.
    """
    cache = Cache(Path(settings.cache_dir), settings.cache_gb)
    labelled = settings.protocol != "unlabelled"
    with ExitStack() as held:
        with reported_as(f"Its data is missing, or {_EXPECTED[settings.task]}"):
            catalog = site_catalog(config, cache, form_at(config, settings), labelled)
        with reported_as("Its images cannot all be read and cached; see skip_bad_images"):
            dataset = held.enter_context(dataset_of(settings, catalog))
        warnings = [problem.message for problem in dataset.catalog.problems]
        with reported_as("It has too few images"):
            if labelled:
                split = split_dataset(
                    dataset,
                    test_domain=None,
                    source_domains=None,
                    clients_per_domain=1,
                    val_fraction=0 if settings.dp_epsilon else settings.val_fraction,
                    max_per_class=settings.max_per_class,
                    max_train_images=settings.max_train_images,
                    max_test_images=None,
                    seed=settings.seed,
                )
                clients, warnings = split.clients, warnings + split.warnings
            else:
                clients = split_unlabelled(
                    dataset,
                    config.name,
                    clients=1,
                    test_fraction=0,
                    most_train=unlabelled_cap(settings, classes),
                    most_test=None,
                    seed=settings.seed,
                )
        client = clients[0].without_validation() if settings.dp_epsilon else clients[0]
        if (fewest := config.min_class_images) > 1:
            client = _without_small_classes(client, dataset.labels, fewest)
        yield SiteData(dataset, client, warnings, fewest > 1)


def _without_small_classes(split: ClientSplit, labels: np.ndarray, fewest: int) -> ClientSplit:
    def of_large_classes(indices: np.ndarray) -> np.ndarray:
        _, places, counts = np.unique(labels[indices], return_inverse=True, return_counts=True)
        return indices[counts[places] >= fewest]

    train, val = of_large_classes(split.train), of_large_classes(split.val)
    if not len(train):
        raise SharedError(
            f"Its policy's min_class_images is {fewest}, and with this run's settings it has no "
            "class with so many training images."
        )
    return dataclasses.replace(split, train=train, val=val[np.isin(labels[val], labels[train])])


_kept: dict[str, tuple[object, SiteData, ExitStack]] = {}  # by state folder


def kept_site_data(config: NodeConfig, settings: Settings, classes: int, afresh: bool) -> SiteData:
    """Return `open_site_data`'s result, which is kept between requests.

    The files are read again only if `afresh`, as when the site joins a run, or for other settings.
    """
    wanted = (config, settings, classes if settings.protocol == "unlabelled" else 0)
    if afresh or config.state not in _kept or _kept[config.state][0] != wanted:
        if earlier := _kept.pop(config.state, None):
            earlier[2].close()
        held = ExitStack()
        data = held.enter_context(open_site_data(config, settings, classes))
        _kept[config.state] = (wanted, data, held)
    return _kept[config.state][1]
