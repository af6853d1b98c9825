"""Open a data set, whatever form it comes in."""

import difflib
import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from scope_flwr.config.groups.run import CLASSIFICATION, MULTILABEL, SEGMENTATION
from scope_flwr.data.cache import Cache
from scope_flwr.data.catalog import (
    Catalog,
    Entry,
    Problem,
    build_catalog,
    raise_errors,
    with_groups,
)
from scope_flwr.data.checks import check_catalog
from scope_flwr.data.demo import open_demo
from scope_flwr.data.hub import fetch_dataset, is_hub_id
from scope_flwr.data.layouts.patients import grouped_by_dicom_header
from scope_flwr.data.masks.catalog import masks_catalog
from scope_flwr.data.names import Lookup, absolute, some
from scope_flwr.data.options import DEFAULT_OPTIONS, ReadingOptions
from scope_flwr.data.reading import FORMATS, Reading
from scope_flwr.data.scans.listing import as_scans
from scope_flwr.data.tables.findings import findings_catalog
from scope_flwr.errors import ScopeError
from scope_flwr.files import default_cache_dir


def open_catalog(source: str, cache: Cache, options: ReadingOptions = DEFAULT_OPTIONS) -> Catalog:
    """List a data set's labelled images, without decoding them.

    `source` is a path, a hub data set's id or "demo". Faults in the data go into the catalog's
    `problems`, so that all can be shown at once.

    Raises:
        ScopeError: if the source cannot be opened, or holds no labelled image.
    """
    for path in filter(None, (options.data_dir, options.mask_classes)):
        _existing(path)
    reading = Reading(cache, options)
    if not is_hub_id(source) and (options.dataset_config or options.dataset_revision):
        raise ScopeError("dataset_config and dataset_revision belong to a hub data set's id.")
    if source == "demo":
        reading.holds.append(open_demo(cache, options.task))
        entries = reading.entries(reading.holds[0].path / "demo")
    elif is_hub_id(source):
        entries = reading.hub_entries(source.split("/")[1], *fetch_dataset(source, options))
    else:
        entries = reading.entries(_existing(source))
    entries, has_scans = as_scans(entries, options, reading.problems)
    problems = reading.final_problems()
    if not entries and not any(problem.level == "error" for problem in problems):
        raise ScopeError(
            f"Found no labelled images in {source}. Give {FORMATS}.{_listed(problems)}"
        )
    entries = reading.final_names(entries)
    if options.task == SEGMENTATION:
        catalog = masks_catalog(
            entries, problems, options, cache, reading.class_table, reading.drawings
        )
    else:
        catalog = (findings_catalog if options.task == MULTILABEL else build_catalog)(
            entries, problems, options
        )
    catalog.problems = [p for p in catalog.problems if p.kind not in options.rules.waived]
    # Folders that are no classes explain why the domains share none, so that is not said twice.
    is_explained = any(problem.kind == "unlikely-classes" for problem in catalog.problems)
    catalog.add(
        p for p in check_catalog(catalog) if not (is_explained and p.kind == "no-shared-class")
    )
    catalog.holds, catalog.has_scans = reading.holds, has_scans
    return catalog


def list_images(
    paths: Sequence[str | Path],
    classes: Sequence[str],
    options: ReadingOptions = DEFAULT_OPTIONS,
    cache: Cache | None = None,
) -> Catalog:
    """List images to classify. One is labelled if its folder or label cell is one of `classes`.

    Archives are unpacked into `cache`, or else the default one, from which they evict nothing.
    """
    if options.task != CLASSIFICATION:  # findings and masks are not read to predict them
        classes, options = [], replace(options, task=CLASSIFICATION)
    lookup = Lookup(classes)
    reading = Reading(cache or unbounded_cache(), options, labelled=False)
    by_place: dict[tuple[str, int], Entry] = {}
    for path in paths:
        for entry in reading.entries(root := _existing(path)):
            if not entry.domain:  # no table or layout has spoken for it
                entry = replace(entry, domain="images", label=_class_folder(entry, root, lookup))
            elif entry.scan and not entry.label:
                entry = replace(entry, label=_class_folder(entry, root, lookup))
            by_place[entry.path, entry.row] = entry
    listed = list(by_place.values())
    if len(paths) > 1:  # The DICOM patients of each path have been numbered from 1.
        numbered = ("patient no.", "study no.")
        listed = [replace(e, group="") if e.group.startswith(numbered) else e for e in listed]
        listed = grouped_by_dicom_header(listed, options, [])
    entries, has_scans = as_scans(listed, options, reading.problems)
    problems = reading.final_problems()
    entries = with_groups(reading.final_names(entries), options, problems)
    raise_errors(problems)
    if not entries:
        raise ScopeError(f"Found no images in {some(map(str, paths))}.{_listed(problems)}")
    samples = [entry.as_sample(entry.domain, lookup(entry.label)) for entry in entries]
    unlabelled = [sample.name for sample in samples if sample.label < 0]
    if 0 < len(unlabelled) < len(samples):
        message = (
            f"{len(unlabelled)} of {len(samples)} images have no folder or label that names one "
            f"of the model's classes, so accuracy leaves them out: {some(unlabelled, 3)}."
        )
        problems.append(Problem("warning", "unlabelled", message))
    domains = sorted({sample.domain for sample in samples})
    catalog = Catalog(domains, list(classes), samples, holds=reading.holds, has_scans=has_scans)
    catalog.add(problems)
    return catalog


def unbounded_cache() -> Cache:
    """Return the default cache with no limit, so that a command without settings evicts nothing."""
    return Cache(default_cache_dir(), float("inf"))


def _class_folder(entry: Entry, root: Path, lookup: Lookup) -> str:
    """Return the name of the image's folder, or of the one class among the folders above it."""
    folder, top = absolute(entry.path).parent, absolute(root).parent
    between = folder.relative_to(top).parts if folder.is_relative_to(top) else ()
    named = [name for name in between if lookup(name) >= 0 and not name.isdigit()]
    return named[0] if len(named) == 1 and lookup(folder.name) < 0 else folder.name


def _listed(problems: Sequence[Problem]) -> str:
    return "".join(f"\n  {problem.message}" for problem in problems if problem.level != "note")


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
