"""Problems that show only in the data set as a whole."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

from scope_flwr.config.groups.run import CLASSIFICATION, MULTILABEL, SEGMENTATION
from scope_flwr.data.catalog import Catalog, Problem, Sample
from scope_flwr.data.images.decode import pixel_digest
from scope_flwr.data.images.intensity import Intensity
from scope_flwr.data.names import some
from scope_flwr.data.scans.views import read_samples
from scope_flwr.errors import ScopeError

_CHECK_SIZE = 64


def check_catalog(catalog: Catalog) -> list[Problem]:
    """Check classes and groups, reading no image."""
    problems = []
    present = {
        domain: [name for name, count in counts.items() if count]
        for domain, counts in catalog.counts().items()
    }
    if catalog.task == MULTILABEL:
        pass  # a finding that a domain has only denied is no gap
    elif message := unrelated_domains(present):
        problems.append(Problem("error", "no-shared-class", message))
    else:
        for domain, names in present.items():
            held = set(names)
            if names and (missing := [name for name in catalog.classes if name not in held]):
                message = f"{domain} has no images of: {some(missing, 20)}."
                problems.append(Problem("warning", "missing-class", message))
    if len(catalog.classes) == 1 and catalog.task == CLASSIFICATION:
        message = (
            f"There is only one class, {catalog.classes[0]}. Unless these are one site's images "
            "among others, say where the labels are with layout= or label_column=."
        )
        problems.append(Problem("warning", "one-class", message))
    unlabelled = [sample.name for sample in catalog.samples if sample.label < 0]
    if len(unlabelled) == len(catalog.samples) > 0 and catalog.task != SEGMENTATION:
        message = "No image has a label. Say where they are with layout= or label_column=."
        problems.append(Problem("error", "unlabelled", message))
    elif unlabelled:
        message = f"{len(unlabelled)} images have no label: {some(unlabelled, 3)}."
        problems.append(Problem("warning", "unlabelled", message))
    return problems + _check_groups(catalog.samples)


def unrelated_domains(classes: Mapping[str, Sequence[str]]) -> str:
    """Return a message if the domains fall into sets that share no class, and else "".

    `classes` has the names of each domain's classes.
    """
    labelled = {domain: set(names) for domain, names in classes.items() if names}
    linked = set(next(iter(labelled.values()), ()))
    for _ in labelled:
        before = len(linked)
        linked = linked.union(*(names for names in labelled.values() if names & linked))
        if len(linked) == before:
            break
    if all(names <= linked for names in labelled.values()):
        return ""
    listed = "; ".join(f"{d} has {some(classes[d], 10)}" for d in list(labelled)[:10])
    return f"Some domains share no class name: {listed}. Give each class one name everywhere."


def check_images(catalog: Catalog, intensity: Intensity) -> list[Problem]:
    """Decode everything, without the cache, and report bad images and duplicates."""
    problems, good, digests = [], [], []
    images = read_samples(catalog.samples, _CHECK_SIZE, intensity)
    for sample, pixels in zip(catalog.samples, images, strict=True):
        if isinstance(pixels, ScopeError):
            problems.append(Problem("error", "bad-image", str(pixels)))
        else:
            good.append(sample)
            digests.append(pixel_digest(pixels))
    return problems + check_duplicates(replace(catalog, samples=good), digests)


def check_duplicates(catalog: Catalog, digests: Sequence[str]) -> list[Problem]:
    """Report identical pixels in two domains, two splits or two classes."""
    copies = defaultdict(list)
    for sample, digest in zip(catalog.samples, digests, strict=True):
        copies[digest].append(sample)
    by_place = defaultdict(list)
    for same in copies.values():
        if len(same) < 2:
            continue
        where = _spread(same)
        if not where and len({sample.label for sample in same}) > 1:
            where = f"more than one class of {same[0].domain}"
        if where:
            by_place[where].append(" = ".join(sample.name for sample in same[:3]))
    return [
        Problem("warning", "duplicate", f"{len(names)} images are in {where}: {some(names, 3)}.")
        for where, names in by_place.items()
    ]


def _check_groups(samples: Sequence[Sample]) -> list[Problem]:
    members = defaultdict(list)
    for sample in samples:
        if sample.group:
            members[sample.group].append(sample)
    by_place = defaultdict(list)
    for group, same in members.items():
        if where := _spread(same):
            by_place[where].append(group)
    return [
        Problem("warning", "split-group", f"{len(groups)} groups are in {where}: {some(groups)}.")
        for where, groups in by_place.items()
    ]


def _spread(samples: Sequence[Sample]) -> str:
    """Name the domains or splits that the samples straddle, or return ""."""
    if len(domains := sorted({sample.domain for sample in samples})) > 1:
        return f"the domains {' and '.join(domains)}"
    if len(splits := sorted({sample.split or "train" for sample in samples})) > 1:
        return f"the splits {' and '.join(splits)} of {domains[0]}"
    return ""
