"""A study's runs. A run's folder is named by a hash of all that decides its result."""

import dataclasses
import functools
import hashlib
import inspect
import json
import os
from collections.abc import Sequence
from contextlib import ExitStack
from importlib import metadata
from pathlib import Path
from typing import Any

import scope_flwr
from scope_flwr.algorithms.custom_rule import is_custom, load_rule
from scope_flwr.algorithms.layout import Layout
from scope_flwr.config import Settings
from scope_flwr.config.schema import PACE, VIT
from scope_flwr.data.catalog import Catalog
from scope_flwr.data.dataset import Dataset, load_dataset
from scope_flwr.errors import ScopeError
from scope_flwr.experiments.study import Study, slug
from scope_flwr.federation.plan import cache_of
from scope_flwr.runs.folder import RunFolder

# The last three name what a fingerprint stands for.
_NOT_IN_THE_HASH = (*PACE, "output_dir", "dataset", "data_dir", "model")


@dataclasses.dataclass(frozen=True)
class Job:
    row: int
    settings: Settings
    folder: RunFolder

    @property
    def status(self) -> str:
        if self.folder.result() is not None:
            return "finished"
        return "missing" if self.folder.error() is None else "failed"


def held_out_domains(study: Study, catalog: Catalog) -> Sequence[str | None]:
    if study.rows[0].settings.protocol != "unseen":
        return [None]  # one run scores every site
    if len(catalog.domains) < 2:
        raise ScopeError("A leave-one-domain-out study needs two domains or more.")
    named = {catalog.find_domain(name) for name in study.test_domains}
    return [domain for domain in catalog.domains if not named or domain in named]


def make_jobs(study: Study, catalog: Catalog, held: ExitStack) -> tuple[list[Job], list[str]]:
    """Check every row's backbone and data, which `held` keeps in the cache. Also give warnings."""
    from scope_flwr.models.encoders import open_backbone

    warnings: dict[str, None] = {}

    @functools.cache
    def dataset(size: int, skip_bad: bool) -> Dataset:
        cache = cache_of(study.rows[0].settings)
        own = held.enter_context(load_dataset(catalog, size, cache, skip_bad_images=skip_bad))
        warnings.update(dict.fromkeys(problem.message for problem in own.catalog.problems))
        return own

    @functools.cache
    def backbone(network: str, model: str, size: int, pretrained: bool) -> tuple[Any, ...]:
        own = open_backbone(network, model, size, pretrained)
        sizes = (own.width, own.depth) if network == VIT else None
        return sizes, own.fingerprint, (own.mean, own.std)

    jobs, code, domains = [], code_fingerprint(), held_out_domains(study, catalog)
    for seed in study.seeds:  # seed by seed, so that a study cut short still has whole rows
        for domain in domains:
            for index, row in enumerate(study.rows):
                settings = dataclasses.replace(row.settings, seed=seed, test_domain=domain)
                sizes, *weights = backbone(
                    settings.network, settings.model, settings.image_size, settings.pretrained
                )
                if sizes:
                    Layout.of(settings, sizes[0], sizes[1], len(catalog.classes))
                data = dataset(settings.image_size, settings.skip_bad_images).fingerprint
                values = {k: v for k, v in settings.as_dict().items() if k not in _NOT_IN_THE_HASH}
                parts = json.dumps([values, code, _rule_source(settings), data, weights])
                digest = hashlib.sha256(parts.encode()).hexdigest()[:12]
                path = (
                    study.folder
                    / "runs"
                    / f"{settings.method}-{slug(domain or settings.protocol)}-{seed}-{digest}"
                )
                settings = dataclasses.replace(settings, output_dir=str(path))
                jobs.append(Job(index, settings, RunFolder(path)))
    return jobs, list(warnings)


def code_fingerprint() -> str:
    """This package's source, and the versions of the libraries that do its arithmetic."""
    root = Path(scope_flwr.__file__).parent
    digest = hashlib.sha256()
    for library in ("torch", "timm", "numpy", "scipy"):
        digest.update(metadata.version(library).encode())
    files = [Path(at, name) for at, _, names in os.walk(root, followlinks=True) for name in names]
    for path in sorted(file for file in files if file.suffix in (".py", ".yaml")):
        digest.update(str(path.relative_to(root)).encode() + path.read_bytes())
    return digest.hexdigest()


def _rule_source(settings: Settings) -> str:
    if not is_custom(settings.agg_strategy):
        return ""
    file = getattr(inspect.getmodule(load_rule(settings.agg_strategy)), "__file__", None)
    return hashlib.sha256(Path(file).read_bytes()).hexdigest() if file else ""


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
