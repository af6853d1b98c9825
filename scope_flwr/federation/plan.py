"""Check a run's data and backbone, and work out its clients, before anything starts."""

import dataclasses
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from scope_flwr.algorithms.layout import Layout
from scope_flwr.config import VIT, Settings, dataset_source, method_of
from scope_flwr.config.descriptions import sentences
from scope_flwr.config.groups.run import MULTILABEL
from scope_flwr.config.protection import check_site_count
from scope_flwr.data import partitions
from scope_flwr.data.cache import Cache
from scope_flwr.data.catalog import Catalog, raise_errors
from scope_flwr.data.dataset import BlankImages, Dataset, load_dataset
from scope_flwr.data.images.intensity import Intensity
from scope_flwr.data.names import some
from scope_flwr.data.options import ReadingOptions
from scope_flwr.data.renumbering import Renumbering
from scope_flwr.data.sources import open_catalog
from scope_flwr.data.splits import ClientSplit, Partition, Split, split_dataset
from scope_flwr.data.tables.findings import one_valued_findings
from scope_flwr.data.unlabelled import open_with_plain_sites, split_unlabelled
from scope_flwr.errors import ScopeError, SharedError
from scope_flwr.seeding import derive_rng

if TYPE_CHECKING:
    from scope_flwr.training.batches import Images

# With one of these, a domain that is not found would only be a consequence.
_MISREADINGS = (
    "bad-manifest",
    "bad-shard",
    "unlikely-classes",
    "unlikely-domains",
    "joined-labels",
    "unclear-cells",
    "unclear-masks",
)
_USES = {
    "train": "trains on",
    "val": "validates on",
    "test": "is tested on",
    "unused": "leaves out",
}


@dataclasses.dataclass(frozen=True)
class Plan:
    """A run's decoded data, and who gets which images.

    Attributes:
        server: the server's labelled images, with `protocol=unlabelled`.
        server_sees_sites: whether the server also trains on the sites' images, as an oracle does.
        before_pooling: the sites' splits, if the method has pooled them into one client.
    """

    dataset: Dataset
    split: Split
    server: ClientSplit | None = None
    server_sees_sites: bool = False
    before_pooling: list[ClientSplit] | None = None

    @property
    def warnings(self) -> list[str]:
        """The warnings about the data and its split."""
        problems = self.dataset.catalog.problems
        expected = ("unlabelled",) if self.server else ()
        return [
            problem.message for problem in problems if problem.kind not in expected
        ] + self.split.warnings

    @property
    def notes(self) -> list[str]:
        """Sentences that say how the data was read, and which of its splits serve for what."""
        uses = defaultdict(list)
        for domain, used in self.split.used.items():
            parts = [
                f"{words} {'+'.join(used[key])}" for key, words in _USES.items() if used.get(key)
            ]
            uses["; ".join(parts)].append(domain)
        given = any(sample.split for sample in self.dataset.catalog.samples)
        splits = [
            f"Splits of {some(domains)}: {words}." for words, domains in uses.items() if given
        ]
        return self.dataset.catalog.notes + splits

    def images(self, indices: np.ndarray) -> "Images":
        """Return the images at these indices into the catalog, with their targets."""
        return images_of(self.dataset, indices, self.split.classes)

    def source(self) -> "tuple[Images, ...]":
        """Return the server's training and validation images, or () if it has none.

        For an oracle, each site's training images follow them.
        """
        if not self.server:
            return ()
        seen = [client.train for client in self.split.clients if self.server_sees_sites]
        return tuple(map(self.images, (self.server.train, self.server.val, *seen)))


def images_of(dataset: Dataset, indices: np.ndarray, classes: list[str]) -> "Images":
    """Return the images at `indices`, with labels, findings or masks numbered as in `classes`."""
    from scope_flwr.training.batches import Images

    numbers = Renumbering.of(dataset.catalog, classes)
    labels = numbers.labels([dataset.catalog.samples[index] for index in indices])
    return Images.cached(
        dataset.images_path,
        dataset.rows[indices],
        labels,
        dataset.masks_path,
        numbers.of_masks if dataset.masks_path else None,
    )


def unlabelled_cap(settings: Settings, classes: int) -> int | None:
    """Return the most images that an unlabelled site may train on, or None for no cap.

    Its classes are unknown, so `max_per_class` counts once for each of the run's `classes`.
    """
    caps = (settings.max_per_class and settings.max_per_class * classes, settings.max_train_images)
    return min(filter(None, caps), default=None)


def cache_of(settings: Settings) -> Cache:
    """Return the cache that the settings name."""
    return Cache(Path(settings.cache_dir), settings.cache_gb)


def catalog_as_read(settings: Settings) -> Catalog:
    """List the data without decoding it. Its faults are left in the catalog's `problems`."""
    source, data_dir = dataset_source(settings.dataset, settings.data_dir)
    options = dataclasses.replace(ReadingOptions.of(settings), data_dir=data_dir)
    cache, catalog = cache_of(settings), None
    is_folder = Path(source).is_absolute() and Path(source).is_dir()
    if settings.source_domain and is_folder and not (options.layout or settings.is_dense):
        catalog = open_with_plain_sites(Path(source), settings.source_domain, cache, options)
    catalog = catalog or open_catalog(source, cache, options)
    if settings.task == MULTILABEL:
        catalog.add(one_valued_findings(catalog, options))
    return catalog


def catalog_of(settings: Settings) -> Catalog:
    """List the data, and raise a ScopeError if it is misread or lacks a domain that is named."""
    catalog = catalog_as_read(settings)
    raise_errors(problem for problem in catalog.problems if problem.kind in _MISREADINGS)
    site_domains(settings, catalog)
    return catalog


def site_domains(settings: Settings, catalog: Catalog) -> list[str]:
    """Return the domains that clients hold: `source_domains`, or all but the one kept apart."""
    key, apart = "test_domain", settings.test_domain and catalog.find_domain(settings.test_domain)
    if settings.protocol == "unlabelled":
        key, apart = "source_domain", _server_domain(settings, catalog)
    if not settings.source_domains:
        return [domain for domain in catalog.domains if domain != apart]
    named = set(catalog.find_domains(settings.source_domains, "+"))
    if apart in named:
        raise ScopeError(f"{apart} cannot be both the {key} and one of source_domains.")
    return sorted(named)


def domains_apart(settings: Settings, catalog: Catalog) -> tuple[list[str], list[str]]:
    """Return the held-out domain and the unused ones, which have no say in the brightness."""
    held_out = [catalog.find_domain(settings.test_domain)] if settings.test_domain else []
    unused = []
    if settings.source_domains and not Intensity.from_settings(settings).is_earlier:
        server = [_server_domain(settings, catalog)] if settings.protocol == "unlabelled" else []
        used = {*catalog.find_domains(settings.source_domains, "+"), *held_out, *server}
        unused = [domain for domain in catalog.domains if domain not in used]
    return held_out, unused


def dataset_of(settings: Settings, catalog: Catalog, *, fit: bool = True) -> Dataset:
    """Decode the images. Pass `fit=False` for images that only score a trained model."""
    if settings.has_attention and not catalog.has_scans:
        raise ScopeError(
            "view_pooling=attention weighs a scan's views, and these are single images."
        )
    unseen, unused = domains_apart(settings, catalog)
    rule = Intensity.from_settings(settings)
    try:
        dataset = load_dataset(
            catalog,
            settings.image_size,
            cache_of(settings),
            skip_bad_images=settings.skip_bad_images,
            rule=rule,
            unseen=unseen if fit else catalog.domains,
            unused=unused,
            check=settings.check_contrast,
        )
    except BlankImages as error:
        if not settings.sites:
            raise
        raise SharedError(  # the cause names a file and its values, so it stays at the site
            f"Its images come out nearly blank, or cannot be shown, through window={rule}. The "
            "site's log has the cause."
        ) from error
    # A deployed site says this as it joins.
    is_private = settings.dp_epsilon and not settings.sites and not rule.is_earlier
    if is_private and dataset.window != str(rule):
        dataset.close()
        raise ScopeError(
            "The images have more than 8 bits, and with dp_epsilon their range is not fitted to "
            "them. Give window=LOW..HIGH."
        )
    return dataset


@contextmanager
def make_plan(settings: Settings, catalog: Catalog) -> Iterator[Plan]:
    """Decode and split the data. The decoded images stay in the cache until the block ends."""
    with dataset_of(settings, catalog) as dataset:
        check_classes(settings, catalog.classes)
        if settings.protocol == "unlabelled":
            yield _plan_unlabelled(settings, dataset)
            return
        split = split_dataset(
            dataset,
            test_domain=settings.test_domain,
            source_domains=site_domains(settings, catalog) if settings.source_domains else None,
            clients_per_domain=settings.clients_per_domain,
            val_fraction=0 if settings.dp_epsilon else settings.val_fraction,
            max_per_class=settings.max_per_class,
            max_train_images=settings.max_train_images,
            max_test_images=settings.max_test_images,
            seed=settings.seed,
            test_fraction=settings.test_fraction if settings.protocol == "per_site" else 0,
            partition=_partition(settings),
        )
        if settings.dp_epsilon:
            clients = [client.without_validation() for client in split.clients]
            split = dataclasses.replace(split, clients=clients)
        apart = split.clients if method_of(settings).pooled else None
        split = _pooled(split) if apart else split
        check_site_count(settings, len(split.clients))
        yield Plan(dataset, split, before_pooling=apart)


def check_classes(settings: Settings, classes: list[str]) -> None:
    """Refuse data whose classes are too few, or do not match the settings."""
    if len(classes) < (1 if settings.task == MULTILABEL else 2):
        raise ScopeError(f"A classifier needs two classes or more; the data has {len(classes)}.")
    if settings.num_classes not in (None, len(classes)):
        raise ScopeError(
            f"num_classes={settings.num_classes}, but the data has {len(classes)} classes: "
            f"{', '.join(classes)}."
        )
    sentences(settings.class_descriptions, classes)


def count_clients(settings: Settings, catalog: Catalog) -> int:
    """Return how many clients the run will have, without decoding any image."""
    if method_of(settings).pooled and settings.protocol != "unlabelled":
        return 1
    if settings.partition != "domain":
        return settings.num_clients
    return len(site_domains(settings, catalog)) * settings.clients_per_domain


def check_backbone(settings: Settings, loaded: Any = None) -> str:
    """Fetch the weights, see that they load and suit the settings, and give their fingerprint."""
    from scope_flwr.config.text_use import used_tower
    from scope_flwr.models.opening import open_backbone

    backbone = loaded or open_backbone(settings)
    if settings.network == VIT:
        Layout.of(settings, backbone.width, backbone.depth, classes=2)
        used_tower(settings, backbone.text)
    return str(backbone.fingerprint)


def _server_domain(settings: Settings, catalog: Catalog) -> str:
    if settings.source_domain:
        return catalog.find_domain(settings.source_domain)
    if len(catalog.domains) > 1:
        raise ScopeError(
            f"method={settings.method} needs source_domain=, the labelled domain that the server "
            f"holds: one of {', '.join(catalog.domains)}."
        )
    return catalog.domains[0]


def _plan_unlabelled(settings: Settings, dataset: Dataset) -> Plan:
    """In a deployment it has the server's images alone."""
    catalog = dataset.catalog
    split = split_dataset(
        dataset,
        test_domain=None,
        source_domains=[_server_domain(settings, catalog)],
        clients_per_domain=1,
        val_fraction=settings.val_fraction,
        max_per_class=settings.max_per_class,
        max_train_images=settings.max_train_images,
        max_test_images=None,
        seed=settings.seed,
    )
    clients = [
        client
        for domain in ([] if settings.sites else site_domains(settings, catalog))
        for client in split_unlabelled(
            dataset,
            domain,
            clients=settings.clients_per_domain,
            test_fraction=settings.test_fraction,
            most_train=unlabelled_cap(settings, len(catalog.classes)),
            most_test=settings.max_test_images,
            seed=settings.seed,
        )
    ]
    if not clients and not settings.sites:
        raise ScopeError("The data has only the server's domain, and none for a site.")
    clients.sort(key=lambda client: client.name)
    return Plan(
        dataset,
        dataclasses.replace(split, clients=clients),
        split.clients[0],
        method_of(settings).pooled,
    )


def _partition(settings: Settings) -> Partition | None:
    rng, clients = derive_rng(settings.seed, "partition"), settings.num_clients
    if settings.partition == "pathological":
        return lambda labels: partitions.pathological(
            labels, clients, settings.classes_per_client, rng
        )
    if settings.partition == "dirichlet":
        return lambda labels: partitions.dirichlet(labels, clients, settings.dirichlet_beta, rng)
    return None


def _pooled(split: Split) -> Split:
    train = np.concatenate([client.train for client in split.clients])
    val = np.concatenate([client.val for client in split.clients])
    return dataclasses.replace(split, clients=[ClientSplit("pooled", "pooled", train, val)])
