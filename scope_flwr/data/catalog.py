"""What a data set holds, without its pixels."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import PurePosixPath
from typing import Literal, Protocol

import numpy as np

from scope_flwr.config.groups.run import CLASSIFICATION
from scope_flwr.data.cache import Hold
from scope_flwr.data.names import Lookup, Names, as_shown, fold, look_alikes, some
from scope_flwr.data.options import ReadingOptions
from scope_flwr.errors import ScopeError, suggest

# Given a file, a column and a first row, it yields the images from that row on, as bytes or arrays.
Unpack = Callable[[str, str, int], Iterator[bytes | np.ndarray | None]]


@dataclass(frozen=True, slots=True)
class Sample:
    """One image of a catalog, with all that is known of it but its pixels.

    Attributes:
        name: what a message calls it.
        label: its class, as an index into the catalog's classes, or −1 if it has none. With
            findings or masks, it is only the class under which the image is filed for splitting.
        split: "train", "val" or "test" if the data set says so, and else "".
        group: its patient or object, whose images must stay together, or "".
        path: the image's file, or the shard into which it is packed.
        row: its row in that shard, or −1 if it is a file by itself.
        column: the shard's column of images.
        present: with findings or masks, a signed byte for each class: 1, 0, or −1 for unknown.
        masks: the files of its mask.
        unpack: the function that fetches images from its shard, if it is in one.
        parts: if it is a scan of several files, all of them in order. `path` is the first.
    """

    name: str
    domain: str
    label: int
    split: str = ""
    group: str = ""
    path: str = ""
    row: int = -1
    column: str = ""
    present: bytes = b""
    masks: tuple[str, ...] = ()
    unpack: Unpack | None = field(default=None, repr=False, compare=False)
    parts: tuple[str, ...] = ()


class Masks(Protocol):
    """Gives the masks of a catalog's samples, however the data set stores them."""

    def read(self, sample: Sample) -> np.ndarray:
        """Return class indices as uint8 [height, width], on the upright image at its full size."""

    def key(self, samples: Sequence[Sample]) -> list[object]:
        """Return all that these samples' masks depend on, to name their entry in the cache."""


@dataclass(frozen=True)
class Problem:
    """Something to tell the user about the data. An error stops a run, and the others do not.

    `kind` is a short fixed word for programs, such as "missing-file".
    """

    level: Literal["error", "warning", "note"]
    kind: str
    message: str


def note(message: str) -> Problem:
    """Make a note of how something was understood.

    Notes travel with the problems until `Catalog.add` sets them apart.
    """
    return Problem("note", "read", message)


@dataclass
class Catalog:
    """A data set's images, domains and classes, before any image has been decoded.

    Attributes:
        problems: the errors and warnings that came up while it was read.
        notes: sentences that say how the files were understood.
        mask_classes: gives the samples' masks, if the task is segmentation.
        has_scans: whether each sample is read as a set of views.
    """

    domains: list[str]
    classes: list[str]
    samples: list[Sample]
    problems: list[Problem] = field(default_factory=list)
    # Keeps unpacked or generated files in the cache for as long as the catalog is in use.
    holds: list[Hold] = field(default_factory=list, repr=False, compare=False)
    notes: list[str] = field(default_factory=list)
    task: str = CLASSIFICATION
    mask_classes: Masks | None = None
    has_scans: bool = False

    def add(self, problems: Iterable[Problem]) -> None:
        """Add the notes among `problems` to `notes`, and the errors and warnings to `problems`."""
        problems = list(problems)
        self.notes = [
            *self.notes,
            *(problem.message for problem in problems if problem.level == "note"),
        ]
        self.problems = [
            *self.problems,
            *(problem for problem in problems if problem.level != "note"),
        ]

    def counts(self) -> dict[str, dict[str, int]]:
        """Count labelled images by domain and class, zeros included."""
        images = Counter((sample.domain, sample.label) for sample in self.samples)
        if self.task != CLASSIFICATION:
            images = Counter()
            for (domain, present), times in Counter(
                (s.domain, s.present) for s in self.samples
            ).items():
                images.update({(domain, n): times for n, value in enumerate(present) if value == 1})
        return {
            domain: {name: images[domain, label] for label, name in enumerate(self.classes)}
            for domain in self.domains
        }

    def splits(self) -> dict[str, dict[str, int]]:
        """Count labelled images by domain and by the split that the data gives them."""
        images = Counter((s.domain, s.split or "none") for s in self.samples if s.label >= 0)
        names = ("train", "val", "test", "none")
        return {
            d: {name: images[d, name] for name in names if images[d, name]} for d in self.domains
        }

    def find_domain(self, name: str) -> str:
        """Return the domain that `name` means, however it is spelt, or raise a ScopeError."""
        if (place := Lookup(self.domains)(name)) < 0:
            sweep = " One run takes one, and a study several." if "," in name else ""
            raise ScopeError(
                f"The data has no domain '{name}'. {suggest(name, self.domains)}{sweep}"
            )
        return self.domains[place]

    def find_domains(self, written: str, joiner: str) -> list[str]:
        """Return the domains in a text such as `photo+sketch`. A name may itself hold `joiner`."""
        lookup, parts, domains = Lookup(self.domains), written.split(joiner), []
        while parts:
            fits = (n for n in range(len(parts), 1, -1) if lookup(joiner.join(parts[:n])) >= 0)
            length = next(fits, 1)
            domains.append(self.find_domain(joiner.join(parts[:length])))
            del parts[:length]
        return domains


@dataclass(frozen=True, slots=True)
class Entry:
    """One image as a reader lists it, with its domain and label spelt as in the files.

    `build_catalog` merges the spellings, and turns entries into samples. The fields that are not
    listed here are as in `Sample`.

    Attributes:
        label: the name of its class, or a cell of joined findings, or "".
        split: it may also be "full", for a folder or list that repeats the other splits.
        file_name: what an image in a shard was called before it was packed.
        findings: each finding's name and value, where a table has a column for each.
        table: the table that lists it, for messages.
        scan: the id that it shares with the other files of its scan, if the user has given one.
    """

    name: str
    path: str
    domain: str
    label: str
    split: str = ""
    group: str = ""
    row: int = -1
    column: str = ""
    file_name: str = ""
    findings: tuple[tuple[str, int], ...] = ()
    present: bytes = b""
    masks: tuple[str, ...] = ()
    table: str = ""
    unpack: Unpack | None = None
    scan: str = ""
    parts: tuple[str, ...] = ()

    def as_sample(self, domain: str, label: int) -> Sample:
        """Return the sample, given its domain's chosen spelling and its class's index."""
        return Sample(
            name=self.name,
            domain=domain,
            label=label,
            split="" if self.split == "full" else self.split,
            group=self.group,
            path=self.path,
            row=self.row,
            column=self.column,
            present=self.present,
            masks=self.masks,
            unpack=self.unpack,
            parts=self.parts,
        )


def build_catalog(
    entries: Sequence[Entry], problems: Sequence[Problem], options: ReadingOptions
) -> Catalog:
    """Merge spellings, number the classes and count each file once."""
    problems = list(problems)
    entries = with_groups(_count_once(entries, problems), options, problems)
    domains = _names(entries, "domain", options, problems)
    classes = _names(entries, "label", options, problems)
    places = {label: classes.index(label) for label in {entry.label for entry in entries} if label}
    shown = {domain: domains.of(domain) for domain in {entry.domain for entry in entries}}
    samples = [
        entry.as_sample(shown[entry.domain], places.get(entry.label, -1)) for entry in entries
    ]
    catalog = Catalog(domains.names, classes.names, samples)
    catalog.add(problems)
    return catalog


def with_groups(
    entries: list[Entry], options: ReadingOptions, problems: list[Problem]
) -> list[Entry]:
    """Apply `group_pattern` if it is set. Otherwise warn if only some images have a group."""
    if options.group_pattern:
        return _group_by_name(entries, options.group_pattern, problems)
    if 0 < len(ungrouped := [entry.name for entry in entries if not entry.group]) < len(entries):
        message = f"{len(ungrouped)} images have no group, unlike the rest: {some(ungrouped, 3)}."
        problems.append(Problem("warning", "ungrouped", message))
    return entries


def _names(
    entries: Sequence[Entry], role: str, options: ReadingOptions, problems: list[Problem]
) -> Names:
    """Merge the spellings of the domains or of the labels, as `role` says, and report merges.

    Class folders that lie side by side stay apart, however alike their names are. Such domains are
    merged, because one would otherwise be held out while the other trains.
    """
    written = [name for entry in entries if (name := getattr(entry, role))]
    beside: dict[object, set[str]] = defaultdict(set)
    if alike := look_alikes(written):
        for name, folder in {(getattr(e, role), PurePosixPath(e.path).parent) for e in entries}:
            for level in (folder, *folder.parents):
                if name and as_shown(level.name) == as_shown(name):
                    beside[level.parent].add(name)
    in_folders = {as_shown(name) for level in beside.values() for name in level}
    if role == "domain" or not options.rules.keeps_like_folders_apart:
        beside.clear()
    if not options.merge_spellings:
        beside[None] = set(written)
    if role == "label":  # each domain has one vote on the spelling
        written = [label for _, label in {(e.domain, e.label) for e in entries if e.label}]
    names = Names(written, beside.values())
    for spellings in alike if options.merge_spellings else []:
        listed = " and ".join(map(repr, spellings))
        if len(set(map(names.index, spellings))) > 1:
            message = f"{listed} are folders side by side, so they stay apart."
            problems.append(Problem("warning", "spellings", message))
        elif in_folders.issuperset(spellings):
            problems.append(note(f"{listed} are taken as one name."))
        else:
            message = f"{listed} are taken as one name. merge_spellings=false keeps them apart."
            problems.append(Problem("warning", "spellings", message))
    return names


def raise_errors(problems: Iterable[Problem], advice: str = "") -> None:
    """Raise one error that names every error-level problem, if there is any."""
    errors = [problem.message for problem in problems if problem.level == "error"]
    if errors:
        count = "a problem" if len(errors) == 1 else f"{len(errors)} problems"
        lines = [f"The data has {count}:", *(f"  {error}" for error in errors), advice]
        raise ScopeError("\n".join(lines).rstrip())


def _count_once(entries: Sequence[Entry], problems: list[Problem]) -> list[Entry]:
    """Keep one entry of a file that is listed twice, as PACS's test lists repeat the others."""
    rank = {"train": 0, "val": 1, "test": 2, "": 3, "full": 4}
    kept: dict[tuple[str, str, int], Entry] = {}
    repeats: dict[tuple[str, str], list[str]] = defaultdict(list)
    for entry in entries:
        place = (fold(entry.domain), entry.path, entry.row)
        first = kept.setdefault(place, entry)
        if first is entry:
            continue
        if (first.present, first.masks) != (entry.present, entry.masks):
            message = (
                f"{entry.name} is listed twice, with other findings or masks. Give it one row."
            )
            problems.append(Problem("error", "conflicting-label", message))
        elif fold(first.label) != fold(entry.label):
            message = f"{entry.name} is listed as both '{first.label}' and '{entry.label}'."
            problems.append(Problem("error", "conflicting-label", message))
        kept[place], dropped = sorted((first, entry), key=lambda e: rank[e.split])
        repeats[kept[place].split, dropped.split].append(entry.name)
    for (split, other), names in repeats.items():
        where = "twice" if split == other else f"under both {split} and {other or 'no split'}"
        message = (
            f"{len(names)} images are listed {where}, and count once"
            f"{f', as {split}' if split != other else ''}: {some(names, 2)}."
        )
        problems.append(Problem("warning", "repeated", message))
    return list(kept.values())


def _group_by_name(entries: list[Entry], pattern: str, problems: list[Problem]) -> list[Entry]:
    try:
        expression = re.compile(pattern)
    except re.error as error:
        raise ScopeError(f"group_pattern '{pattern}' is no regular expression: {error}.") from None
    grouped, unmatched = [], []
    for entry in entries:
        file_name = PurePosixPath(entry.file_name if entry.row >= 0 else entry.path).name
        # The slices of a scan often have only numbers, and their folder or id names the patient.
        scan = entry.scan or (PurePosixPath(entry.path).parent if entry.parts else "")
        names = [PurePosixPath(scan).name, file_name] if scan else [file_name]
        if entry.group:
            grouped.append(entry)
        elif match := next(filter(None, map(expression.search, names)), None):
            group = next((part for part in match.groups() if part), match.group())
            grouped.append(replace(entry, group=group))
        else:
            grouped.append(entry)
            unmatched.append(file_name or entry.name)
    if unmatched:
        message = (
            f"group_pattern '{pattern}' does not match {len(unmatched)} of {len(entries)} file "
            f"names, so these belong to no group: {some(unmatched, 3)}."
        )
        none = len(unmatched) == len(entries)
        problems.append(Problem("error" if none else "warning", "ungrouped", message))
    return grouped
