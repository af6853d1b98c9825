"""Sites without labels. If they have some, those only ever score the result."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from scope_flwr.data.cache import Cache
from scope_flwr.data.catalog import Catalog
from scope_flwr.data.dataset import Dataset
from scope_flwr.data.names import fold, sort_key
from scope_flwr.data.options import ReadingOptions
from scope_flwr.data.sources import list_images, open_catalog
from scope_flwr.data.splits import ClientSplit
from scope_flwr.data.walk import walk
from scope_flwr.errors import ScopeError
from scope_flwr.seeding import derive_seed


def open_with_plain_sites(
    root: Path, source_domain: str, cache: Cache, options: ReadingOptions
) -> Catalog | None:
    """Read `<source>/<class>/<image>` beside `<site>/<image>`, or return None if no site is so."""
    children = {fold(child.name): child for child in sorted(root.glob("[!.]*/"))}
    if (source := children.pop(fold(source_domain), None)) is None:
        return None
    sites = {
        child: images
        for child in children.values()
        if (images := walk(child, later_formats=options.rules.knows_later_formats).images)
    }
    if not any(image.parent == child for child, images in sites.items() for image in images):
        return None
    catalog = open_catalog(str(source), cache, options)
    samples = [replace(sample, domain=source.name) for sample in catalog.samples]
    plain = ReadingOptions(
        data_reading=options.data_reading,
        label_checks=options.label_checks,
        pixel_rule=options.pixel_rule,
        views=options.views,
    )
    for child in sites:
        site = list_images([child], catalog.classes, plain, cache)
        samples += [replace(sample, domain=child.name) for sample in site.samples]
        catalog.problems += site.problems
        catalog.notes += site.notes
    domains = sorted([source.name, *(child.name for child in sites)], key=sort_key)
    return replace(catalog, domains=domains, samples=samples)


def split_unlabelled(
    dataset: Dataset,
    domain: str,
    *,
    clients: int,
    test_fraction: float,
    most_train: int | None,
    most_test: int | None,
    seed: int,
) -> list[ClientSplit]:
    """Divide a domain among `clients` clients, without regard to its images' classes.

    Only labelled images can be set aside for testing. `most_train` and `most_test` cap the domain
    as a whole.
    """
    samples, digests = dataset.catalog.samples, dataset.digests
    distinct = {digests[i]: i for i, sample in enumerate(samples) if sample.domain == domain}

    def place(index: int) -> tuple[int, str]:
        # A group's images get the same first number, and so lie side by side.
        unit = samples[index].group or digests[index]
        return derive_seed(seed, fold(domain), unit), digests[index]

    order = sorted(distinct.values(), key=place)
    scorable = [i for i in order if samples[i].label >= 0] if test_fraction else []
    test = [i for i in scorable if samples[i].split == "test"]
    if len(test) in (0, len(order)):
        test = scorable[: round(test_fraction * len(scorable))]
    apart, groups = set(test), {samples[i].group for i in test} - {""}
    train = [i for i in order if i not in apart and samples[i].group not in groups][:most_train]
    if len(train) < clients:
        raise ScopeError(f"{domain} has {len(train)} images to train on, for {clients} clients.")
    return [
        ClientSplit(
            domain if clients == 1 else f"{domain}-{number + 1}",
            domain,
            np.array(train[number::clients], np.int64),
            np.zeros(0, np.int64),
            np.array(test[:most_test][number::clients], np.int64),
        )
        for number in range(clients)
    ]
