"""A study's runs. A run's folder is named by its identity."""

import dataclasses
import functools
from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

from scope_flwr.algorithms.layout import Layout
from scope_flwr.config import Settings
from scope_flwr.config.text_use import used_tower
from scope_flwr.data.catalog import Catalog
from scope_flwr.data.dataset import Dataset
from scope_flwr.errors import ScopeError
from scope_flwr.experiments.identity import identity, runs_of_release_0_2_0
from scope_flwr.experiments.study import Study, slug
from scope_flwr.federation.methods import check_method
from scope_flwr.federation.plan import dataset_of
from scope_flwr.migrations import is_scored_the_old_way
from scope_flwr.simulation.backbone_facts import BackboneFacts, Backbones
from scope_flwr.store.folder import RunFolder
from scope_flwr.store.held_out_file import SCORING_VERSION

_READING: tuple[str, ...] = (
    "image_size",
    "skip_bad_images",
    "window",
    "channels",
    "check_contrast",
    "pixel_rule",
)
_READING += ("views", "view_planes")


@dataclasses.dataclass(frozen=True)
class Job:
    """One run of a study. `row` is its place among the study's rows."""

    row: int
    settings: Settings
    folder: RunFolder
    overlaps: bool = False  # some held-out images are also in another domain
    choice: dict[str, Any] | None = None  # With choose_by: the candidates, and the chosen one.

    @property
    def status(self) -> str:
        """One of "finished", "failed", and "missing" if it is still to be done or scored again."""
        if self.choice and self.choice["chosen"] is None:
            return "missing"
        if (result := self.folder.result()) is not None:
            stale = is_scored_the_old_way(result, self.settings.adapts, SCORING_VERSION)
            stale |= self.overlaps and "test_images_also_in_sources" not in result
            return "missing" if stale and self.settings.test_domain else "finished"
        return "missing" if self.folder.error() is None else "failed"


def held_out_domains(study: Study, catalog: Catalog) -> Sequence[str | None]:
    """The domains that the study holds out in turn, or [None] if it holds out none."""
    if study.rows[0].settings.protocol != "unseen":
        return [None]  # one run scores every site
    if len(catalog.domains) < 2:
        raise ScopeError("A leave-one-domain-out study needs two domains or more.")
    named = catalog.find_domains(",".join(study.test_domains), ",") if study.test_domains else []
    return [domain for domain in catalog.domains if not named or domain in named]


class JobMaker:
    """Makes a study's jobs. It checks a run's backbone and data, and names its folder.

    The images stay in the cache until `held` closes. With each row's `facts`, it opens no backbone.
    """

    def __init__(
        self, study: Study, catalog: Catalog, held: ExitStack, facts: Sequence[BackboneFacts] = ()
    ) -> None:
        self._study, self._catalog, self._held, self._facts = study, catalog, held, facts
        self.warnings: dict[str, None] = {}
        self._dataset = functools.cache(self._open_dataset)
        self._backbones = Backbones()
        self._overlapping = functools.cache(_overlapping)
        for row in study.rows:
            check_method(row.settings)
        self._earlier = runs_of_release_0_2_0(study.folder)

    def __call__(self, row: int, settings: Settings) -> Job:
        """The job for these settings, in the table's row at place `row`."""
        sizes, weights = self._facts[row] if self._facts else self._backbones.facts(settings)
        if sizes:
            Layout.of(settings, sizes[0], sizes[1], len(self._catalog.classes))
            used_tower(settings, sizes[2])
        reading, domain = tuple(getattr(settings, key) for key in _READING), settings.test_domain
        opened = self._dataset(reading, None, self._study.rows[0].settings.source_domains)
        if opened.window != settings.window:  # The range is fitted to the sources alone.
            opened = self._dataset(reading, domain, settings.source_domains)
        data = opened.fingerprint
        digest = identity(settings, data, weights)
        name = f"{slug(settings.traits.name)}-{slug(domain or settings.protocol)}-{settings.seed}"
        path = self._study.folder / "runs" / f"{name}-{digest}"
        if self._earlier and not path.exists():
            unfinished = self._earlier.get(identity(settings, data, weights[:1]), path)
            path = self._earlier.get(digest, unfinished)
        settings = settings.replace(output_dir=str(path))
        return Job(row, settings, RunFolder(path), domain in self._overlapping(opened))

    def of_the_table(self) -> list[Job]:
        """Every run of the table, seed by seed, so that a study cut short still has whole rows."""
        study = self._study
        return [
            self(index, row.settings.replace(seed=seed, test_domain=domain))
            for seed in study.seeds
            for domain in held_out_domains(study, self._catalog)
            for index, row in enumerate(study.rows)
        ]

    def _open_dataset(
        self, reading: tuple[Any, ...], domain: str | None, sources: str | None
    ) -> Dataset:
        changes = dict(zip(_READING, reading, strict=True))
        changes |= {"test_domain": domain, "source_domains": sources}
        settings = self._study.rows[0].settings.replace(**changes)
        opened = self._held.enter_context(dataset_of(settings, self._catalog))
        self.warnings.update(dict.fromkeys(problem.message for problem in opened.catalog.problems))
        return opened


def _overlapping(opened: Dataset) -> set[str]:
    pairs = set(zip(opened.digests, (s.domain for s in opened.catalog.samples), strict=True))
    copies = Counter(digest for digest, _ in pairs)
    return {domain for digest, domain in pairs if copies[digest] > 1}


def shard_of(jobs: list[Job], shard: str) -> list[Job]:
    """The distinct runs of shard `i/n`."""
    distinct = list({job.folder: job for job in jobs}.values())
    # Dealt row by row, so that no shard gets all the slow runs.
    by_row = sorted(distinct, key=lambda job: job.row)
    mine = {job.folder for job in by_row[turns_of(shard)]}
    return [job for job in distinct if job.folder in mine]


def turns_of(shard: str) -> slice:
    """What shard `i/n` takes of a list. A job array may count from 0 or from 1."""
    number, _, count = shard.partition("/")
    if not (number.isdigit() and count.isdigit() and int(number) <= int(count) and int(count)):
        raise ScopeError(f"--shard {shard} must be i/n, with i from 0 to n−1 or from 1 to n.")
    return slice(int(number) % int(count), None, int(count))
