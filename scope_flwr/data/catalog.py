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
from scope_flwr.data.names import Lookup, Names, fold, look_alikes, some, spelt
from scope_flwr.data.options import Form
from scope_flwr.errors import ScopeError, suggest

# Given a file, a column and a first row, it yields the images from that row on, as bytes or arrays.
Unpack = Callable[[str, str, int], Iterator[bytes | np.ndarray | None]]


@dataclass(frozen=True, slots=True)
class Sample:
    name: str  # what to show a user
    domain: str
    label: int  # index into the classes, or -1
    split: str = ""  # "", "train", "val" or "test"
    group: str = ""
    path: str = ""  # the image file, or the shard
    row: int = -1  # the row in a shard
    column: str = ""  # the shard's column of images
    # In the other tasks `label` only sorts images for splitting, and these say what they show.
    present: bytes = b""  # for each class a signed byte: 1, 0, or −1 for unknown
    masks: tuple[str, ...] = ()
    unpack: Unpack | None = field(default=None, repr=False, compare=False)


class Masks(Protocol):
    """Gives the masks of a catalog's samples, however the data set stores them."""

    def read(self, sample: Sample) -> np.ndarray:
        """Return class indices as uint8 [height, width], on the upright image at its full size."""

    def key(self, samples: Sequence[Sample]) -> list[object]:
        """Return all that these samples' masks depend on, to name their entry in the cache."""


@dataclass(frozen=True)
class Problem:
    level: Literal["error", "warning", "note"]
    kind: str
    message: str


def note(message: str) -> Problem:
    """What was understood. It travels with the problems until the catalog is built."""
    return Problem("note", "read", message)


@dataclass
class Catalog:
    domains: list[str]
    classes: list[str]
    samples: list[Sample]
    problems: list[Problem] = field(default_factory=list)
    # Keeps unpacked or generated files in the cache for as long as the catalog is in use.
    holds: list[Hold] = field(default_factory=list, repr=False, compare=False)
    notes: list[str] = field(default_factory=list)  # how it was read
    task: str = CLASSIFICATION
    mask_classes: Masks | None = None

    def add(self, found: Iterable[Problem]) -> None:
        found = list(found)
        self.notes = [*self.notes, *(own.message for own in found if own.level == "note")]
        self.problems = [*self.problems, *(own for own in found if own.level != "note")]

    def counts(self) -> dict[str, dict[str, int]]:
        """Count labelled images by domain and class, zeros included."""
        found = Counter((sample.domain, sample.label) for sample in self.samples)
        if self.task != CLASSIFICATION:
            found = Counter()
            for (domain, present), times in Counter(
                (s.domain, s.present) for s in self.samples
            ).items():
                found.update({(domain, n): times for n, value in enumerate(present) if value == 1})
        return {
            domain: {name: found[domain, label] for label, name in enumerate(self.classes)}
            for domain in self.domains
        }

    def splits(self) -> dict[str, dict[str, int]]:
        """Count labelled images by domain and by the split that the data gives them."""
        found = Counter((s.domain, s.split or "none") for s in self.samples if s.label >= 0)
        names = ("train", "val", "test", "none")
        return {d: {name: found[d, name] for name in names if found[d, name]} for d in self.domains}

    def find_domain(self, name: str) -> str:
        if (place := Lookup(self.domains)(name)) < 0:
            sweep = " One run takes one, and a study several." if "," in name else ""
            raise ScopeError(
                f"The data has no domain '{name}'. {suggest(name, self.domains)}{sweep}"
            )
        return self.domains[place]

    def find_domains(self, written: str, joiner: str) -> list[str]:
        """Of names that are joined by a sign, which one of them may also hold."""
        lookup, parts, found = Lookup(self.domains), written.split(joiner), []
        while parts:
            fits = (n for n in range(len(parts), 1, -1) if lookup(joiner.join(parts[:n])) >= 0)
            length = next(fits, 1)
            found.append(self.find_domain(joiner.join(parts[:length])))
            del parts[:length]
        return found


@dataclass(frozen=True, slots=True)
class Entry:
    """An image as a reader finds it, with names spelled as in the source."""

    name: str
    path: str
    domain: str
    label: str
    split: str = ""
    group: str = ""
    row: int = -1
    column: str = ""
    file_name: str = ""  # the original name of an image inside a shard
    findings: tuple[tuple[str, int], ...] = ()  # from a column for each
    present: bytes = b""
    masks: tuple[str, ...] = ()
    table: str = ""  # the file that lists it, for messages
    unpack: Unpack | None = None

    def as_sample(self, domain: str, label: int) -> Sample:
        split = "" if self.split == "full" else self.split
        place = (self.path, self.row, self.column)
        rest = (self.present, self.masks, self.unpack)
        return Sample(self.name, domain, label, split, self.group, *place, *rest)


def build_catalog(entries: Sequence[Entry], problems: Sequence[Problem], form: Form) -> Catalog:
    """Merge spellings, number the classes and count each file once."""
    problems = list(problems)
    entries = with_groups(_count_once(entries, problems), form, problems)
    domains = _names(entries, "domain", form, problems)
    classes = _names(entries, "label", form, problems)
    places = {label: classes.index(label) for label in {entry.label for entry in entries} if label}
    shown = {domain: domains.of(domain) for domain in {entry.domain for entry in entries}}
    samples = [
        entry.as_sample(shown[entry.domain], places.get(entry.label, -1)) for entry in entries
    ]
    catalog = Catalog(domains.names, classes.names, samples)
    catalog.add(problems)
    return catalog


def with_groups(entries: list[Entry], form: Form, problems: list[Problem]) -> list[Entry]:
    if form.group_pattern:
        return _group_by_name(entries, form.group_pattern, problems)
    if 0 < len(ungrouped := [entry.name for entry in entries if not entry.group]) < len(entries):
        message = f"{len(ungrouped)} images have no group, unlike the rest: {some(ungrouped, 3)}."
        problems.append(Problem("warning", "ungrouped", message))
    return entries


def _names(entries: Sequence[Entry], role: str, form: Form, problems: list[Problem]) -> Names:
    """Class folders that lie side by side stay apart, however alike their names are.

    Such domains do not, for one would then be held out while the other trains.
    """
    written = [name for entry in entries if (name := getattr(entry, role))]
    beside: dict[object, set[str]] = defaultdict(set)
    if alike := look_alikes(written):
        for name, folder in {(getattr(e, role), PurePosixPath(e.path).parent) for e in entries}:
            for own in (folder, *folder.parents):
                if name and spelt(own.name) == spelt(name):
                    beside[own.parent].add(name)
    in_folders = {spelt(name) for own in beside.values() for name in own}
    if role == "domain" or not form.rules.keeps_like_folders_apart:
        beside.clear()
    if not form.merge_spellings:
        beside[None] = set(written)
    if role == "label":  # each domain has one vote on the spelling
        written = [label for _, label in {(e.domain, e.label) for e in entries if e.label}]
    names = Names(written, beside.values())
    for spellings in alike if form.merge_spellings else []:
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
        if entry.group:
            grouped.append(entry)
        elif match := expression.search(file_name):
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
