"""Open a data set, whatever form it comes in."""

import difflib
import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from scope_flwr.data.archives import open_archive
from scope_flwr.data.cache import Cache, Hold, default_cache_dir
from scope_flwr.data.catalog import Catalog, Entry, Problem, Sample, build_catalog, raise_errors
from scope_flwr.data.checks import check_catalog
from scope_flwr.data.demo import open_demo
from scope_flwr.data.folders import read_folders
from scope_flwr.data.hub import fetch_dataset, is_hub_id
from scope_flwr.data.lists import is_list, read_lists
from scope_flwr.data.manifest import is_manifest, read_manifest
from scope_flwr.data.names import absolute, domain_from, fold, some
from scope_flwr.data.parquet import missing_shards, read_shards
from scope_flwr.data.walk import (
    ARCHIVE_SUFFIXES,
    LIST_SUFFIXES,
    MANIFEST_SUFFIXES,
    Listing,
    is_junk,
    walk,
)
from scope_flwr.errors import ScopeError

_TABLE_SUFFIXES = (".parquet", *MANIFEST_SUFFIXES, *LIST_SUFFIXES)
_FORMS = (
    "a folder laid out as <domain>/<class>/<image>, split lists, a CSV manifest, Parquet files, "
    "or a .zip or .tar.gz of these"
)


def open_catalog(
    source: str, cache: Cache, *, data_dir: str | None = None, group_pattern: str | None = None
) -> Catalog:
    """List the images of "demo", a path or a hub id. Faults in the data go in `problems`."""
    images_in = _existing(data_dir) if data_dir else None
    reading = _Reading(cache, images_in)
    if source == "demo":
        reading.holds.append(open_demo(cache))
        entries = reading.dataset(reading.holds[0].path / "demo")
    elif is_hub_id(source):
        entries = reading.dataset(fetch_dataset(source), name=source.split("/")[1])
    else:
        entries = reading.dataset(_existing(source))
    problems = reading.final_problems()
    if not entries and not any(problem.level == "error" for problem in problems):
        found = "".join(f"\n  {problem.message}" for problem in problems)
        raise ScopeError(f"Found no labelled images in {source}. Give {_FORMS}.{found}")
    catalog = build_catalog(reading.final_names(entries), problems, group_pattern)
    catalog.problems += check_catalog(catalog)
    catalog.holds = reading.holds
    return catalog


def list_images(
    paths: Sequence[str | Path], classes: Sequence[str], *, cache: Cache | None = None
) -> Catalog:
    """List images to classify. One is labelled if its folder or label cell is one of `classes`.

    Archives are unpacked into `cache`, or else the default one, from which they evict nothing.
    """
    reading = _Reading(cache or Cache(default_cache_dir(), float("inf")), None)
    entries = [entry for path in paths for entry in reading.images(_existing(path))]
    entries = reading.final_names(list({(e.path, e.row): e for e in entries}.values()))
    problems = reading.final_problems()
    raise_errors(problems)
    if not entries:
        found = "".join(f"\n  {problem.message}" for problem in problems)
        raise ScopeError(f"Found no images in {some(map(str, paths))}.{found}")
    labels = {fold(name): index for index, name in enumerate(classes)}
    samples = [
        Sample(e.name, e.domain, labels.get(fold(e.label), -1), "", e.group, e.path, e.row)
        for e in entries
    ]
    unlabelled = [sample.name for sample in samples if sample.label < 0]
    if 0 < len(unlabelled) < len(samples):
        message = (
            f"{len(unlabelled)} of {len(samples)} images have no folder or label that names one "
            f"of the model's classes, so accuracy leaves them out: {some(unlabelled, 3)}."
        )
        problems.append(Problem("warning", "unlabelled", message))
    domains = sorted({sample.domain for sample in samples})
    return Catalog(domains, list(classes), samples, problems, reading.holds)


@dataclass
class _Reading:
    """Chooses the reader for each path, and gathers what goes wrong."""

    cache: Cache
    data_dir: Path | None
    problems: list[Problem] = field(default_factory=list)
    holds: list[Hold] = field(default_factory=list)
    archives: dict[str, str] = field(default_factory=dict)  # unpacked folder -> archive

    def dataset(self, path: Path, name: str = "") -> list[Entry]:
        path = self._unpacked(path)
        if not path.is_dir():
            return self._table(path)
        listing = self._walk(path)
        entries = self._tables_in(path, listing, name)
        if entries is None:
            return read_folders(path, listing, self.problems)
        if unlisted := _unlisted(listing, entries):
            message = (
                f"{len(unlisted)} images are in no list, manifest or Parquet file of {path}, and "
                f"are left out: {some(map(str, unlisted), 3)}."
            )
            self.problems.append(Problem("warning", "unlisted", message))
        return entries

    def images(self, path: Path) -> list[Entry]:
        path = self._unpacked(path)
        entries: list[Entry] = []
        if path.is_dir():
            listing = self._walk(path)
            entries = self._tables_in(path, listing) or []
            loose = _unlisted(listing, entries)
        elif path.name.lower().endswith(_TABLE_SUFFIXES):
            return self._table(path)
        else:
            loose = [] if is_junk(path.name) else [path]
        return entries + [
            Entry(str(image), str(image), "images", absolute(image).parent.name) for image in loose
        ]

    def final_names(self, entries: list[Entry]) -> list[Entry]:
        if not self.archives:
            return entries
        return [replace(entry, name=self._shown(entry.name)) for entry in entries]

    def final_problems(self) -> list[Problem]:
        return [replace(p, message=self._shown(p.message)) for p in self.problems]

    def _shown(self, text: str) -> str:
        """Speak of an archive's files as `data.zip/photo/...`, not by their place in the cache."""
        for folder, archive in self.archives.items():
            text = text.replace(folder, archive)
        return text

    def _unpacked(self, path: Path) -> Path:
        if path.is_dir() or not path.name.lower().endswith(ARCHIVE_SUFFIXES):
            return path
        hold, folder = open_archive(path, self.cache)
        self.holds.append(hold)
        self.archives[str(folder)] = str(path)
        return folder

    def _walk(self, folder: Path) -> Listing:
        listing = walk(folder)
        self.problems += listing.problems
        return listing

    def _table(self, path: Path) -> list[Entry]:
        suffix = path.suffix.lower()
        if suffix == ".parquet":
            return read_shards([path], path.parent, _name_of(path.parent), self.problems)
        if suffix not in _TABLE_SUFFIXES:
            raise ScopeError(f"{path} is not in a form that is read. Give {_FORMS}.")
        if is_manifest(path) or (suffix in MANIFEST_SUFFIXES and not is_list(path)):
            return read_manifest(path, self.data_dir, self.problems)
        return read_lists([path], self.data_dir, self.problems)

    def _tables_in(self, folder: Path, listing: Listing, name: str = "") -> list[Entry] | None:
        """Read the folder's shards, else its manifests, else its lists. None means it has none."""
        entries: list[Entry] = []
        problems: list[Problem] = []
        if listing.shards:
            entries = read_shards(listing.shards, folder, name or _name_of(folder), problems)
            for shard in missing_shards(listing.shards):
                problems.append(Problem("error", "missing-file", f"{shard} is missing."))
        elif manifests := [path for path in listing.texts if is_manifest(path)]:
            for path in manifests:
                try:
                    entries += read_manifest(path, self.data_dir, problems)
                except ScopeError as error:
                    problems.append(Problem("error", "bad-manifest", str(error)))
        elif lists := [path for path in listing.texts if is_list(path)]:
            entries = read_lists(lists, self.data_dir, problems)
        else:
            return None
        if not entries and listing.images:
            # Downloads often carry tables that were written for another copy of the images.
            reason = "".join(f" {problem.message}" for problem in problems[:1])
            message = f"The folders are read, and the tables among them are not.{reason}"
            self.problems.append(Problem("warning", "unused-table", message))
            return None
        self.problems += problems
        return entries


def _name_of(folder: Path) -> str:
    return domain_from(absolute(folder).parts[-2:])


def _unlisted(listing: Listing, entries: list[Entry]) -> list[Path]:
    listed = {absolute(path) for path in {entry.path for entry in entries}}
    return [image for image in listing.images if absolute(image) not in listed]


def _existing(name: str | Path) -> Path:
    path = Path(os.path.expanduser(name))  # noqa: PTH111 - never raises, unlike Path.expanduser
    if name and os.path.exists(path):  # noqa: PTH110 - likewise
        return path
    hint = ""
    with suppress(OSError, StopIteration):
        wrong = next(part for part in (path, *path.parents) if part.parent.exists())
        others = [child.name for child in wrong.parent.iterdir()]
        if near := difflib.get_close_matches(wrong.name, others, n=1):
            hint = f" Did you mean '{wrong.with_name(near[0]) / path.relative_to(wrong)}'?"
    raise ScopeError(f"There is no file or folder '{name}'.{hint}")
