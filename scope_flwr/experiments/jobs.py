"""A study's runs. A run's folder is named by its identity."""

import dataclasses
import functools
from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

from scope_flwr.algorithms.layout import Layout
from scope_flwr.config import VIT, Settings
from scope_flwr.config.text_use import used_tower
from scope_flwr.data.catalog import Catalog
from scope_flwr.data.dataset import Dataset
from scope_flwr.errors import ScopeError
from scope_flwr.experiments.identity import identity, runs_of_the_first_release
from scope_flwr.experiments.study import Study, slug
from scope_flwr.federation.methods import check_method
from scope_flwr.federation.plan import dataset_of
from scope_flwr.runs.folder import RunFolder
from scope_flwr.runs.held_out_file import SCORING_VERSION

_READING = ("image_size", "skip_bad_images", "window", "channels", "check_contrast", "pixel_rule")


@dataclasses.dataclass(frozen=True)
class Job:
    row: int
    settings: Settings
    folder: RunFolder
    overlaps: bool = False  # some held-out images are also in another domain

    @property
    def status(self) -> str:
        if (result := self.folder.result()) is not None:
            # Each scoring version has changed how a model adapts to the held-out images.
            adapted = self.settings.adapts and "test_images" in result
            stale = result.get("scoring_version", 1) != SCORING_VERSION and adapted
            stale |= self.overlaps and "test_images_also_in_sources" not in result
            return "missing" if stale and self.settings.test_domain else "finished"
        return "missing" if self.folder.error() is None else "failed"


def held_out_domains(study: Study, catalog: Catalog) -> Sequence[str | None]:
    if study.rows[0].settings.protocol != "unseen":
        return [None]  # one run scores every site
    if len(catalog.domains) < 2:
        raise ScopeError("A leave-one-domain-out study needs two domains or more.")
    named = catalog.find_domains(",".join(study.test_domains), ",") if study.test_domains else []
    return [domain for domain in catalog.domains if not named or domain in named]


def make_jobs(study: Study, catalog: Catalog, held: ExitStack) -> tuple[list[Job], list[str]]:
    """Check every row's backbone and data, which `held` keeps in the cache. Also give warnings."""
    from scope_flwr.models.backbones.facts import Facts
    from scope_flwr.models.encoders import open_backbone

    warnings: dict[str, None] = {}

    @functools.cache
    def dataset(reading: tuple[Any, ...], domain: str | None) -> Dataset:
        changes = dict(zip(_READING, reading, strict=True))
        settings = study.rows[0].settings.replace(test_domain=domain, **changes)
        opened = held.enter_context(dataset_of(settings, catalog))
        warnings.update(dict.fromkeys(problem.message for problem in opened.catalog.problems))
        return opened

    @functools.cache
    def backbone(
        network: str, model: str, size: int, pretrained: bool, facts: Facts
    ) -> tuple[Any, ...]:
        opened = open_backbone(network, model, size, pretrained, facts)
        sizes = (opened.width, opened.depth, opened.text) if network == VIT else None
        return sizes, [opened.fingerprint, opened.mean, opened.std]

    @functools.cache
    def overlapping(opened: Dataset) -> set[str]:
        pairs = set(zip(opened.digests, (s.domain for s in opened.catalog.samples), strict=True))
        copies = Counter(digest for digest, _ in pairs)
        return {domain for digest, domain in pairs if copies[digest] > 1}

    for row in study.rows:
        check_method(row.settings)
    jobs, domains = [], held_out_domains(study, catalog)
    earlier = runs_of_the_first_release(study.folder)
    for seed in study.seeds:  # seed by seed, so that a study cut short still has whole rows
        for domain in domains:
            for index, row in enumerate(study.rows):
                settings = row.settings.replace(seed=seed, test_domain=domain)
                sizes, weights = backbone(
                    settings.network,
                    settings.model,
                    settings.image_size,
                    settings.pretrained,
                    Facts.of(settings),
                )
                if sizes:
                    Layout.of(settings, sizes[0], sizes[1], len(catalog.classes))
                    used_tower(settings, sizes[2])
                reading = tuple(getattr(settings, key) for key in _READING)
                if (opened := dataset(reading, None)).window != settings.window:
                    opened = dataset(reading, domain)  # the range is fitted to the sources alone
                data = opened.fingerprint
                digest = identity(settings, data, weights)
                name = f"{slug(settings.traits.name)}-{slug(domain or settings.protocol)}-{seed}"
                path = study.folder / "runs" / f"{name}-{digest}"
                if earlier and not path.exists():
                    unfinished = earlier.get(identity(settings, data, weights[:1]), path)
                    path = earlier.get(digest, unfinished)
                settings = settings.replace(output_dir=str(path))
                jobs.append(Job(index, settings, RunFolder(path), domain in overlapping(opened)))
    return jobs, list(warnings)


def shard_of(jobs: list[Job], shard: str) -> list[Job]:
    """The distinct runs of shard `i/n`. A job array may count from 0 or from 1."""
    number, _, count = shard.partition("/")
    if not (number.isdigit() and count.isdigit() and int(number) <= int(count) and int(count)):
        raise ScopeError(f"--shard {shard} must be i/n, with i from 0 to n−1 or from 1 to n.")
    distinct = list({job.folder: job for job in jobs}.values())
    # Dealt row by row, so that no shard gets all the slow runs.
    by_row = sorted(distinct, key=lambda job: job.row)
    mine = {job.folder for job in by_row[int(number) % int(count) :: int(count)]}
    return [job for job in distinct if job.folder in mine]
